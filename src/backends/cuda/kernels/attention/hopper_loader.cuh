// The Hopper attention kernel's loader warpgroup: it claims tiles and loads their operands.
#pragma once

#include "attention/gather.cuh"
#include "attention/hopper_prefix.cuh"
#include "attention/hopper_rotator.cuh"

namespace treadle::backend::cuda {

/// One warp's part in loading the keys, or the values.
template <typename Row>
class BlockLoader {
 public:
  __device__ __forceinline__ BlockLoader(const HopperAttentionParams& params, Shared& shared)
      : params_(params), shared_(shared) {}

  /// Calls `nearly_done` once, two blocks before the end or as early as it can.
  template <typename Callback>
  __device__ __forceinline__ void load_tile(TileNotice& notice, const Callback& nearly_done) {
    const int blocks = notice.blocks;
    int first_key = notice.first_key;
    start_page_loads(notice.tile, first_key);
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      if (block == max(blocks - 2, 0)) {
        nearly_done();
      }
      barrier_wait(barriers().empty(position_), position_.parity ^ 1);
      if constexpr (Config::kGather) {
        gather_block(notice, first_key);
      } else {
        copy_block(notice, first_key);
      }
      first_key = notice.key_after(first_key);
      start_page_loads(notice.tile, Config::kDescends ? max(first_key, 0) : first_key);
      position_.advance();
    }
  }

 private:
  static constexpr bool kValues = Row::kIsValues;
  /// All who read a prefix's keys do so at once, and its partial rows should stay in L2.
  static constexpr CacheHint kHint =
      Config::kPrefixWorks ? CacheHint::evict_first : CacheHint::normal;
  /// When gathering, the keys of a block that one warp copies.
  static constexpr int kWarpKeys = kKeys / kWarpsPerOperand;

  __device__ __forceinline__ const auto& barriers() const {
    if constexpr (kValues) {
      return shared_.value_barriers;
    } else {
      return shared_.key_barriers;
    }
  }

  __device__ __forceinline__ unsigned buffer() const {
    return kValues ? shared_.values.buffer(position_) : shared_.keys.buffer(position_);
  }

  static __device__ __forceinline__ int first_gathered_row() {
    return threadIdx.x / kWarpSize / 2 * kWarpKeys;
  }

  /// Where the boxes that are to be loaded may start.
  __device__ __forceinline__ KeyRange wanted(const Tile& tile) const {
    return {tile.keys.begin - params_.box_keys + 1, tile.keys.end};
  }

  __device__ __forceinline__ void start_page_loads(const Tile& tile, int first_key) {
    if constexpr (Config::kGather) {
      pages_.load(params_.problem, tile.sequence.index, tile.keys,
                  first_key + first_gathered_row());
    } else {
      box_page_ = load_page_id(params_.problem, tile.sequence.index, wanted(tile),
                               first_key + min(lane_index() * params_.box_keys, kKeys - 1));
    }
  }

  /// The thread's next plain arrival on `landed` publishes it.
  __device__ __forceinline__ void poison(TileNotice& notice) const {
    report_fault(params_.problem.fault_word, kBadPage, notice.tile.sequence.index);
    notice.poisoned = 1;
  }

  /// With TMA: lane i copies box i.
  __device__ __forceinline__ void copy_block(TileNotice& notice, int first_key) const {
    const AttentionProblem& problem = params_.problem;
    const Tile& tile = notice.tile;
    const int row = Config::kPaged ? lane_index() * params_.box_keys : 0;
    const bool has_box = Config::kPaged ? row < kKeys : lane_index() == 0;
    int token;
    bool poisoned = false;
    const TokenRun run = TokenRun::of_keys(problem, tile.sequence, tile.keys, first_key + row,
                                           params_.box_keys, box_page_, token, poisoned);
    poisoned = __any_sync(kAllLanes, has_box && poisoned);
    const unsigned landed = barriers().landed(position_);
    if (lane_index() == 0) {
      if (poisoned) {
        poison(notice);
      }
      barrier_arrive_expect(landed, Row::kPanels * KeyRing::kPanelBytes);
    }
    __syncwarp();
    if (has_box) {
      const MappedTensor source(kValues ? params_.v_map : params_.k_map, problem, tile.sequence,
                                kValues);
      run.load<Row::kPanels>(buffer() + row * kPanelRowBytes, KeyRing::kPanelBytes, source, landed,
                             kHint, tile.kv_head, token);
    }
  }

  /// With cp.async, for pages too small for TMA and for pools whose layouts differ.
  __device__ __forceinline__ void gather_block(TileNotice& notice, int first_key) const {
    const Tile& tile = notice.tile;
    const KvRows<Row> rows(params_.problem, tile.sequence, tile.kv_head, tile.keys);
    bool poisoned = false;
    using Cursor = SwizzledCursor<KeyRing::kPanelBytes>;
    rows.copy(first_key + first_gathered_row(), pages_, poisoned,
              Cursor::for_copies(buffer(), first_gathered_row()));
    if (poisoned) [[unlikely]] {
      poison(notice);
      commit_copies();
      wait_for_copies<0>();
      barrier_arrive(barriers().landed(position_));
    } else {
      barrier_arrive_after_copies(barriers().landed(position_));
    }
  }

  const HopperAttentionParams& params_;
  Shared& shared_;
  KeyRing::Position position_;
  PageIds<kWarpKeys> pages_;
  int box_page_;
};

/// Hands tiles to the other warps, each with its queries.
class Announcer {
 public:
  __device__ __forceinline__ Announcer(const HopperAttentionParams& params, Shared& shared)
      : params_(params), shared_(shared) {}

  __device__ __forceinline__ TileNotice& announce(const Tile& tile, Split split, bool begins_span,
                                                  bool ends_span) {
    TileNotice& notice = claim_notice();
    const unsigned landed = shared_.query_barriers.landed(position_);
    if (lane_index() == 0) {
      const int lowest_key = tile.keys.begin / kKeys * kKeys;
      const int blocks = max(divide_up(tile.keys.end - lowest_key, kKeys), 1);
      notice = {tile, split, TileNotice::first_key_of(tile), blocks, 0, begins_span, ends_span};
      barrier_arrive_expect(landed, QueryRow::kPanels * kTileTokens * kTileHeads * kPanelRowBytes);
      TokenRun::of_queries(tile.sequence)
          .load<QueryRow::kPanels>(shared_.queries.buffer(position_), QueryRing::kPanelBytes,
                                   params_.q_map, landed, CacheHint::evict_first, tile.first_head,
                                   tile.first_token);
    }
    __syncwarp();
    position_.advance();
    return notice;
  }

  __device__ __forceinline__ void announce_end() {
    TileNotice& notice = claim_notice();
    if (lane_index() == 0) {
      notice.blocks = 0;
    }
    warp_arrive(shared_.query_barriers.landed(position_));
  }

 private:
  __device__ __forceinline__ TileNotice& claim_notice() {
    barrier_wait(shared_.query_barriers.empty(position_), position_.parity ^ 1);
    return shared_.notices[count_++ % Shared::kNotices];
  }

  const HopperAttentionParams& params_;
  Shared& shared_;
  QueryRing::Position position_;
  unsigned count_ = 0;
};

/// The first loader warp. Its first span is the block's own number, and it claims the others from a
/// counter as late as it can, so that they go to whichever block is free first.
__device__ __forceinline__ void schedule_and_load_keys(const HopperAttentionParams& params,
                                                       Shared& shared) {
  TileFinder finder(params.problem, params.span);
  BlockLoader<KeyRow> loader(params, shared);
  Announcer announcer(params, shared);
  const int sharers = Split::blocks_per_tile(params, finder.count());
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < finder.count() * sharers;) {
    Tile tile = finder.find(index / sharers);
    const Split split = Split::narrow(tile.keys, params, index % sharers, sharers);
    if (split.index >= split.count) {
      break;
    }
    const int span_end = min(tile.first_token + params.span.tokens, tile.sequence.q_len);
    const auto ends_span = [&] {
      return !Config::kRotateKeys || tile.first_token + kTileTokens >= span_end;
    };
    unsigned claimed = 0;
    loader.load_tile(announcer.announce(tile, split, true, ends_span()), [&] {
      // There is one claim after each span, so the last one wraps the counter back to 0.
      if (lane_index() == 0 && sharers == 1) {
        claimed = atomicInc(reinterpret_cast<unsigned*>(params.claimed_spans), finder.count() - 1);
      }
    });
    while (!ends_span()) {
      tile.first_token += kTileTokens;
      announcer.announce(tile, split, false, ends_span());
    }
    index = gridDim.x + __shfl_sync(kAllLanes, claimed, 0);
  }
  announcer.announce_end();
}

/// The same with kPrefixWorks. Those are of about one length, so the blocks take turns.
__device__ __forceinline__ void schedule_and_load_prefixes(const HopperAttentionParams& params,
                                                           Shared& shared) {
  const AttentionProblem& problem = params.problem;
  BlockLoader<KeyRow> loader(params, shared);
  Announcer announcer(params, shared);
  prefetch_sequences(problem);
#pragma unroll 1
  for (unsigned index = blockIdx.x;; index += gridDim.x) {
    const PrefixWork work = problem.prefix_works[index / problem.kv_heads];
    if (work.sequences == 0) {
      break;
    }
    const Tile tile = tile_of_work(problem, work, index % problem.kv_heads);
    loader.load_tile(announcer.announce(tile, {work.first_slot, work.splits}, true, true), [] {});
  }
  announcer.announce_end();
}

/// The other loader warps.
template <typename Row>
__device__ __forceinline__ void follow_and_load(const HopperAttentionParams& params,
                                                Shared& shared) {
  BlockLoader<Row> loader(params, shared);
  QueryRing::Position position;
#pragma unroll 1
  for (unsigned number = 0;; ++number, position.advance()) {
    barrier_wait(shared.query_barriers.landed(position), position.parity);
    TileNotice& notice = shared.notices[number % Shared::kNotices];
    if (notice.blocks == 0) {
      break;
    }
    const bool loads_keys = notice.loads_keys();
    warp_arrive(shared.query_barriers.empty(position));
    if (loads_keys) {
      loader.load_tile(notice, [] {});
    }
  }
}

__device__ __forceinline__ void run_loader_warp(const HopperAttentionParams& params, Shared& shared,
                                                int warp) {
  if (warp == 0 && Config::kPrefixWorks) {
    schedule_and_load_prefixes(params, shared);
  } else if (warp == 0) {
    schedule_and_load_keys(params, shared);
  } else if (warp == 1 || (Config::kGather && warp == 3)) {
    follow_and_load<ValueRow>(params, shared);
  } else if constexpr (Config::kGather) {
    follow_and_load<KeyRow>(params, shared);
  } else if constexpr (Config::kRotateQueries) {
    if (warp >= kLoaderWarps - kRotatingWarps) {
      follow_and_rotate(params, shared);
    }
  }
  if constexpr (Config::kGather) {
    commit_copies();
    wait_for_copies<0>();
  }
}

}  // namespace treadle::backend::cuda
