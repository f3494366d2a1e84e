// With kPrefixWorks the Hopper kernel does the job of attention/prefix.cu. A tile is one K/V head
// of a work: its "tokens" are the one query of each of the work's sequences, which lie side by side
// in q. It leaves partial rows.
#pragma once

#include "attention/hopper_shared.cuh"
#include "attention/partials.cuh"

namespace treadle::backend::cuda {

/// Its sequence is the work's first, with the others' queries for its own.
__device__ __forceinline__ Tile tile_of_work(const AttentionProblem& problem,
                                             const PrefixWork& work, int kv_head) {
  Tile tile{read_sequence(problem, work.first_sequence),
            0,
            kv_head * kTileHeads,
            kv_head,
            {work.first_key, work.end_key}};
  tile.sequence.q_len = work.sequences;
  return tile;
}

/// `first_row` is the warp's, within the tile.
__device__ __forceinline__ RowMasks masks_of_prefix(const AttentionProblem& problem,
                                                    const Tile& tile, int first_row) {
  RowMasks masks;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const TileRow row(tile, {kTileTokens, kTileHeads}, first_row + 8 * half + lane_index() / 4);
    masks.set(half, problem, read_sequence(problem, tile.sequence.index + row.token), 0, row.head);
    masks.end_at(half, tile.keys.end);
  }
  return masks;
}

__device__ __forceinline__ void store_prefix(const AttentionProblem& problem,
                                             const TileNotice& notice, int first_row,
                                             const float (&output)[kOutputValues],
                                             const OnlineSoftmax& softmax) {
  const Tile& tile = notice.tile;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const TileRow row(tile, {kTileTokens, kTileHeads}, first_row + 8 * half + lane_index() / 4);
    const RowSoftmax result = softmax.finish(half, notice.poisoned != 0);
    if (row.exists) {
      const int slot = notice.split.index + row.token * notice.split.count;
      store_partial(prefix_partial(problem, slot, row.head), output, half, result);
    }
  }
}

}  // namespace treadle::backend::cuda
