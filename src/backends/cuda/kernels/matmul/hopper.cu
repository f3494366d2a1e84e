// The tiled product on Hopper: f16 or bf16 operands, each contiguous along either axis, or f32
// operands that are contiguous along k.
//
// One block stays on each multiprocessor and takes tiles in turn. Warpgroup 0 has the producers,
// and warpgroups 1 and 2 are consumers, which multiply and hide the epilogue in one of two ways:
//   cooperative   each takes half of every tile. Results wait in registers, rounded, and leave
//                 during the next tile's first steps.
//   kPingPong     each takes every other tile, and works through its epilogue while the other one
//                 has the tensor cores.
// A product with too few tiles for the GPU is split along k within clusters (TileOutput::reduced),
// and each block then has one tile.
#include "matmul/tile_multiplier.cuh"
#include "matmul/tile_output.cuh"
#include "matmul/tile_producer.cuh"
#include "matmul/tile_staged_output.cuh"

namespace treadle::backend::cuda {

/// Calls visit(chunk) with a constant, which can index registers. Unrolling the caller's loop would
/// do that too, but each copy of a step adds much to the time that the kernel takes to compile.
template <typename Visit>
__device__ __forceinline__ void with_constant(int chunk, const Visit& visit) {
#pragma unroll
  for (int known = 0; known < kChunks; ++known) {
    if (known == chunk) {
      visit(known);
    }
  }
}

/// What a consumer warp works with. `warp` counts the consumers' warps.
class Consumer {
 public:
  __device__ __forceinline__ Consumer(const HopperMatmulParams& maps, const Layout& layout,
                                      int warp)
      : params_(maps.product),
        warp_(warp),
        scheduler_(maps.product),
        multiplier_(layout, warp),
        staged_(maps, layout, warp) {}

  /// Work on the side is done while the other warpgroup keeps the tensor cores busy: a chunk at a
  /// time, between a tile's first steps and between its last ones.
  __device__ __forceinline__ void run_cooperative() {
    constexpr int kSendingSteps = kSlabs * kSideN / 2 <= kMaxSumsBesideResults ? kChunks : 0;
    constexpr int kLoadingSteps = kLoadsOld ? kChunks : 0;
    Tile tile;
    for (; scheduler_.has_tile(); scheduler_.advance()) {
      const int steps = scheduler_.steps().count;
      const Tile previous = tile;
      multiplier_.step<true>(steps > 1);
      tile = begin_tile();
#pragma unroll 1
      for (int chunk = 0; chunk < kSendingSteps; ++chunk) {
        if (chunk + 1 < steps) {
          multiplier_.step<false>(chunk + 2 < steps);
        }
        if (!scheduler_.is_first()) {
          with_constant(chunk, [&](int known) { staged_.send(known, previous); });
        }
      }
      if constexpr (kStagesBias) {
        staged_.publish_bias();
      }
      if constexpr (kLoadsOld) {
        staged_.request_old(tile);
      }
      int step = multiply_steps(kSendingSteps + 1, steps - kLoadingSteps, steps);
#pragma unroll 1
      for (int chunk = 0; chunk < kLoadingSteps; ++chunk, ++step) {
        if (step < steps) {
          multiplier_.step<false>(step + 1 < steps);
        }
        with_constant(chunk, [&](int known) { staged_.receive_old(known, tile); });
      }
      end_tile(tile, kSendingSteps == 0 || scheduler_.is_last());
    }
  }

  /// Work on the side is done before and after this warpgroup's turn at the tensor cores.
  __device__ __forceinline__ void run_ping_pong() {
    const int own = warp_ / 4;
    for (skip_tiles(own); scheduler_.has_tile(); scheduler_.advance(), skip_tiles(1)) {
      const int steps = scheduler_.steps().count;
      const Tile tile = begin_tile();
      if constexpr (kLoadsOld) {
        staged_.request_old(tile);
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
          staged_.receive_old(chunk, tile);
        }
      }
      if (!scheduler_.is_first()) {
        named_barrier_sync(kTurnBarrier + own, kConsumerThreads);
      }
      multiplier_.step<true>(steps > 1);
      multiply_steps(1, steps, steps);
      if (!scheduler_.is_last()) {
        named_barrier_arrive(kTurnBarrier + 1 - own, kConsumerThreads);
      }
      if constexpr (kStagesBias) {
        staged_.publish_bias();
      }
      end_tile(tile, true);
    }
  }

  /// With kPingPong the second warpgroup only helps to finish the tile. The first cluster barrier
  /// shows that all rings are free, and the second that no copy still reads this block's.
  __device__ __forceinline__ void run_split(const Layout& layout) {
    const int thread = threadIdx.x - kWarpgroupThreads;
    const ClusterReduction reduction(params_, layout, scheduler_.tile());
    if (warp_ / 4 < kTileWarpgroups) {
      const int steps = warp_uniform(scheduler_.steps().count);
      multiplier_.step<true>(steps > 1);
      multiply_steps(1, steps, steps);
      multiplier_.finish(sums_);
      cluster_arrive_relaxed();
      synchronize_tile(warp_);
      reduction.lay_out(warp_, sums_);
    } else {
      cluster_arrive_relaxed();
    }
    named_barrier_sync(kConsumersBarrier, kConsumerThreads);
    cluster_wait();
    if (warp_ < Cluster::splits() && elect_one()) {
      reduction.send_to(warp_);
    }
    barrier_wait_for_cluster(layout.delivered(), 0);
    cluster_arrive_relaxed();
    reduction.finish(thread);
    cluster_wait();
  }

 private:
  /// Passes over no tile, or over one of the other warpgroup's.
  __device__ __forceinline__ void skip_tiles(int count) {
    multiplier_.skip(count * scheduler_.steps().count);
    scheduler_.advance(count);
  }

  __device__ __forceinline__ Tile begin_tile() {
    const Tile tile = scheduler_.tile();
    if constexpr (kStagesBias) {
      staged_.load_bias(tile);
    }
    return tile;
  }

  /// Steps `step` to `end` of a tile's `steps`. Returns the next one.
  __device__ __forceinline__ int multiply_steps(int step, int end, int steps) {
#pragma unroll 1
    for (; step < end; ++step) {
      multiplier_.step<false>(step + 1 < steps);
    }
    return step;
  }

  __device__ __forceinline__ void end_tile(const Tile& tile, bool sends_now) {
    multiplier_.finish(sums_);
    if constexpr (kOutput == TileOutput::direct) {
      store_directly(params_, tile, warp_, sums_);
    } else if constexpr (kOutput == TileOutput::staged) {
      if (scheduler_.is_last()) {
        staged_.send_through_ring();
      }
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        staged_.round(chunk, sums_);
        if (sends_now) {
          staged_.send(chunk, tile);
        }
      }
    }
  }

  const MatmulParams& params_;
  const int warp_;
  TileScheduler scheduler_;
  Multiplier multiplier_;
  StagedOutput<Out> staged_;
  Sums sums_;
};

/// The lanes of one warp share the work.
__device__ __forceinline__ void init_barriers(const Layout& layout) {
  const int lane = lane_index();
  if (lane < kStages) {
    barrier_init(layout.full(lane), 1);
    barrier_init(layout.empty(lane), Cluster::sharers() * kTileWarpgroups * 4);
  }
  if (kLoadsOld && lane < kConsumerWarps) {
    barrier_init(layout.old_values(lane), 1);
  }
  if (kOutput == TileOutput::reduced && lane == 0) {
    barrier_init(layout.delivered(), 1);
  }
  fence_barrier_init();
}

__device__ __forceinline__ void prefetch_tensor_maps(const HopperMatmulParams& maps) {
  prefetch_tensor_map(&maps.b.whole);
  prefetch_tensor_map(&maps.a.whole);
  if (Config::kAAlongK && static_cast<unsigned>(maps.product.m) % kTileM != 0) {
    prefetch_tensor_map(&maps.a.last);
  }
  if constexpr (Config::kGated) {
    prefetch_tensor_map(&maps.up.whole);
  }
  if constexpr (kOutput == TileOutput::staged) {
    prefetch_tensor_map(&maps.out);
  }
}

/// Every warp calls it, from its own role's code.
__device__ __forceinline__ void wait_for_barriers() {
  asm volatile("barrier.sync 0;" ::: "memory");  // Unlike __syncthreads(), from several places.
  if (Cluster::sharers() > 1) {
    cluster_arrive_relaxed();
    cluster_wait();
  }
}

extern "C" __global__ void __launch_bounds__(kTiledThreads, 1)
    matmul_hopper(const __grid_constant__ HopperMatmulParams maps) {
  declare_named_sums();
  const Layout layout;
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  if (warp == 5 && elect_one()) {
    prefetch_tensor_maps(maps);
  }
  allow_next_kernel();

  if (warp < 4) {
    shrink_registers<40>();
    Producer producer(maps, warp);
    if (elect_one()) {
      producer.prefetch();
    }
    wait_for_barriers();
    if (warp < kProducers && elect_one()) {
      producer.run(layout);
    }
    // The consumers' two cluster barriers count these threads too.
    for (int round = 0; kOutput == TileOutput::reduced && round < 2; ++round) {
      __syncwarp();
      cluster_arrive_relaxed();
      cluster_wait();
    }
  } else {
    if (warp == 4) {
      init_barriers(layout);
    }
    wait_for_barriers();
    grow_registers<232>();
    Consumer consumer(maps, layout, warp - 4);
    wait_for_previous_kernel();
    if constexpr (kOutput == TileOutput::reduced) {
      consumer.run_split(layout);
    } else if constexpr (kPingPong) {
      consumer.run_ping_pong();
    } else {
      consumer.run_cooperative();
    }
    tma_store_wait_read<0>();
  }
}

}  // namespace treadle::backend::cuda
