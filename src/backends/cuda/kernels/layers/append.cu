// Normalises and rotates q, and k on its way to the pages, and takes v there. With no K/V heads it
// is the rotation alone.
//
// The unit of work is one head of one token: its q heads, then its k heads, then its v heads.
// kLanes neighbouring lanes share a unit. Each holds kItems items, and an item is two vectors of
// kVector elements that between them have both elements of kVector rotated pairs.
#include "config.h"
#include "e4m3.cuh"
#include "layers/append_params.h"
#include "vectors.cuh"

namespace treadle::backend::cuda {

using Element = Config::Element;
using PoolElement = Config::PoolElement;
constexpr int kVector = Config::kVector;
constexpr int kLanes = Config::kLanes;
constexpr int kHeadDim = Config::kHeadDim;
constexpr int kValueDim = Config::kValueDim;
constexpr int kHalf = ((kHeadDim > kValueDim ? kHeadDim : kValueDim) + 1) / 2;
constexpr int kRotatedPairs = Config::kRotaryDim / 2;
constexpr int kItems = (kHalf + kLanes * kVector - 1) / (kLanes * kVector);
constexpr bool kAnyNorm = Config::kHasQNorm || Config::kHasKNorm;

__device__ __forceinline__ int first_pair_of(int item) {
  return (item * kLanes + threadIdx.x % kLanes) * kVector;
}

/// Where an item's first or second vector begins. What does not turn is paired by halves.
__device__ __forceinline__ int column_of(int item, int half) {
  const int pair = first_pair_of(item);
  if (kRotatedPairs < kHalf && pair >= kRotatedPairs) {
    return kRotatedPairs + pair + half * (kHalf - kRotatedPairs);
  }
  return Config::kInterleaved ? 2 * pair + half * kVector : pair + half * kRotatedPairs;
}

/// One thread's part of a head, or of a vector as long as one. Beyond the head, it holds zeros.
template <typename Stored>
struct HeadPart {
  Packed<Stored, kVector> vectors[2][kItems] = {};

  /// Calls visit(half, item, column) for the vectors that lie in a head of this width.
  template <typename Visit>
  static __device__ __forceinline__ void for_each(int width, const Visit& visit) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int item = 0; item < kItems; ++item) {
        if (first_pair_of(item) < kHalf && column_of(item, half) < width) {
          visit(half, item, column_of(item, half));
        }
      }
    }
  }

  __device__ __forceinline__ void load(const void* base, int64_t offset, int width = kHeadDim) {
    for_each(width, [&](int half, int item, int column) {
      vectors[half][item] = Packed<Stored, kVector>::load(base, offset + column);
    });
  }

  __device__ __forceinline__ void store(void* base, int64_t offset, int width) const {
    for_each(width, [&](int half, int item, int column) {
      vectors[half][item].store(base, offset + column);
    });
  }
};

/// A part in f32, between its load and its one rounding.
struct WidePart {
  float values[2][kItems][kVector];

  __device__ __forceinline__ explicit WidePart(const HeadPart<Element>& part) {
#pragma unroll
    for (int i = 0; i < 2 * kItems * kVector; ++i) {
      const int vector = i / kVector;
      values[vector % 2][vector / 2][i % kVector] =
          part.vectors[vector % 2][vector / 2][i % kVector];
    }
  }

  /// `scale` is for E4M3.
  template <typename Stored>
  __device__ __forceinline__ HeadPart<Stored> rounded(float scale = 1.0F) const {
    HeadPart<Stored> part;
#pragma unroll
    for (int vector = 0; vector < 2 * kItems; ++vector) {
      const float* const source = values[vector % 2][vector / 2];
      Packed<Stored, kVector>& target = part.vectors[vector % 2][vector / 2];
      if constexpr (kSameType<Stored, uint8_t>) {
#pragma unroll
        for (int index = 0; index < kVector; ++index) {
          target.words[index / 4] |= float_to_e4m3(source[index] / scale) << index % 4 * 8;
        }
      } else {
        target = Packed<Stored, kVector>::from([&](int index) { return source[index]; });
      }
    }
    return part;
  }

  /// 1 / RMS of a head of q or k. The whole warp calls it.
  __device__ __forceinline__ float inverse_rms(float epsilon) const {
    float squares = 0.0F;
#pragma unroll
    for (int i = 0; i < 2 * kItems * kVector; ++i) {
      const float value = values[i / (kItems * kVector)][i / kVector % kItems][i % kVector];
      squares += value * value;
    }
    return rsqrtf(warp_sum<kLanes>(squares) / kHeadDim + epsilon);
  }
};

/// The sine and cosine of any angle, with no slow path: 1 / (2 pi) is taken in two parts, so the
/// fraction of a turn is exact enough however many whole turns there are.
__device__ __forceinline__ void sine_and_cosine(float angle, float& sine, float& cosine) {
  constexpr double kTurnsPerRadian = 0.15915494309189533577;
  constexpr float kHigh = static_cast<float>(kTurnsPerRadian);
  constexpr float kLow = static_cast<float>(kTurnsPerRadian - kHigh);
  const float fraction = fmaf(angle, kLow, fmaf(angle, kHigh, -rintf(angle * kHigh)));
  sincospif(2.0F * fraction, &sine, &cosine);
}

/// What turns a head of q or k into its result.
struct Transform {
  HeadPart<Config::QNorm> q_weight;
  HeadPart<Config::KNorm> k_weight;
  float frequencies[kItems][kVector] = {};
  float position = 0.0F;

  __device__ __forceinline__ Transform(const AppendParams& params, int64_t token) {
    if constexpr (Config::kHasQNorm) {
      q_weight.load(params.q_norm, 0);
    }
    if constexpr (Config::kHasKNorm) {
      k_weight.load(params.k_norm, 0);
    }
    if constexpr (kRotatedPairs > 0) {
      position = static_cast<float>(params.positions[token]);
      // The frequencies need not be aligned, so they are read one by one.
#pragma unroll
      for (int i = 0; i < kItems * kVector; ++i) {
        if (const int pair = first_pair_of(i / kVector); pair < kRotatedPairs) {
          frequencies[i / kVector][i % kVector] = params.frequencies[pair + i % kVector];
        }
      }
    }
  }

  __device__ __forceinline__ void apply(const AppendParams& params, bool is_q, float norm_scale,
                                        WidePart& part) const {
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
#pragma unroll
      for (int i = 0; i < 2 * kVector; ++i) {
        float& value = part.values[i / kVector][item][i % kVector];
        if (Config::kHasQNorm && is_q) {
          value *= norm_scale * q_weight.vectors[i / kVector][item][i % kVector];
        } else if (Config::kHasKNorm && !is_q) {
          value *= norm_scale * k_weight.vectors[i / kVector][item][i % kVector];
        }
      }
      if (kRotatedPairs == kHalf || first_pair_of(item) < kRotatedPairs) {
        rotate(params.rotary_scale, item, part);
      }
    }
  }

  __device__ __forceinline__ void rotate(float scale, int item, WidePart& part) const {
    const auto element = [&](int pair, int side) -> float& {
      const int place = Config::kInterleaved ? 2 * pair + side : side * kVector + pair;
      return part.values[place / kVector][item][place % kVector];
    };
#pragma unroll
    for (int pair = 0; pair < kVector; ++pair) {
      float sine;
      float cosine;
      sine_and_cosine(__fmul_rn(position, frequencies[item][pair]), sine, cosine);
      const float first = element(pair, 0);
      const float second = element(pair, 1);
      element(pair, 0) = (first * cosine - second * sine) * scale;
      element(pair, 1) = (second * cosine + first * sine) * scale;
    }
  }
};

extern "C" __global__ void __launch_bounds__(kAppendThreads)
    append_kv(const __grid_constant__ AppendParams params) {
  const uint64_t unit = (uint64_t{blockIdx.x} * kAppendThreads + threadIdx.x) / kLanes;
  const uint64_t units_per_token =
      params.heads + (kValueDim > 0 ? 2 : 1) * uint64_t{params.kv_heads};
  // Lanes past the end take the last token, to stay in the warp's sums, and store nothing.
  const bool in_range = unit / units_per_token < params.tokens;
  const int64_t token = in_range ? unit / units_per_token : params.tokens - 1;
  int64_t head = unit % units_per_token;
  const bool is_q = head < params.heads;
  const bool is_v = head >= params.heads + params.kv_heads;
  head -= is_q ? 0 : params.heads + (is_v ? params.kv_heads : 0);
  const StridedHeads source = is_q ? params.q : (is_v ? params.v : params.k);
  const int width = is_v ? kValueDim : kHeadDim;
  allow_next_kernel();
  if (blockIdx.x == 0 && static_cast<int>(threadIdx.x) < kRotatedPairs) {
    prefetch_element<float>(params.frequencies, threadIdx.x);
  }
  wait_for_previous_kernel();

  HeadPart<Element> loaded;
  loaded.load(source.data, source.offset(0, token, head), width);
  const int32_t slot = is_q ? -1 : params.slots[token];
  const bool is_scaled = kSameType<PoolElement, uint8_t> && !is_q;
  const float scale = is_scaled ? (is_v ? params.v_scale : params.k_scale).of_head(head) : 1.0F;
  const Transform transform(params, token);

  WidePart part(loaded);
  const float norm_scale = kAnyNorm ? part.inverse_rms(params.epsilon) : 1.0F;
  if (!is_v) {
    transform.apply(params, is_q, norm_scale, part);
  }

  if (!in_range) {
    return;
  }
  if (is_q) {
    part.rounded<Element>().store(params.q_out.data, params.q_out.offset(0, token, head), width);
  } else if (slot >= 0 && slot < params.pool_slots) {
    const StridedHeads pages = is_v ? params.v_pages : params.k_pages;
    part.rounded<PoolElement>(scale).store(
        pages.data, pages.offset(slot / params.page_size, slot % params.page_size, head), width);
  } else if (slot != -1 && head == 0) {
    report_fault(params.faults, kBadSlot, token);
  }
}

}  // namespace treadle::backend::cuda
