// What attention/warp.cuh does, for the four warps of a block together, on wgmma. It takes aligned
// 16-bit rows.
#pragma once

#include "attention/warp.cuh"
#include "hopper.cuh"
#include "wgmma.cuh"

namespace treadle::backend::cuda {

template <int kRowTiles, int kKeys>
class WarpgroupAttention {
 public:
  /// A row tile is 64 rows: 16 of each warp in turn.
  using Queries = SharedRows<QueryRow, 64 * kRowTiles>;
  using Keys = SharedRows<KeyRow, kKeys>;
  using Values = SharedRows<ValueRow, kKeys>;

  RowMasks masks[kRowTiles];
  OnlineSoftmax softmax[kRowTiles];
  float output[kRowTiles][kOutputValues] = {};

  /// Starts to copy this warp's queries into the block's, which begin at `address`.
  static __device__ __forceinline__ Queries gather_queries(unsigned address,
                                                           const Element* my_query) {
    const auto cursor = Queries{address}.for_copies(threadIdx.x / kWarpSize * 16);
    gather_rows<QueryRow, 16 * kRowTiles>(my_query, [&](unsigned row, unsigned chunk) {
      return cursor(row / 16 * 64 + row % 16, chunk);
    });
    return {address};
  }

  /// Between a thread's copies and the barrier that hands them over.
  static __device__ __forceinline__ void publish_copies() { fence_async_shared(); }

  __device__ __forceinline__ void score(Queries query_rows, Keys key_rows) {
    const MatrixDescriptor queries = k_major_descriptor(query_rows.address);
    const MatrixDescriptor keys = k_major_descriptor(key_rows.address);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kPaddedDim / 16; ++step) {
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        wgmma<Element>(scores_[tile],
                       queries.advanced(step / 4 * Queries::kLineStride + 64 * tile * kLineBytes +
                                        step % 4 * 32),
                       keys.advanced(step / 4 * Keys::kLineStride + step % 4 * 32), step > 0);
      }
    }
    wgmma_commit();
    wgmma_wait<0>();
    fence_registers(scores_);
  }

  __device__ __forceinline__ void weigh(const AttentionProblem& problem, int first_key,
                                        float scale) {
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      scale_and_cap(scores_[tile], problem, scale);
      masks[tile].apply(scores_[tile], problem, first_key);
      softmax[tile].update(scores_[tile], scale);
      softmax[tile].correct(output[tile]);
      pack_weights(weights_[tile], scores_[tile]);
    }
  }

  __device__ __forceinline__ void accumulate(Values value_rows) {
    const MatrixDescriptor values = mn_major_descriptor(value_rows.address, Values::kLineStride);
    fence_registers(output);
    fence_registers(weights_);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        wgmma_from_registers<Element, true>(output[tile], weights_[tile][step],
                                            values.advanced(16 * step * kLineBytes), true);
      }
    }
    wgmma_commit();
    wgmma_wait<0>();
    fence_registers(output);
    fence_registers(weights_);
  }

  __device__ __forceinline__ void finish() {}

 private:
  float scores_[kRowTiles][kKeys / 2];
  unsigned weights_[kRowTiles][kKeys / 16][4];
};

}  // namespace treadle::backend::cuda
