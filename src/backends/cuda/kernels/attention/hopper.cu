// Prefill attention on Hopper, for 16-bit types: wgmma, TMA, warp-specialised and persistent.
//
// One block stays on each multiprocessor and works through tiles (attention/tiles.cuh) of 64 rows
// for each of kMathWarpgroups warpgroups, kKeys keys at a time. Warpgroup 0 loads
// (attention/hopper_loader.cuh) into the rings of attention/hopper_shared.cuh. Spare warps rotate
// for the encoder (attention/hopper_rotator.cuh), and few tiles are split
// (attention/hopper_splits.cuh). The math warps load an additive mask themselves
// (attention/hopper_bias.cuh), and a relative bias too (attention/hopper_seeds.cuh). The kernel
// also serves for decode's shared prefixes (attention/hopper_prefix.cuh).
//
// A math warpgroup's step starts two products, the scores of the next block and the weighted values
// of the last, and then computes the next block's softmax. The warpgroups take turns at starting
// their products ("ping-pong", by named barriers), so that one's softmax hides behind the others'
// products. The steps run on across tiles: a tile's first scores go with the last values of the
// tile before, whose rows are then stored while the other warpgroups keep the tensor cores busy.
// That is what keeps short sequences fast.
//
// With kInvariant a block's weighted values have accumulators of their own (attention/softmax.cuh).
#include "attention/hopper_bias.cuh"
#include "attention/hopper_loader.cuh"
#include "attention/hopper_seeds.cuh"
#include "attention/output.cuh"

namespace treadle::backend::cuda {

class MathWarpgroup {
 public:
  __device__ __forceinline__ MathWarpgroup(const HopperAttentionParams& params, Shared& shared,
                                           int warp)
      : params_(params),
        shared_(shared),
        warpgroup_(warp / 4),
        first_row_(16 * warp),
        bias_(shared, warp) {}

  __device__ __forceinline__ void run() {
    if (!begin_tile()) {
      return;
    }
    if (warpgroup_ == kMathWarpgroups - 1) {
      pass_turn();
    }
    const bool is_seeded = seed_scores();
    wait_for_keys();
    wait_for_turn();
    start_scores(is_seeded);
    pass_turn();
    wgmma_wait<0>();
    finish_scores();
    weigh_exactly();
    pack_weights(weights_, scores_);

    while (true) {
      while (blocks_left_ > 0) {
        step_within_tile();
      }
      if (!begin_tile()) {
        break;
      }
      step_into_tile();
    }

    wait_for_turn();
    start_values(scored_);
    if (warpgroup_ != kMathWarpgroups - 1) {
      pass_turn();
    }
    load_sinks();
    finish_values(scored_);
    if (!Config::kSplit || merge_splits()) {
      store_tile(softmax_);
    }
    tma_store_wait_read<0>();
  }

 private:
  static constexpr int kDepthSteps = kPaddedDim / 16;
  /// Whether the exact way runs beside the warpgroup's own product of values. That takes a second
  /// copy of its code, and pays where it is often taken: f16 has little range for the short way.
  /// More than two warpgroups hide it anyway.
  static constexpr bool kOverlapsExactSteps =
      !Config::kKeepReference ||
      (kSameType<Element, f16> && kMathWarpgroups <= 2 && !Config::kRotateKeys);

  /// How a step is to find its weights. It depends on the tile's own scores alone, since which
  /// tiles a block has had before differs from run to run, and the bits must not.
  enum class Way { exact, short_way, exact_after_miss };

  /// A block of keys, whose values are at the same position of their own ring.
  struct Block {
    KeyRing::Position position;
    bool is_last_use = true;
  };

  static __device__ __forceinline__ TileShape tile_shape() { return {kTileTokens, kTileHeads}; }

  /// Starts the next block's scores and the last block's weighted values, and waits for the scores.
  /// Returns that last block.
  __device__ __forceinline__ Block multiply() {
    const Block weighed = scored_;
    const bool is_seeded = seed_scores();
    wait_for_keys();
    wait_for_turn();
    start_scores(is_seeded);
    start_values(weighed);
    pass_turn();
    wgmma_wait<1>();
    finish_scores();
    return weighed;
  }

  __device__ __forceinline__ void step_into_tile() {
    const Block weighed = multiply();
    const OnlineSoftmax finished = softmax_;
    softmax_ = {};
    way_ = Way::exact;
    load_sinks();
    weigh_exactly();
    finish_values(weighed);
    pack_weights(weights_, scores_);
    store_tile(finished);
  }

  /// Finding the largest score and correcting the output are a third of a step, and a step's length
  /// is what keeps the tensor cores waiting. So they are left out for as long as the scores allow.
  __device__ __forceinline__ void step_within_tile() {
    const Block weighed = multiply();
    const bool is_exact = !Config::kKeepReference || way_ != Way::short_way;
    if (kOverlapsExactSteps && is_exact) {
      weigh_exactly();
    }
    // The short way writes the weights, so the values' product must have read the last ones.
    finish_values(weighed);
    if (!is_exact) {
      if (softmax_.try_update(weights_, scores_, shifts_, params_.problem.scale)) {
        return;
      }
      // The weights are now computed twice, and scores that caused that tend to do so again. But
      // with kWraps they rise only until the blocks reach this warp's own diagonal.
      way_ = kWraps ? Way::exact : Way::exact_after_miss;
    }
    if (!(kOverlapsExactSteps && is_exact)) {
      weigh_exactly();
    }
    pack_weights(weights_, scores_);
    if constexpr (!Config::kInvariant) {
      softmax_.correct(output_);
    }
  }

  __device__ __forceinline__ void weigh_exactly() {
    shifts_.add_to(scores_);
    if constexpr (Config::kInvariant) {
      softmax_.update_apart(scores_, params_.problem.scale);
    } else if (softmax_.update<Config::kKeepReference>(scores_, params_.problem.scale) &&
               way_ == Way::exact) {
      way_ = Way::short_way;
    }
  }

  __device__ __forceinline__ void wait_for_turn() const {
    if constexpr (kMathWarpgroups > 1) {
      named_barrier_sync(1 + warpgroup_, 2 * kWarpgroupThreads);
    }
  }

  __device__ __forceinline__ void pass_turn() const {
    if constexpr (kMathWarpgroups > 1) {
      named_barrier_arrive(warpgroup_ == kMathWarpgroups - 1 ? 1 : 2 + warpgroup_,
                           2 * kWarpgroupThreads);
    }
  }

  /// Waits for the next notice. False if it announces the end.
  __device__ __forceinline__ bool begin_tile() {
    barrier_wait(shared_.query_barriers.ready(query_position_), query_position_.parity);
    const TileNotice& notice = shared_.notices[notices_read_++ % Shared::kNotices];
    blocks_left_ = warp_uniform(notice.blocks);
    if (blocks_left_ == 0) {
      return false;
    }
    first_key_ = notice.first_key;
    if (notice.loads_keys()) {
      span_start_ = next_.position;
    }
    next_ = {span_start_, notice.frees_keys()};
    masks_ = Config::kPrefixWorks ? masks_of_prefix(params_.problem, notice.tile, first_row_)
                                  : masks_of_rows<!Config::kStagedOutput>(
                                        params_.problem, notice.tile, tile_shape(), first_row_);
    if constexpr (kSeededBias) {
      seeds_.begin_tile(params_.problem, notice.tile);
    }
    fetch_mask();
    return true;
  }

  /// For the block at `first_key_`.
  __device__ __forceinline__ void fetch_mask() {
    masks_.fetch(params_.problem, first_key_);
    if constexpr (kStagedBias) {
      bias_.start(params_.bias_map, current_tile().tile, first_row_, first_key_);
    }
  }

  /// Likewise. Returns whether the product is to be added to what the scores now hold.
  __device__ __forceinline__ bool seed_scores() {
    return kSeededBias && seeds_.seed(scores_, params_.problem, first_row_, first_key_);
  }

  __device__ __forceinline__ void wait_for_keys() const {
    barrier_wait(shared_.key_barriers.ready(next_.position), next_.position.parity);
    if constexpr (Config::kGather) {
      fence_async_shared();
    }
  }

  __device__ __forceinline__ void start_scores(bool is_seeded) {
    const MatrixDescriptor queries = k_major_descriptor(shared_.queries.buffer(query_position_) +
                                                        64 * warpgroup_ * kPanelRowBytes);
    const MatrixDescriptor keys = k_major_descriptor(shared_.keys.buffer(next_.position));
    if constexpr (kSeededBias) {
      fence_registers(scores_);
    }
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kDepthSteps; ++step) {
      wgmma<Element>(scores_, queries.advanced(QueryRing::offset(0, 2 * step)),
                     keys.advanced(KeyRing::offset(0, 2 * step)), step > 0 || is_seeded);
    }
    wgmma_commit();
  }

  /// Once the scores are there: frees what they were made from, and masks them.
  __device__ __forceinline__ void finish_scores() {
    fence_registers(scores_);
    if (next_.is_last_use) {
      warp_arrive(shared_.key_barriers.empty(next_.position));
    }
    scored_ = next_;
    next_.position.advance();
    if (--blocks_left_ == 0) {
      warp_arrive(shared_.query_barriers.empty(query_position_));
      query_position_.advance();
    }
    scale_and_cap(scores_, params_.problem, params_.problem.scale);
    if constexpr (kStagedBias) {
      bias_.add_to(scores_);
    }
    shifts_ =
        masks_.apply_but_for_shifts(scores_, params_.problem, first_key_,
                                    kSeededBias ? seeds_.shifts(params_.problem) : RowShifts{});
    first_key_ = current_tile().key_after(first_key_);
    if (blocks_left_ > 0) {
      fetch_mask();
    }
  }

  __device__ __forceinline__ void start_values(Block block) {
    barrier_wait(shared_.value_barriers.ready(block.position), block.position.parity);
    if constexpr (Config::kGather) {
      fence_async_shared();
    }
    const MatrixDescriptor values =
        mn_major_descriptor(shared_.values.buffer(block.position), ValueRing::kPanelBytes);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      wgmma_from_registers<Element, true>(Config::kInvariant ? block_output_ : output_,
                                          weights_[step],
                                          values.advanced(16 * step * kPanelRowBytes),
                                          step > 0 || (output_has_begun_ && !Config::kInvariant));
    }
    wgmma_commit();
    if constexpr (Config::kInvariant) {
      folds_[0] = softmax_.folds[0];
      folds_[1] = softmax_.folds[1];
    }
  }

  __device__ __forceinline__ void finish_values(Block block) {
    wgmma_wait<0>();
    fence_registers(Config::kInvariant ? block_output_ : output_);
    fence_registers(weights_);
    if (block.is_last_use) {
      warp_arrive(shared_.value_barriers.empty(block.position));
    }
    if constexpr (Config::kInvariant) {
      fold_block();
    }
    output_has_begun_ = true;
  }

  /// As Fold does, but without multiplying by 1, which is what most blocks keep.
  __device__ __forceinline__ void fold_block() {
    if (__any_sync(kAllLanes, folds_[0].kept != 1.0F || folds_[1].kept != 1.0F)) {
#pragma unroll
      for (int i = 0; i < kOutputValues; ++i) {
        output_[i] *= folds_[half_of(i)].kept;
      }
    }
#pragma unroll
    for (int i = 0; i < kOutputValues; ++i) {
      output_[i] = fmaf(block_output_[i], folds_[half_of(i)].added, output_[i]);
    }
  }

  __device__ __forceinline__ const TileNotice& current_tile() const {
    return shared_.notices[(notices_read_ - 1) % Shared::kNotices];
  }

  /// The one before the last notice read.
  __device__ __forceinline__ const TileNotice& finished_tile() const {
    return shared_.notices[(notices_read_ - 2) % Shared::kNotices];
  }

  /// Those of the finished tile, well ahead of their use.
  __device__ __forceinline__ void load_sinks() {
    if constexpr (Config::kSinks && Config::kStagedOutput) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const TileRow row(finished_tile().tile, tile_shape(),
                          first_row_ + 8 * half + lane_index() / 4);
        sinks_[half] = params_.problem.sinks[row.head];
      }
    }
  }

  /// Returns whether this warp now has its rows' whole result. Only a block's last tile is split.
  __device__ __forceinline__ bool merge_splits() {
    const TileNotice& notice = finished_tile();
    if (notice.split.count == 1) {
      return true;
    }
    const SplitRows rows(params_, notice.split, first_row_ / 16);
    if (!rows.publish(output_, softmax_, notice.poisoned != 0)) {
      return false;
    }
    rows.merge(output_, softmax_);
    return true;
  }

  __device__ __forceinline__ void store_tile(const OnlineSoftmax& softmax) {
    const TileNotice& notice = finished_tile();
    if constexpr (Config::kPrefixWorks) {
      store_prefix(params_.problem, notice, first_row_, output_, softmax);
    } else if constexpr (Config::kStagedOutput) {
      store_through_staging(notice, softmax);
    } else {
      store_rows(params_.problem, notice.tile, tile_shape(), first_row_, output_, softmax,
                 notice.poisoned != 0);
    }
    // Without a plain meeting point here, the compiler takes the whole loop to be divergent, and
    // keeps its descriptors in ordinary registers.
    __syncwarp();
    output_has_begun_ = false;
    if constexpr (Config::kInvariant) {
#pragma unroll
      for (float& value : output_) {
        value = 0.0F;
      }
    }
  }

  /// A third of the instructions of store_rows(), for when a warp's rows are whole tokens.
  __device__ __forceinline__ void store_through_staging(const TileNotice& notice,
                                                        const OnlineSoftmax& softmax) {
    const AttentionProblem& problem = params_.problem;
    const Tile& tile = notice.tile;
    const int lane = lane_index();
    const bool poisoned = notice.poisoned != 0 || tile.sequence.fault != Sequence::kSound;
    const RowSoftmax results[2] = {softmax.finish(0, poisoned), softmax.finish(1, poisoned)};
    const TileRow rows[2] = {{tile, tile_shape(), first_row_ + lane / 4},
                             {tile, tile_shape(), first_row_ + 8 + lane / 4}};
    const float factors[2] = {results[0].normalizer(problem, rows[0].head, sinks_[0]),
                              results[1].normalizer(problem, rows[1].head, sinks_[1])};
    const unsigned staging = shared_.staging() + first_row_ * kPanelRowBytes;
    tma_store_wait_read<0>();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kPaddedValueDim / 16; ++step) {
      unsigned pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = pack_two<Element>(output_[8 * step + 2 * i] * factors[i % 2],
                                     output_[8 * step + 2 * i + 1] * factors[i % 2]);
      }
      store_matrices(staging + QueryRing::offset(lane % 16, 2 * step + lane / 16), pairs);
    }
    fence_async_shared();
    __syncwarp();
    if (elect_one()) {
      TokenRun::of_queries(tile.sequence)
          .store<ValueRow::kPanels>(staging, QueryRing::kPanelBytes, params_.out_map,
                                    tile.first_head, tile.first_token + first_row_ / kTileHeads);
      tma_store_commit();
    }
    if (problem.lse.base != nullptr) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        store_log_sum_exp(problem, tile.sequence, rows[half], results[half]);
      }
    }
  }

  const HopperAttentionParams& params_;
  Shared& shared_;
  const int warpgroup_;
  const int first_row_;
  QueryRing::Position query_position_;
  KeyRing::Position span_start_;
  Block next_;    ///< To be scored.
  Block scored_;  ///< Its values are still to be added.
  unsigned notices_read_ = 0;
  bool output_has_begun_ = false;
  Way way_ = Way::exact;
  int blocks_left_;  ///< Those whose scores are still to come.
  int first_key_;    ///< Of the next of them.
  RowMasks masks_;
  RowShifts shifts_;
  float sinks_[2] = {};
  BiasBuffer bias_;
  BiasSeeds seeds_;
  OnlineSoftmax softmax_;
  float scores_[kKeys / 2];
  unsigned weights_[kKeys / 16][4];
  float output_[kOutputValues] = {};
  // With kInvariant, of the block whose values are being added.
  float block_output_[kOutputValues];
  Fold folds_[2];
};

extern "C" __global__ void __launch_bounds__((kLoaderWarps + kMathWarps) * kWarpSize,
                                             Config::kBlocksPerMultiprocessor)
    attention_hopper(const __grid_constant__ HopperAttentionParams params) {
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  if (threadIdx.x == 0) {
    prefetch_tensor_map(&params.q_map);
    if constexpr (!Config::kGather) {
      prefetch_tensor_map(&params.k_map);
      prefetch_tensor_map(&params.v_map);
    }
    if constexpr (kStagedBias) {
      prefetch_tensor_map(&params.bias_map);
    }
    shared.initialize();
  }
  if constexpr (kTileTokens * kTileHeads < kTileRows) {
    // No copy reaches a tile's last rows, and what was left there could send every step the long
    // way.
    for (int chunk = threadIdx.x; chunk < sizeof(QueryRing) / sizeof(uint4); chunk += blockDim.x) {
      reinterpret_cast<uint4*>(&shared.queries)[chunk] = {};
    }
    fence_async_shared();
  }
  __syncthreads();
  allow_next_kernel();
  wait_for_previous_kernel();

  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  if (warp < kLoaderWarps) {
    if constexpr (Config::kMathRegisters > 0) {
      shrink_registers<Config::kLoaderRegisters>();
    }
    run_loader_warp(params, shared, warp);
  } else {
    if constexpr (Config::kMathRegisters > 0) {
      grow_registers<Config::kMathRegisters>();
    }
    MathWarpgroup(params, shared, warp - kLoaderWarps).run();
  }
}

}  // namespace treadle::backend::cuda
