// Turns packed codes into operands of the tensor cores, without rounding.
//
// A code's bits are moved to where they form a tiny or subnormal 16-bit number, and one packed
// multiply-add scales that up and takes off the zero point. The result is the code's value times
// kUnit, a power of two. Scales are applied to each group's sums, in f32, except where a scaled
// value still fits 16 bits exactly.
//
// Constants: A (f16 or bf16), and those of WeightPacking::describe().
#pragma once

#include "common.cuh"
#include "config.h"
#include "quantized/layout.h"

namespace treadle::backend::cuda {

using Element = Config::A;
constexpr bool kIsBf16 = kSameType<Element, bf16>;

constexpr StepLayout step_layout() {
  return {.codes = static_cast<CodeKind>(Config::kCodes),
          .code_bits = Config::kCodeBits,
          .groups = Config::kStepGroups,
          .scales = static_cast<ScaleKind>(Config::kScales),
          .whole_row = Config::kWholeRow,
          .rows_share_scale = Config::kRowsShareScale,
          .has_zeros = Config::kHasZeros,
          .has_offsets = Config::kHasOffsets,
          .has_row_scales = Config::kHasRowScales,
          .sub_scale_bits = Config::kSubScaleBits};
}

constexpr CodeKind kCodes = step_layout().codes;
constexpr ScaleKind kScales = step_layout().scales;
constexpr int kCodesBytes = step_layout().codes_bytes();
constexpr int kHeaderBytes = step_layout().header_bytes();
constexpr int kStepGroups = Config::kStepGroups;
constexpr int kGroupSlices = kStepSlices / kStepGroups;

/// Whether decoded values include their group's scale.
constexpr bool kFoldsScales = step_layout().folds_scales(kIsBf16);

/// Whether some scales, which has_large_scales() finds, take a slower way of decoding.
constexpr bool kHasLargeScales = kFoldsScales && kScales == ScaleKind::e8m0;

constexpr int kExponentBias = kIsBf16 ? 127 : 15;
constexpr int kMantissaBits = kIsBf16 ? 7 : 10;

constexpr int unit_exponent() {
  if (kCodes == CodeKind::e4m3) {
    return -8;
  }
  if (kScales == ScaleKind::e4m3) {
    return kIsBf16 ? -8 : -7;
  }
  if (kScales == ScaleKind::e8m0) {
    return kIsBf16 ? 0 : -14;
  }
  return 1 - kMantissaBits - (kIsBf16 ? 1 : 0);
}
constexpr float kInverseUnit = 1 << -unit_exponent();
constexpr float kUnit = 1.0F / kInverseUnit;

// Arithmetic on pairs of Element in one register.

constexpr uint32_t kBothHalves = 0x10001U;
constexpr uint32_t kSignBits = 0x8000U * kBothHalves;

constexpr uint32_t power_of_two_pair(int exponent) {
  return (static_cast<uint32_t>(exponent + kExponentBias) << kMantissaBits) * kBothHalves;
}

__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b,
                                                   uint32_t addend = kSignBits) {
  uint32_t result;
  if constexpr (kIsBf16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(addend));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(addend));
  }
  return result;
}

/// One half in both. This becomes a part of the multiplication that takes it.
__device__ __forceinline__ uint32_t broadcast_half(uint32_t pair, int half) {
  uint32_t result;
  if (half == 0) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low}; }"
        : "=r"(result)
        : "r"(pair));
  } else {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high}; }"
        : "=r"(result)
        : "r"(pair));
  }
  return result;
}

/// To the left, or by a negative count to the right.
__device__ __forceinline__ uint32_t shifted(uint32_t word, int count) {
  return count >= 0 ? word << count : word >> -count;
}

/// Bytes `byte` and `byte` + 2 as E4M3, times 2^-8.
__device__ __forceinline__ uint32_t decode_e4m3(uint32_t word, int byte) {
  constexpr int kMagnitudeBit = kMantissaBits - 3;
  const uint32_t bits =
      (shifted(word, 8 - 8 * byte) & kSignBits) |
      (shifted(word, kMagnitudeBit - 8 * byte) & kBothHalves * 0x7f << kMagnitudeBit);
  return kIsBf16 ? multiply_pairs(bits, power_of_two_pair(kExponentBias - 15)) : bits;
}

/// A word's pair as E2M1, times 2^(1 - kExponentBias).
__device__ __forceinline__ uint32_t decode_e2m1(uint32_t word, int pair) {
  const auto move = [&](int bit, uint32_t mask, int place) {
    return shifted(word, place - e2m1_bit(pair, bit)) & mask * kBothHalves << place;
  };
  if (pair == 3) {
    return move(3, 1, 15) | move(1, 3, kMantissaBits) | move(0, 1, kMantissaBits - 1);
  }
  return kIsBf16 ? word << 3 * pair & 0x81c0U * kBothHalves
                 : move(3, 1, 15) | move(0, 7, kMantissaBits - 1);
}

/// The values, plus 128, of the four IQ4 codes in the low half of `codes`, one in each byte.
__device__ __forceinline__ uint32_t look_up_iq4(uint32_t codes) {
  const auto among = [&](int64_t values) {
    return __byte_perm(static_cast<uint32_t>(values), static_cast<uint32_t>(values >> 32), codes);
  };
  return __byte_perm(among(Config::kLowIq4Values), among(Config::kHighIq4Values),
                     0x3210U | (codes >> 1 & 0x4444U));
}

/// One lane's part of one step of a strip. Arguments must be known when the kernel is compiled, but
/// for a group that kVaries.
class StripStep {
 public:
  StripStep() = default;

  __device__ __forceinline__ StripStep(const uint8_t* codes, const uint8_t* header, int lane) {
    load_plane<kLowBits>(low_, codes, lane);
    if constexpr (kHighBits > 0) {
      load_plane<kHighBits>(high_, codes + kLowBits * kStepDepth, lane);
    }
    const int row = Config::kRowsShareScale ? 0 : lane / 4;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int start = piece_start(piece);
      const int bits = step_layout().piece_bits(start);
      const uint8_t* address = header + start + row * (bits / 8);
      pieces_[piece] = bits == 32   ? *reinterpret_cast<const uint32_t*>(address)
                       : bits == 16 ? *reinterpret_cast<const uint16_t*>(address)
                                    : *address;
    }
  }

  __device__ __forceinline__ bool has_large_scales() const {
    return kHasLargeScales && (pieces_[0] & 0x80808080U) != 0;
  }

  /// Pairs 2 s and 2 s + 1 are those of slice s.
  template <bool kLargeScales>
  __device__ __forceinline__ uint32_t pair(int index) const {
    const int group = index / (2 * kGroupSlices);
    if constexpr (kCodes == CodeKind::e4m3) {
      return decode_e4m3(low_[index / 2], index % 2);
    } else if constexpr (kCodes == CodeKind::e2m1) {
      return with_folded_scale<kLargeScales>(decode_e2m1(low_[index / 4], index % 4), group);
    } else {
      // Integers below 256 are subnormal numbers, or just above them, where the spacing is the
      // same. So a code of 4 bits need not be moved to the bottom.
      const int excess = kCodes == CodeKind::integer && Config::kCodeBits == 4 ? index % 2 * 4 : 0;
      return multiply_pairs(
          integer_pair(index, excess), power_of_two_pair(kLift - excess),
          multiply_pairs(zero(group) * kBothHalves, power_of_two_pair(kLift) | kSignBits));
    }
  }

  template <bool kVaries = false>
  __device__ __forceinline__ float scale(int group) const {
    return factor<kVaries>(step_layout().scale_at(0), step_layout().sub_scale_at(0), group);
  }

  /// Without kUnit.
  template <bool kVaries = false>
  __device__ __forceinline__ float offset(int group) const {
    return factor<kVaries>(step_layout().offset_at(0), step_layout().sub_offset_at(0), group);
  }

 private:
  static constexpr int kLowBits = step_layout().low_plane_bits();
  static constexpr int kHighBits = step_layout().high_plane_bits();
  static constexpr int kRecordWords = step_layout().record_bits() / 32;
  static constexpr int kPieces = kRecordWords + (step_layout().record_bits() % 32 + 15) / 16;
  /// The exponent that takes the least subnormal number to kUnit.
  static constexpr int kLift = unit_exponent() + kExponentBias + kMantissaBits - 1;

  static constexpr int piece_start(int piece) {
    return piece <= kRecordWords ? 32 * piece : 32 * kRecordWords + 16;
  }

  template <int kBits, int kWords>
  static __device__ __forceinline__ void load_plane(uint32_t (&words)[kWords], const uint8_t* plane,
                                                    int lane) {
    if constexpr (kBits == 4) {
      const uint4 four = reinterpret_cast<const uint4*>(plane)[lane];
      words[0] = four.x;
      words[1] = four.y;
      words[2] = four.z;
      words[3] = four.w;
    } else if constexpr (kBits == 2) {
      const uint2 two = reinterpret_cast<const uint2*>(plane)[lane];
      words[0] = two.x;
      words[1] = two.y;
    } else {
#pragma unroll
      for (int word = 0; word < kBits; ++word) {
        words[word] = reinterpret_cast<const uint32_t*>(plane)[word * kWarpSize + lane];
      }
    }
  }

  /// A plane's bits of a pair, from bit `place` of each half on.
  template <int kBits, int kWords>
  static __device__ __forceinline__ uint32_t plane_pair(const uint32_t (&words)[kWords], int index,
                                                        int place) {
    constexpr int kWordPairs = 16 / kBits;
    return shifted(words[index / kWordPairs], place - index % kWordPairs * kBits) &
           ((1U << kBits) - 1) * kBothHalves << place;
  }

  /// The two integers, times 2^excess.
  __device__ __forceinline__ uint32_t integer_pair(int index, int excess) const {
    if constexpr (kCodes == CodeKind::iq4) {
      const uint32_t word = low_[index / 4];
      return __byte_perm(look_up_iq4(word), look_up_iq4(word >> 16), 0x400U + index % 4 * 0x101U) &
             0xffU * kBothHalves;
    } else if constexpr (kHighBits > 0) {
      return plane_pair<kLowBits>(low_, index, 0) | plane_pair<kHighBits>(high_, index, kLowBits);
    } else {
      return plane_pair<kLowBits>(low_, index, excess);
    }
  }

  __device__ __forceinline__ uint32_t zero(int group) const {
    if constexpr (Config::kHasZeros) {
      return field(step_layout().zero_at(group), 8);
    } else if constexpr (kCodes == CodeKind::iq4) {
      return 128;
    } else {
      return Config::kHasOffsets ? 0 : 1U << (Config::kCodeBits - 1);
    }
  }

  template <bool kLargeScales>
  __device__ __forceinline__ uint32_t with_folded_scale(uint32_t values, int group) const {
    if constexpr (kScales == ScaleKind::e4m3) {
      // Two scales at a time, which are 2^8 short, as the values are 2^(kExponentBias - 1).
      uint32_t scales = decode_e4m3(pieces_[group / 4], group % 2);
      scales = multiply_pairs(scales, power_of_two_pair(kExponentBias + 7 + unit_exponent()));
      return multiply_pairs(values, broadcast_half(scales, group % 4 / 2));
    } else if constexpr (kFoldsScales && !kLargeScales) {
      // A scale of up to 1 leaves room for the factor that the values lack.
      const uint32_t scales = __byte_perm(pieces_[0], 0, 0x4240U + group % 2 * 0x101U);
      return multiply_pairs(
          values, broadcast_half((scales << kMantissaBits) + power_of_two_pair(-1), group / 2));
    } else if constexpr (kFoldsScales) {
      const uint32_t scale = __byte_perm(__float_as_uint(this->scale(group)), 0, 0x3232);
      return multiply_pairs(multiply_pairs(values, power_of_two_pair(kExponentBias - 1)), scale);
    } else {
      return values;
    }
  }

  /// Bits of the row's record.
  __device__ __forceinline__ uint32_t field(int first, int count) const {
    const int start = step_layout().piece_start(first);
    const int end = start + step_layout().piece_bits(first);
    const int piece = (start + 16) / 32;
    uint32_t bits = pieces_[piece] >> (first - start);
    if (first + count > end) {
      bits |= pieces_[piece + 1] << (end - first);
    }
    return first + count == end ? bits : bits & ~0U >> (32 - count);
  }

  /// A group's, among fields of kBits each from `first` on.
  template <bool kVaries, int kBits>
  __device__ __forceinline__ uint32_t field_of_group(int first, unsigned group) const {
    if constexpr (!kVaries) {
      return field(first + group * kBits, kBits);
    } else {
      constexpr int kFitting = kBits <= 4 ? 8 : (kBits <= 8 ? 4 : 32 / kBits);
      constexpr int kTogether = kFitting < kStepGroups ? kFitting : kStepGroups;
      uint32_t fields = field(first, kTogether * kBits);
#pragma unroll
      for (int next = kTogether; next < kStepGroups; next += kTogether) {
        fields = group >= next ? field(first + next * kBits, kTogether * kBits) : fields;
      }
      return fields >> group % kTogether * kBits & ~0U >> (32 - kBits);
    }
  }

  /// A scale or an offset, from where the fields of its two levels start.
  template <bool kVaries>
  __device__ __forceinline__ float factor(int first, int first_sub, int group) const {
    constexpr int kBits = step_layout().scale_bits();
    if constexpr (Config::kSubScaleBits == 0) {
      return floating(field_of_group<kVaries, kBits>(first, group));
    } else {
      return floating(field(first, kBits)) *
             sub_scale(field_of_group<kVaries, Config::kSubScaleBits>(first_sub, group));
    }
  }

  static __device__ __forceinline__ float floating(uint32_t bits) {
    if constexpr (kScales == ScaleKind::f32) {
      return __uint_as_float(bits);
    } else if constexpr (kScales == ScaleKind::f16) {
      return to_float(f16{static_cast<uint16_t>(bits)});
    } else if constexpr (kScales == ScaleKind::bf16) {
      return __uint_as_float(bits << 16);
    } else {
      return __uint_as_float(max(bits << 23, 1U << 22));  // E8M0, whose least value is subnormal.
    }
  }

  /// Through the mantissa of 2^23, since a conversion has an eighth of an addition's rate.
  static __device__ __forceinline__ float sub_scale(uint32_t bits) {
    return __uint_as_float(bits | 0x4b000000U) - (0x1p23F + step_layout().sub_scale_bias());
  }

  uint32_t low_[kLowBits];
  uint32_t high_[kHighBits > 0 ? kHighBits : 1];
  uint32_t pieces_[kPieces];
};

/// One step of a fragment's two strips.
struct FragmentStep {
  StripStep strips[2];

  __device__ __forceinline__ bool has_large_scales() const {
    return strips[0].has_large_scales() | strips[1].has_large_scales();
  }

  /// The tensor cores' `a`.
  template <bool kLargeScales>
  __device__ __forceinline__ void decode(int slice, unsigned (&a)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = strips[i % 2].pair<kLargeScales>(2 * slice + i / 2);
    }
  }

  /// Adds a group's products with a tile of tokens to `sums`. `x_sums` are those of the group's
  /// values of x for the lane's two tokens, times kUnit.
  __device__ __forceinline__ void add_group(int group, const float* products, float2 x_sums,
                                            float* sums) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i] = fmaf(strips[i / 2].scale(group), products[i], sums[i]);
      if constexpr (Config::kHasOffsets) {
        sums[i] = fmaf(strips[i / 2].offset(group), i % 2 == 0 ? x_sums.x : x_sums.y, sums[i]);
      }
    }
  }

  /// Likewise for one token whose groups are spread over the tile's columns, in even steps.
  __device__ __forceinline__ void add_spread_groups(const float* products, float2 x_sums,
                                                    float* sums) const {
#pragma unroll
    for (int i = 0; i < 4; i += kStepGroups == 8 ? 1 : 2) {
      const int group = (threadIdx.x % 4 * 2 + i % 2) * kStepGroups / 8;
      float& sum = sums[i / 2 * 2];
      sum = fmaf(strips[i / 2].scale<true>(group), products[i], sum);
      if constexpr (Config::kHasOffsets) {
        sum = fmaf(strips[i / 2].offset<true>(group), i % 2 == 0 ? x_sums.x : x_sums.y, sum);
      }
    }
  }
};

}  // namespace treadle::backend::cuda
