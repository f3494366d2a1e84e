// The tiled Hopper kernel's sums, in PTX registers that have names.
//
// The compiler's time for an asm statement grows with the square of its outputs, and a wgmma that
// binds its sums has up to 128. These statements bind none, which saves a quarter of the kernel's
// compile time and gives the assembler the same instructions. Sum 5 of slab 1 is `sum1_5`, and
// config.h's TREADLE_SLAB_SUMS lists those of the slab in operand 0.
#pragma once

#include "matmul/tile_shape.cuh"

namespace treadle::backend::cuda {

/// At the kernel's start, from where it can be neither copied nor moved behind a use.
__device__ __forceinline__ void declare_named_sums() {
  static_assert(kSlabs <= 3);
  asm volatile(".reg .f32 sum0_<%0>, sum1_<%0>, sum2_<%0>;" ::"n"(kSideN / 2));
}

/// wgmma() of wgmma.cuh for each slab from kSlab on. `side_m` names the first slab's rows.
template <int kSlab = 0>
__device__ __forceinline__ void wgmma_into_named_sums(MatrixDescriptor side_m,
                                                      MatrixDescriptor side_n, bool accumulate) {
  const MatrixDescriptor slab = side_m.advanced(kSlab * kSlabStride * kRowBytes);
#define TREADLE_NAMED_PRODUCT(depth_and_types, transpositions)                              \
  asm volatile(                                                                             \
      "{\n.reg .pred keep;\nsetp.ne.b32 keep, %1, 0;\n"                                     \
      "wgmma.mma_async.sync.aligned.m64n%2" depth_and_types " {" TREADLE_SLAB_SUMS          \
      "}, %3, %4, keep, 1, 1" transpositions ";\n}" ::"n"(kSlab),                           \
      "r"(static_cast<int>(accumulate)), "n"(kSideN), "l"(slab.bits()), "l"(side_n.bits()), \
      "n"(int{!kSideMAlongK}), "n"(int{!kSideNAlongK}))
  if constexpr (kSameType<Element, float>) {
    TREADLE_NAMED_PRODUCT("k8.f32.tf32.tf32", "");
  } else if constexpr (kSameType<Element, f16>) {
    TREADLE_NAMED_PRODUCT("k16.f32.f16.f16", ", %5, %6");
  } else {
    TREADLE_NAMED_PRODUCT("k16.f32.bf16.bf16", ", %5, %6");
  }
#undef TREADLE_NAMED_PRODUCT
  if constexpr (kSlab + 1 < kSlabs) {
    wgmma_into_named_sums<kSlab + 1>(side_m, side_n, accumulate);
  }
}

/// After wgmma_wait(). It reads fragments of four sums, and costs no instruction.
template <int kFirst = 0, int kCount = kSlabs * kSideN / 8>
__device__ __forceinline__ void read_named_sums(Sums& sums) {
  if constexpr (kCount > 1) {
    read_named_sums<kFirst, kCount / 2>(sums);
    read_named_sums<kFirst + kCount / 2, kCount - kCount / 2>(sums);
  } else {
    constexpr int kSlab = kFirst / (kSideN / 8);
    constexpr int kIndex = kFirst % (kSideN / 8) * 4;
    float* const fragment = &sums[kSlab][kIndex];
    asm volatile(
        "mov.f32 %0, sum%4_%5;\nmov.f32 %1, sum%4_%6;\nmov.f32 %2, sum%4_%7;\nmov.f32 %3, sum%4_%8;"
        : "=f"(fragment[0]), "=f"(fragment[1]), "=f"(fragment[2]), "=f"(fragment[3])
        : "n"(kSlab), "n"(kIndex), "n"(kIndex + 1), "n"(kIndex + 2), "n"(kIndex + 3));
  }
}

}  // namespace treadle::backend::cuda
