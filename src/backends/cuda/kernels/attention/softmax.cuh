// From scores to softmax weights, one block of keys at a time, on the fragments of
// attention/scores.cuh.
//
// With kInvariant, all kernels take a row's keys in blocks of one size, which start at multiples of
// it. A block's weights are relative to its own largest score, its weighted values are summed from
// zero, and the blocks are then folded into the row's total from first to last. So blocks can be
// computed anywhere, and one that the row does not see changes nothing.
#pragma once

#include "attention/scores.cuh"

namespace treadle::backend::cuda {

/// How a block's sum joins the total of those before it.
struct Fold {
  float kept;
  float added;

  __device__ __forceinline__ float operator()(float total, float part) const {
    return fmaf(part, added, total * kept);
  }
};

__device__ __forceinline__ float sink_of(const AttentionProblem& problem, int head) {
  return Config::kSinks ? problem.sinks[head] : 0.0F;
}

/// The softmax of one row over some of its keys: the weights are exponentials of scores less
/// `reference`, and add up to `sum`. The reference is a scaled score near the largest,
/// in base-2 units unless kScaleFirst.
struct RowSoftmax {
  float reference;
  float sum;

  static __device__ __forceinline__ RowSoftmax of_no_keys() { return {-infinity(), 0.0F}; }

  /// What to subtract for this reference: -inf would give NaN where 0 gives weights of 0.
  static __device__ __forceinline__ float finite(float reference) {
    return reference == -infinity() ? 0.0F : reference;
  }

  /// What turns weights relative to `reference` into weights relative to `higher`.
  __device__ __forceinline__ float factor_to(float higher) const {
    return fast_exp2((reference - finite(higher)) * (kScaleFirst ? kLog2E : 1.0F));
  }

  /// Takes in the next block.
  __device__ __forceinline__ Fold absorb(const RowSoftmax& block) {
    const float higher = fmaxf(reference, block.reference);
    const Fold fold{factor_to(higher), block.factor_to(higher)};
    *this = {higher, fold(sum, block.sum)};
    return fold;
  }

  /// Once it covers all the row's keys: what turns the weighted sum of stored values into the
  /// result. This is where the sink joins, and so it does once.
  __device__ __forceinline__ float normalizer(const AttentionProblem& problem, int head) const {
    return normalizer(problem, head, sink_of(problem, head));
  }

  __device__ __forceinline__ float normalizer(const AttentionProblem& problem, int head,
                                              float sink_score) const {
    float total = sum;
    if constexpr (Config::kSinks) {
      // Where this overflows, the result is rightly 0.
      total += RowSoftmax{sink_score * (kScaleFirst ? 1.0F : kLog2E)}.factor_to(reference);
    }
    const float factor = sum == 0.0F ? 0.0F : __fdividef(1.0F, total);
    return kScaledPools ? factor * problem.v_scale.of_head(kv_head_of(problem, head)) : factor;
  }

  __device__ __forceinline__ float log_sum_exp(const AttentionProblem& problem, int head) const {
    const float of_keys = reference * (kScaleFirst ? 1.0F : kLn2) + logf(sum);
    if constexpr (Config::kSinks) {
      const float sink = problem.sinks[head];
      if (sink != -infinity()) {
        return fmaxf(of_keys, sink) + log1pf(expf(-fabsf(of_keys - sink)));
      }
    }
    return of_keys;
  }
};

/// Starts a row's sink on its way to L1, so that the row's end does not wait for it.
__device__ __forceinline__ void prefetch_sink(const AttentionProblem& problem, int head) {
  if constexpr (Config::kSinks) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(problem.sinks + head));
  }
}

/// The running softmax of a thread's two rows.
struct OnlineSoftmax {
  /// try_update() takes weights of up to 2^kRiseBits, and works best if update() has put the
  /// largest at 2^-kHeadroomBits. bf16 has the exponents of f32, which leaves its weights a wide
  /// range; only products with values below about 2^-90 then underflow.
  static constexpr int kRiseBits = 15;
  static constexpr int kHeadroomBits = kSameType<Element, bf16> ? 48 : 0;

  /// Until finish(), each sum covers only this thread's columns, unless kInvariant.
  RowSoftmax rows[2] = {RowSoftmax::of_no_keys(), RowSoftmax::of_no_keys()};
  float corrections[2];
  Fold folds[2];

  /// Turns a block's scores into weights. What was accumulated before it then needs correct().
  /// With kBeforeTry it leaves the headroom, and returns whether try_update() is worth a call next.
  template <bool kBeforeTry = false, int kValues>
  __device__ __forceinline__ bool update(float (&scores)[kValues], float scale) {
    // Four chains, so that no comparison waits for the one before it.
    float largest[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < kValues; ++i) {
      largest[i % 4] = fmaxf(largest[i % 4], scores[i]);
    }
    const float to_reference = kScaleFirst ? 1.0F : scale * kLog2E;
    float subtrahends[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float wanted =
          __fmul_rn(warp_max<4>(fmaxf(largest[2 * half], largest[2 * half + 1])), to_reference);
      if constexpr (kBeforeTry && kHeadroomBits > 0) {
        wanted += kHeadroomBits * (kScaleFirst ? kLn2 : 1.0F);
      }
      const float reference = fmaxf(rows[half].reference, wanted);
      corrections[half] = rows[half].factor_to(reference);
      rows[half] = {reference, rows[half].sum * corrections[half]};
      subtrahends[half] = RowSoftmax::finite(reference);
    }
    // A multiply-add keeps what rounding took off the reference, and puts that in the exponent. For
    // huge scores it would overflow, so those are rounded just as the reference was.
    const bool are_moderate =
        __all_sync(kAllLanes, fmaxf(fabsf(rows[0].reference), fabsf(rows[1].reference)) < 0x1p12F);
    float slopes[2] = {to_reference, to_reference};
    if (!kScaleFirst && !are_moderate) [[unlikely]] {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool keeps_its_way = Config::kInvariant && fabsf(rows[half].reference) < 0x1p12F;
        const float factor = keeps_its_way ? 1.0F : to_reference;
        slopes[half] = keeps_its_way ? to_reference : 1.0F;
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
          scores[i] = half_of(i) == half ? __fmul_rn(scores[i], factor) : scores[i];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const float subtrahend = subtrahends[half_of(i)];
      scores[i] = fast_exp2(kScaleFirst ? (scores[i] - subtrahend) * kLog2E
                                        : fmaf(scores[i], slopes[half_of(i)], -subtrahend));
      rows[half_of(i)].sum += scores[i];
    }
    return kBeforeTry && are_moderate && !is_spread_widely(largest[0] - largest[1], scale);
  }

  /// In place of update(), with kInvariant. The block's weighted values then need `folds`.
  template <int kValues>
  __device__ __forceinline__ void update_apart(float (&scores)[kValues], float scale) {
    OnlineSoftmax block;
    block.update(scores, scale);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      folds[half] =
          rows[half].absorb({block.rows[half].reference, warp_sum<4>(block.rows[half].sum)});
    }
  }

  /// Whether try_update() would keep missing. `gap` lies between the largest of two sets of a row's
  /// scores, and is typically half their standard deviation. A majority of the lanes decides, so
  /// that one outstanding key, such as an attention sink, does not.
  static __device__ __forceinline__ bool is_spread_widely(float gap, float scale) {
    const float bits = fabsf(gap) * (kScaleFirst ? kLog2E : scale * kLog2E);
    return __popc(__ballot_sync(kAllLanes, bits > (kRiseBits + kHeadroomBits) / 4.0F)) >
           kWarpSize / 2;
  }

  /// The short way, which gives packed weights and needs no correction: it keeps the references as
  /// they are, though a score may exceed them. Rounding is relative, so that costs no precision. If
  /// some weight of the warp comes out too large, it changes nothing but `fragments` and returns
  /// false.
  template <int kSteps>
  __device__ __forceinline__ bool try_update(unsigned (&fragments)[kSteps][4],
                                             const float (&scores)[kSteps * 8],
                                             const RowShifts& shifts, float scale) {
    const float slope = kScaleFirst ? kLog2E : scale * kLog2E;
    float sums[4] = {};
#pragma unroll
    for (int pair = 0; pair < kSteps * 4; ++pair) {
      float subtrahend = rows[pair % 2].reference * (kScaleFirst ? kLog2E : 1.0F);
      if constexpr (kHasShifts) {
        subtrahend = fmaf(-shifts.rows[pair % 2], slope, subtrahend);
      }
      const float low = fast_exp2(fmaf(scores[2 * pair], slope, -subtrahend));
      const float high = fast_exp2(fmaf(scores[2 * pair + 1], slope, -subtrahend));
      fragments[pair / 4][pair % 4] = pack_two<Element>(low, high);
      sums[pair % 4] += low + high;
    }
    const float upper = sums[0] + sums[2];
    const float lower = sums[1] + sums[3];
    if (!__all_sync(kAllLanes, upper + lower <= 1 << kRiseBits)) {
      return false;
    }
    rows[0].sum += upper;
    rows[1].sum += lower;
    return true;
  }

  template <int kValues>
  __device__ __forceinline__ void correct(float (&output)[kValues]) const {
    // Late in a long row the largest score seldom changes.
    if (__any_sync(kAllLanes, corrections[0] != 1.0F || corrections[1] != 1.0F)) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        output[i] *= corrections[half_of(i)];
      }
    }
  }

  /// The whole row's softmax. A poisoned row comes out as NaN.
  __device__ __forceinline__ RowSoftmax finish(int half, bool poisoned) const {
    const float sum = Config::kInvariant ? rows[half].sum : warp_sum<4>(rows[half].sum);
    return {rows[half].reference, poisoned ? quiet_nan() : sum};
  }
};

/// Rounds weights to the fragments that the second product takes, one for each 16 keys.
template <typename Weight = Element, int kSteps>
__device__ __forceinline__ void pack_weights(unsigned (&fragments)[kSteps][4],
                                             const float (&weights)[kSteps * 8]) {
#pragma unroll
  for (int i = 0; i < kSteps * 4; ++i) {
    fragments[i / 4][i % 4] = pack_two<Weight>(weights[2 * i], weights[2 * i + 1]);
  }
}

}  // namespace treadle::backend::cuda
