// What the two chunked kernels of the delta rule share.
#pragma once

#include "config.h"
#include "mma.cuh"
#include "recurrent/sequences.cuh"

namespace treadle::backend::cuda {

using Element = Config::Element;
constexpr int kKeyDim = Config::kKeyDim;
constexpr int kChunk = ChunkRecord::kTokens;
/// A chunk's tokens in tiles of 16.
constexpr int kTokenTiles = kChunk / 16;
constexpr int kKeyRowBytes = padded_row_bytes(kKeyDim);
/// The threads that share a copy.
constexpr int kCopiers = 128;

/// Starts to copy kWidth elements of a chunk's tokens into padded rows or swizzled panels, with
/// zeros after `tokens`.
template <int kWidth, bool kSwizzled = false>
__device__ __forceinline__ void copy_chunk_rows(unsigned target, const StridedHeads& view,
                                                int first_token, int tokens, int head,
                                                int first_column = 0) {
  constexpr int kRowCopies = kWidth / 8;
  const Element* const first =
      static_cast<const Element*>(view.data) + view.offset(0, first_token, head) + first_column;
#pragma unroll
  for (int base = 0; base < kChunk * kRowCopies; base += kCopiers) {
    const unsigned copy = base + threadIdx.x % kCopiers;
    const int row = copy / kRowCopies;
    const int column = copy % kRowCopies * 8;
    const unsigned place =
        kSwizzled ? column / 64 * ChunkLayout::kPanelBytes + row * 128 + (column / 8 ^ row) % 8 * 16
                  : row * padded_row_bytes(kWidth) + 2 * column;
    copy_async(target + place, first + min(row, tokens - 1) * view.token_stride + column,
               row < tokens ? 16 : 0);
  }
}

/// A lane's address, in 16 x 16 elements of padded rows, for a load whose matrices go first across
/// and then down, or first down and then across.
template <int kRowBytes>
__device__ __forceinline__ unsigned lane_offset_across() {
  const int lane = lane_index();
  return (lane / 16 * 8 + lane % 8) * kRowBytes + lane / 8 % 2 * 16;
}

template <int kRowBytes>
__device__ __forceinline__ unsigned lane_offset_down() {
  return lane_index() % 16 * kRowBytes + lane_index() / 16 * 16;
}

/// The sums of 16 x 16 elements, as two fragments side by side.
using SumTile = float[2][4];

/// sums += a * b, where `b` holds the fragments of the first 8 columns and then of the others.
__device__ __forceinline__ void multiply_tile(SumTile& sums, const unsigned (&a)[4],
                                              const unsigned (&b)[4]) {
  mma<Element>(sums[0], a, b[0], b[1]);
  mma<Element>(sums[1], a, b[2], b[3]);
}

}  // namespace treadle::backend::cuda
