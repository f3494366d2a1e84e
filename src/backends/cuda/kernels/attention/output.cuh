// Writes a warp's 16 finished rows of a prefill tile, straight from its registers.
#pragma once

#include "attention/softmax.cuh"
#include "attention/tiles.cuh"

namespace treadle::backend::cuda {

/// Exchanges among four neighbouring lanes: item i of lane l becomes item l of lane i.
__device__ __forceinline__ void transpose_in_quad(unsigned (&items)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool is_upper = (lane_index() & distance) != 0;
#pragma unroll
    for (int lower = 0; lower < 4; ++lower) {
      if ((lower & distance) == 0) {
        unsigned& kept_by_lower = items[lower];
        unsigned& kept_by_upper = items[lower + distance];
        const unsigned received =
            __shfl_xor_sync(kAllLanes, is_upper ? kept_by_lower : kept_by_upper, distance);
        kept_by_lower = is_upper ? received : kept_by_lower;
        kept_by_upper = is_upper ? kept_by_upper : received;
      }
    }
  }
}

/// One half of `output`, times `factor`. The whole warp calls it; `target` is null for no row.
template <typename Stored, int kValues>
__device__ __forceinline__ void store_row(Stored* target, const float (&output)[kValues], int half,
                                          float factor, int columns = kValueDim) {
  const int quad_lane = lane_index() % 4;
  if constexpr (Config::kAligned && sizeof(Stored) == 2) {
    // Each lane gathers 8 neighbouring columns, so that a quad writes 64 contiguous bytes.
    constexpr int kChunks = kValues / 4;
#pragma unroll
    for (int first_chunk = 0; first_chunk < kChunks; first_chunk += 4) {
      unsigned pairs[4] = {};
#pragma unroll
      for (int chunk = first_chunk; chunk < min(first_chunk + 4, kChunks); ++chunk) {
        pairs[chunk - first_chunk] = pack_two<Stored>(output[4 * chunk + 2 * half] * factor,
                                                      output[4 * chunk + 2 * half + 1] * factor);
      }
      transpose_in_quad(pairs);
      if (target != nullptr && first_chunk + quad_lane < columns / 8) {
        reinterpret_cast<uint4*>(target)[first_chunk + quad_lane] =
            make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
      }
    }
  } else {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int column = column_of(i) + 2 * quad_lane;
      if (half_of(i) == half && target != nullptr && column < columns) {
        target[column] = from_float<Stored>(output[i] * factor);
      }
    }
  }
}

__device__ __forceinline__ void store_log_sum_exp(const AttentionProblem& problem,
                                                  const Sequence& sequence, const TileRow& row,
                                                  const RowSoftmax& result) {
  if (problem.lse.base != nullptr && row.exists && lane_index() % 4 == 0) {
    *row_address<float>(problem.lse, sequence.index, sequence.q_start + row.token, row.head) =
        result.log_sum_exp(problem, row.head);
  }
}

/// `first_row` is the warp's, within the tile.
__device__ __forceinline__ void store_rows(const AttentionProblem& problem, const Tile& tile,
                                           const TileShape& shape, int first_row,
                                           const float (&output)[kOutputValues],
                                           const OnlineSoftmax& softmax, bool poisoned) {
  const Sequence& sequence = tile.sequence;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const TileRow row(tile, shape, first_row + 8 * half + lane_index() / 4);
    const RowSoftmax result = softmax.finish(half, poisoned || sequence.fault != Sequence::kSound);
    const int token = sequence.q_start + row.token;
    Element* const target = row_address<Element>(problem.out, sequence.index, token, row.head);
    store_row(row.exists ? target : nullptr, output, half, result.normalizer(problem, row.head));
    store_log_sum_exp(problem, sequence, row, result);
  }
}

/// The masks of the same rows.
template <bool kPrefetchesSinks = true>
__device__ __forceinline__ RowMasks masks_of_rows(const AttentionProblem& problem, const Tile& tile,
                                                  const TileShape& shape, int first_row) {
  RowMasks masks;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const TileRow row(tile, shape, first_row + 8 * half + lane_index() / 4);
    masks.set(half, problem, tile.sequence, row.token, row.head);
    if constexpr (kPrefetchesSinks) {
      prefetch_sink(problem, row.head);
    }
  }
  return masks;
}

}  // namespace treadle::backend::cuda
