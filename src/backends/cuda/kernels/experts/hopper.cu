// The grouped product for dense f16 or bf16 weights with aligned rows, on Hopper. The weights take
// the tensor core's M side, since an expert may have few rows of x.
//
// Each multiplying warpgroup has two panels of 64 rows of weights, one from each half of the tile,
// and one thread of another warpgroup loads. Steps of k form a ring of kStages. For each stage,
// `full` counts the loader and its bytes, and `empty` the multiplying warps. A block goes on from
// tile to tile. The two blocks of a cluster with kShares have neighbouring tiles of the same
// tokens, and each loads half of x for both.
#include "hopper.cuh"

#include "experts/dense_tile.cuh"
#include "quantized/params.h"
#include "wgmma.cuh"

namespace treadle::backend::cuda {

constexpr int kWarpgroups = kTileRows / 128;
constexpr int kWarps = 4 * kWarpgroups;
constexpr int kStages = Config::kStages;
constexpr bool kShares = Config::kShares;
constexpr int kSharers = kShares ? 2 : 1;
constexpr int kWeightBytes = kTileRows * kDenseRowBytes;
constexpr int kStageBytes = kWeightBytes + kTokens * kDenseRowBytes;

__device__ __forceinline__ unsigned stage_address(int stage) {
  extern __shared__ __align__(1024) uint8_t shared[];
  return static_cast<unsigned>(__cvta_generic_to_shared(shared)) + stage * kStageBytes;
}

__device__ __forceinline__ unsigned full_barrier(int stage) {
  return stage_address(kStages) + 8 * stage;
}

__device__ __forceinline__ unsigned empty_barrier(int stage) {
  return full_barrier(kStages + stage);
}

/// Calls visit(tile, steps) for each of this block's tiles.
template <typename Visit>
__device__ __forceinline__ void for_tiles(const DenseGroupsParams& params, const Visit& visit) {
  const int steps = static_cast<int>((params.product.k + kDenseDepth - 1) / kDenseDepth);
  for (unsigned item = blockIdx.x / kSharers; item < params.product.work_items;
       item += gridDim.x / kSharers) {
    DenseTile tile(params, item);
    tile.column = tile.column * kSharers + blockIdx.x % kSharers;
    visit(tile, steps);
  }
}

__device__ __forceinline__ void load_tiles(const DenseGroupsParams& params) {
  RingPosition<kStages> position;
  for_tiles(params, [&](const DenseTile& tile, int steps) {
    for (int step = 0; step < steps && tile.rows.count > 0; ++step, position.advance()) {
      const unsigned stage = stage_address(position.stage);
      const unsigned full = full_barrier(position.stage);
      barrier_wait(empty_barrier(position.stage), position.parity ^ 1);
      barrier_arrive_expect(full, kWeightBytes + kSharers * params.x_box_bytes);
#pragma unroll
      for (int matrix = 0; matrix < kWeightMatrices; ++matrix) {
        tma_load(stage + matrix * kMatrixRows * kDenseRowBytes, &params.weights[matrix], full,
                 Config::kStreams ? CacheHint::evict_first : CacheHint::normal, step * kDenseDepth,
                 tile.column * kMatrixRows, tile.rows.expert);
      }
      if constexpr (kShares) {
        // The halves overlap if they are not whole groups of 8 rows.
        const int token = blockIdx.x % 2 * (kTokens / 16 * 8);
        tma_load_multicast(stage + kWeightBytes + token * kDenseRowBytes, &params.x, full, 0b11,
                           CacheHint::normal, step * kDenseDepth, tile.rows.first_of_x + token);
      } else {
        tma_load(stage + kWeightBytes, &params.x, full, CacheHint::normal, step * kDenseDepth,
                 tile.rows.first_of_x);
      }
    }
  });
}

/// A panel's sums are fragments as they are, unless the other panel has their ups.
__device__ __forceinline__ void store_panels(const DenseGroupsParams& params, const DenseTile& tile,
                                             int warp, const float (&sums)[2][kTokens / 2]) {
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    if constexpr (Config::kGated) {
      float fragment[kTokens / 2];
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) {
        fragment[i] = sums[i / 2 % 2][i / 4 * 4 + 2 * index + i % 2];
      }
      tile.store(params, 2 * warp + index, fragment);
    } else {
      tile.store(params, index * kWarps + warp, sums[index]);
    }
  }
}

__device__ __forceinline__ void multiply_tiles(const DenseGroupsParams& params, int warp) {
  RingPosition<kStages> position;
  const auto release = [](int stage) {
    const unsigned lane = threadIdx.x % kWarpSize;
    if (kShares && lane < 2) {
      barrier_arrive_remote(remote_address(empty_barrier(stage), lane));
    } else if (!kShares && lane == 0) {
      barrier_arrive(empty_barrier(stage));
    }
  };
  for_tiles(params, [&](const DenseTile& tile, int steps) {
    if (warp_uniform(tile.rows.count) == 0) {
      return;
    }
    float sums[2][kTokens / 2];
    int previous_stage = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, position.advance()) {
      const unsigned stage = stage_address(position.stage);
      const MatrixDescriptor weights = k_major_descriptor(stage + warp / 4 * 64 * kDenseRowBytes);
      const MatrixDescriptor tokens = k_major_descriptor(stage + kWeightBytes);
      barrier_wait(full_barrier(position.stage), position.parity);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        wgmma<Config::A, false, false>(sums[i % 2],
                                       weights.advanced(i % 2 * kWeightBytes / 2 + i / 2 * 32),
                                       tokens.advanced(i / 2 * 32), step > 0 || i > 1);
      }
      wgmma_commit();
      // With few tokens loads are the limit, so freeing the stage at once is worth more than
      // overlapping products.
      if constexpr (Config::kStreams) {
        wgmma_wait<0>();
        release(position.stage);
      } else {
        wgmma_wait<1>();
        if (step > 0) {
          release(previous_stage);
        }
        previous_stage = position.stage;
      }
    }
    if constexpr (!Config::kStreams) {
      wgmma_wait<0>();
      release(previous_stage);
    }
    fence_registers(sums);
    store_panels(params, tile, warp, sums);
  });
}

/// A block starts once the other's barriers exist, and stays until that can no longer reach its
/// own.
__device__ __forceinline__ void meet_sharer() {
  if constexpr (kShares) {
    meet_cluster();
  }
}

extern "C" __global__ void __launch_bounds__((kWarps + 4) * kWarpSize, Config::kResidentBlocks)
    experts_hopper(const __grid_constant__ DenseGroupsParams params) {
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  if (threadIdx.x == kWarps * kWarpSize) {
    prefetch_tensor_map(&params.x);
    for (int matrix = 0; matrix < kWeightMatrices; ++matrix) {
      prefetch_tensor_map(&params.weights[matrix]);
    }
    for (int stage = 0; stage < kStages; ++stage) {
      barrier_init(full_barrier(stage), 1);
      barrier_init(empty_barrier(stage), kSharers * kWarps);
    }
    fence_barrier_init();
  }
  __syncthreads();
  meet_sharer();
  allow_next_kernel();
  if (warp >= kWarps) {
    shrink_registers<kLoaderRegisters>();
    if (warp == kWarps && elect_one()) {
      wait_for_previous_kernel();
      load_tiles(params);
    }
    meet_sharer();
  } else {
    grow_registers<multiplier_registers(kWarpgroups, Config::kResidentBlocks)>();
    wait_for_previous_kernel();
    multiply_tiles(params, warp);
    meet_sharer();
  }
}

}  // namespace treadle::backend::cuda
