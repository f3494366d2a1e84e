// The portable family's building blocks (sm_80 and later): asynchronous copies, fragment loads and
// warp-wide matrix products. Shared memory is named by its 32-bit address.
//
// Fragments of d[16, 8] += a[16, k] * b[k, 8], with row = lane / 4 and pair = 2 * (lane % 4):
//   d[0], d[1] are (row, pair), (row, pair + 1); d[2], d[3] the same in row + 8.
//   16-bit, two elements a register: a[0] is (row, pair), a[1] (row + 8, pair), a[2] (row, pair +
//   8),
//     a[3] (row + 8, pair + 8); b0 is k = pair of column `row`, b1 is k = pair + 8.
//   tf32, with column = lane % 4: a[0] is (row, column), a[1] (row + 8, column), a[2] and a[3] the
//     same in column + 4; b0 is k = column of column `row`, b1 is k = column + 4.
#pragma once

#include "common.cuh"

namespace treadle::backend::cuda {

/// Copies the first `valid_bytes` of kBytes (4, 8 or 16) and fills the rest with zeros. Both
/// addresses are aligned to kBytes. With 0 valid bytes, `source` is not read.
template <int kBytes = 16>
__device__ __forceinline__ void copy_async(unsigned target, const void* source,
                                           int valid_bytes = kBytes) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target),
                 "l"(source), "r"(valid_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(target), "l"(source),
                 "r"(valid_bytes), "n"(kBytes)
                 : "memory");
  }
}

/// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits until at most kPending of this thread's groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Loads four 8 x 8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix
/// l / 8, and receives (row, pair) of each, or (pair, row) if transposed.
template <bool kTransposed = false>
__device__ __forceinline__ void load_matrices(unsigned (&matrices)[4], unsigned address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(address)
                 : "memory");
  }
}

/// The same for two matrices, whose addresses come from lanes 0 to 15.
template <bool kTransposed = false>
__device__ __forceinline__ void load_matrices(unsigned (&matrices)[2], unsigned address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(matrices[0]), "=r"(matrices[1])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(matrices[0]), "=r"(matrices[1])
                 : "r"(address)
                 : "memory");
  }
}

/// Rounds to nearest. The tensor core itself would truncate.
__device__ __forceinline__ unsigned to_tf32(float value) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

#define TREADLE_MMA(shape, type)                                             \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

/// d += a * b: k is 16 for f16 and bf16, and 8 for float, which means tf32.
template <typename Element>
__device__ __forceinline__ void mma(float (&d)[4], const unsigned (&a)[4], unsigned b0,
                                    unsigned b1) {
  if constexpr (kSameType<Element, f16>) {
    TREADLE_MMA("m16n8k16", "f16");
  } else if constexpr (kSameType<Element, bf16>) {
    TREADLE_MMA("m16n8k16", "bf16");
  } else {
    TREADLE_MMA("m16n8k8", "tf32");
  }
}

#undef TREADLE_MMA

/// A fragment of f32 values, each the sum of two TF32 numbers to within its last bit. An infinity
/// gives NaN.
template <int kCount>
struct Tf32Parts {
  unsigned high[kCount];
  unsigned low[kCount];

  __device__ __forceinline__ void set(int index, float value) {
    high[index] = (__float_as_uint(value) + 0x1000U) & 0xffffe000U;
    low[index] = __float_as_uint(value - __uint_as_float(high[index]));
  }

  __device__ __forceinline__ void load(unsigned address) {
    unsigned bits[kCount];
    load_matrices(bits, address);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      set(i, __uint_as_float(bits[i]));
    }
  }
};

/// Adds a * b, whose fragment starts at `first`, to `large` + `small`. Tensor cores truncate their
/// sums, so the small terms would add error if they went to the large one.
template <int kCount>
__device__ __forceinline__ void mma_in_parts(float (&large)[4], float (&small)[4],
                                             const Tf32Parts<4>& a, const Tf32Parts<kCount>& b,
                                             int first = 0) {
  mma<float>(small, a.low, b.high[first], b.high[first + 1]);
  mma<float>(large, a.high, b.high[first], b.high[first + 1]);
  mma<float>(small, a.high, b.low[first], b.low[first + 1]);
}

}  // namespace treadle::backend::cuda
