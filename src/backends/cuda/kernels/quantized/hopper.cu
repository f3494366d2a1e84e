// Rows of x against a quantised weight, on Hopper. The weights take the tensor core's M side, from
// registers, and kTokens rows of x its N side.
//
// Each of kWarpgroups warpgroups decodes and multiplies 64 rows of weights, a fragment to a warp,
// and one thread of another loads. Steps form a ring of kStages. For each stage, `full` counts the
// loader and its bytes, and `empty` the multiplying warps. Weights fill the ring while the previous
// kernel still runs.
//
// A block goes on from tile to tile. The two blocks of a cluster with kShares have neighbouring
// tiles of the same tokens, and each loads one panel of x for both. The kSplits blocks of a cluster
// instead have one tile, and divide k: see hopper_splits.cuh.
#include "quantized/hopper_block.cuh"
#include "quantized/hopper_splits.cuh"

namespace treadle::backend::cuda {

class Loader {
 public:
  __device__ __forceinline__ explicit Loader(const MappedQuantizedParams& maps)
      : maps_(maps), params_(maps.quantized) {}

  __device__ __forceinline__ void run() {
    const Steps steps(params_);
    const int early_steps = kGrouped ? 0 : min(kStages, steps.end - steps.first);
    for (int stage = 0; stage < early_steps; ++stage) {
      begin_stage(Tile(params_, Tile::first_item()), steps.first + stage, stage);
    }
    allow_next_kernel();
    wait_for_previous_kernel();

    RingPosition<kStages> position;
    int loaded_until = steps.first + early_steps;
    for (unsigned item = Tile::first_item(); item < Tile::items(params_); item += Tile::stride()) {
      const Tile tile(params_, item);
      if (kGrouped && tile.rows.count == 0) {
        continue;
      }
      for (int step = steps.first; step < steps.end; ++step, position.advance()) {
        if (step >= loaded_until) {
          barrier_wait(empty_barrier(position.stage), position.parity ^ 1);
          begin_stage(tile, step, position.stage);
        }
        load_tokens(tile, step, position.stage);
      }
      loaded_until = 0;
    }
  }

 private:
  /// Loads the weights, and also expects what load_tokens() brings.
  __device__ __forceinline__ void begin_stage(const Tile& tile, int step, int stage) const {
    load_weights(maps_, tile.rows.expert, tile.column, step,
                 stage_address(stage) + layout().weights_offset(), full_barrier(stage),
                 kSumsBytes + 2 * maps_.x_box_bytes);
  }

  __device__ __forceinline__ void load_tokens(const Tile& tile, int step, int stage) const {
    const unsigned full = full_barrier(stage);
    const unsigned target = stage_address(stage);
    if constexpr (kShares) {
      const int panel = cluster_rank();
      tma_load_multicast(target + panel * kTokenPanelBytes, &maps_.x, full, 0b11, CacheHint::normal,
                         step * kStepDepth + panel * 64, tile.rows.first_of_x);
    } else {
#pragma unroll
      for (int panel = 0; panel < 2; ++panel) {
        tma_load(target + panel * kTokenPanelBytes, &maps_.x, full, CacheHint::normal,
                 step * kStepDepth + panel * 64, tile.rows.first_of_x);
      }
    }
    if constexpr (Config::kHasOffsets) {
      bulk_load(target + layout().sums_offset(),
                params_.group_sums + (int64_t{tile.row} * params_.steps + step) * (kSumsBytes / 4),
                kSumsBytes, full);
    }
  }

  const MappedQuantizedParams& maps_;
  const QuantizedParams& params_;
};

/// One warp's part of the products.
///
/// A step has rounds of kRoundSlices slices, as many as there are registers for: their operands are
/// decoded, multiplied and waited for together. Meanwhile other warpgroups use the tensor cores,
/// with kTakesTurns in a fixed order.
class Multiplier {
 public:
  __device__ __forceinline__ explicit Multiplier(int warp) : warp_(warp) {
    if (kTakesTurns && warp / 4 == kWarpgroups - 1) {
      pass_turn();
    }
  }

  __device__ __forceinline__ void add_step(int step, TokenSums& sums) {
    barrier_wait(full_barrier(position_.stage), position_.parity);
    const FragmentStep weights =
        read_fragment(stage_pointer(position_.stage) + layout().weights_offset(), warp_, step);
    TokenSums products[kRoundGroups];
#pragma unroll
    for (int first = 0; first < kStepSlices; first += kRoundSlices) {
      const int end = first + kRoundSlices;
      multiply_round(weights, first, kFoldsScales ? &sums : products);
      if (end == kStepSlices && !Config::kHasOffsets) {
        release_stage();
      }
      if (!kFoldsScales && end % kGroupSlices == 0) {
#pragma unroll
        for (int i = 0; i < kRoundGroups * kTokenTiles; ++i) {
          const int group = first / kGroupSlices + i / kTokenTiles;
          const int tile = i % kTokenTiles;
          weights.add_group(group, products[i / kTokenTiles] + 4 * tile, x_sums(group, tile),
                            sums + 4 * tile);
        }
      }
    }
    if constexpr (Config::kHasOffsets) {
      release_stage();
    }
    position_.advance();
  }

 private:
  static constexpr bool kTakesTurns = Config::kTakesTurns;
  static constexpr int kRoundSlices = Config::kRoundSlices;
  static constexpr int kRoundGroups = kFoldsScales ? 1 : (kRoundSlices - 1) / kGroupSlices + 1;

  using Operands = unsigned[kRoundSlices][4];

  template <bool kLargeScales>
  static __device__ __forceinline__ void decode(const FragmentStep& weights, int first_slice,
                                                Operands& a) {
#pragma unroll
    for (int i = 0; i < kRoundSlices; ++i) {
      weights.decode<kLargeScales>(first_slice + i, a[i]);
    }
    fence_registers(a);
  }

  __device__ __forceinline__ void multiply_round(const FragmentStep& weights, int first_slice,
                                                 TokenSums* products) const {
    Operands a;
    if (kHasLargeScales && __any_sync(kAllLanes, weights.has_large_scales())) {
      decode<true>(weights, first_slice, a);
    } else {
      decode<false>(weights, first_slice, a);
    }
    if constexpr (kTakesTurns) {
      named_barrier_sync(1 + warp_ / 4, 2 * kWarpgroupSize);
    }
    const MatrixDescriptor tokens = k_major_descriptor(stage_address(position_.stage));
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kRoundSlices; ++i) {
      const int slice = first_slice + i;
      wgmma_from_registers<Element>(products[i * kRoundGroups / kRoundSlices], a[i],
                                    tokens.advanced(slice / 4 * kTokenPanelBytes + slice % 4 * 32),
                                    kFoldsScales || slice % kGroupSlices > 0);
    }
    wgmma_commit();
    if constexpr (kTakesTurns) {
      pass_turn();
    }
    wgmma_wait<0>();
#pragma unroll
    for (int group = 0; group < kRoundGroups; ++group) {
      fence_registers(products[group]);
    }
  }

  __device__ __forceinline__ void pass_turn() const {
    named_barrier_arrive(1 + (warp_ / 4 + 1) % kWarpgroups, 2 * kWarpgroupSize);
  }

  __device__ __forceinline__ float2 x_sums(int group, int tile) const {
    if constexpr (Config::kHasOffsets) {
      const auto* sums =
          reinterpret_cast<const float2*>(stage_pointer(position_.stage) + layout().sums_offset());
      return sums[(group * kTokenTiles + tile) * 4 + threadIdx.x % 4];
    } else {
      return {};
    }
  }

  __device__ __forceinline__ void release_stage() const {
    const unsigned lane = threadIdx.x % kWarpSize;
    __syncwarp();
    if (kShares && lane < 2) {
      barrier_arrive_remote(remote_address(empty_barrier(position_.stage), lane));
    } else if (!kShares && lane == 0) {
      barrier_arrive(empty_barrier(position_.stage));
    }
  }

  const int warp_;
  RingPosition<kStages> position_;
};

__device__ __forceinline__ void multiply_tiles(const QuantizedParams& params, int warp) {
  const Steps steps(params);
  Multiplier multiplier(warp);
  wait_for_previous_kernel();
  for (unsigned item = Tile::first_item(); item < Tile::items(params); item += Tile::stride()) {
    if (kGrouped && warp_uniform(Tile(params, item).rows.count) == 0) {
      continue;
    }
    TokenSums sums = {};
#pragma unroll 1
    for (int step = steps.first; step < steps.end; ++step) {
      multiplier.add_step(step, sums);
    }
    const Tile tile(params, item);
    if constexpr (kSplits > 1) {
      finish_split_tile(params, tile, warp, sums);
      break;
    } else {
      const int fragment = tile.column * kWarps + warp;
      store_fragment<kTokenTiles>(params.product, params.groups, tile.rows, fragment,
                                  terms_of(params, tile.rows.expert, fragment), sums);
    }
  }
}

__device__ __forceinline__ void init_barriers() {
  for (int stage = 0; stage < kStages; ++stage) {
    barrier_init(full_barrier(stage), 1);
    barrier_init(empty_barrier(stage), kShares ? 2 * kWarps : kWarps);
  }
  if constexpr (kSplits > 1) {
    init_inbox();
  }
  fence_barrier_init();
}

constexpr int kThreads = (kWarpgroups + 1) * kWarpgroupSize;
constexpr int kMultiplierRegisters = multiplier_registers(kWarpgroups, Config::kResidentBlocks);

extern "C" __global__ void __launch_bounds__(kThreads, Config::kResidentBlocks)
    quantized_hopper(const __grid_constant__ MappedQuantizedParams maps) {
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  if (threadIdx.x == kWarps * kWarpSize) {
    prefetch_weight_maps(maps);
    prefetch_tensor_map(&maps.x);
    init_barriers();
  }
  __syncthreads();
  if constexpr (kShares) {
    meet_cluster();
  }

  // With kShares, a block stays until the other can no longer free its stages.
  if (warp >= kWarps) {
    shrink_registers<kLoaderRegisters>();
    if (warp == kWarps && elect_one()) {
      Loader(maps).run();
    } else {
      allow_next_kernel();
    }
    if constexpr (kShares || kSplits > 1) {
      meet_cluster();
    }
  } else {
    grow_registers<kMultiplierRegisters>();
    allow_next_kernel();
    multiply_tiles(maps.quantized, warp);
    if constexpr (kShares) {
      meet_cluster();
    }
  }
}

}  // namespace treadle::backend::cuda
