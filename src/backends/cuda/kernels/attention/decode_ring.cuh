// A decode warp's supply of keys and values. In each round it takes one run of keys, through its
// own ring of kStages buffers, filled by TMA (kBulkCopies) or by cp.async. The copies run on from
// one sequence into the next, so memory stays busy while the block finishes one.
#pragma once

#include "attention/decode_schedule.cuh"
#include "attention/runs.cuh"
#include "attention/warp.cuh"

namespace treadle::backend::cuda {

constexpr int kStages = Config::kStages;
/// The keys that all warps together take in a round.
constexpr int kRoundKeys = kWarps * kRunKeys;

using RunAttention = WarpAttention<1, kRunKeys, Config::RunOperand>;
constexpr DecodeLayout kLayout{kRowBytes, kWarps, kStages};

__device__ __forceinline__ int first_key_of_warp(const Work& work) {
  return (work.keys.begin / kRunKeys + threadIdx.x / kWarpSize) * kRunKeys;
}

/// The page ids of a warp's rounds, loaded well ahead: a load that had to queue behind the copies
/// would hold up the next of them. With whole runs each lane keeps one round's id.
class PageQueue {
 public:
  __device__ __forceinline__ void begin(const AttentionProblem& problem, const Work& work) {
    taken_ = 0;
    next_ = load(problem, work, first_key_of_warp(work));
  }

  /// The rounds of a work are taken in order.
  __device__ __forceinline__ PageIds<kRunKeys> take(const AttentionProblem& problem,
                                                    const Work& work, int key) {
    const unsigned round = taken_++;
    if (round % kRoundsAtOnce == 0) {
      current_ = next_;
      next_ = load(problem, work, key + kRoundsAtOnce * kRoundKeys);
    }
    return {Config::kWholeRuns ? __shfl_sync(kAllLanes, current_, round) : current_};
  }

  /// Starts the beginning of a sequence's row of the table on its way to L1.
  static __device__ __forceinline__ void prefetch(const AttentionProblem& problem, int sequence) {
    constexpr int kLineEntries = 32;
    const int entry = lane_index() * kLineEntries;
    const int keys = min(problem.max_kv_len, kRoundsAtOnce * kRoundKeys);
    if (Config::kPaged && sequence < problem.batch &&
        int64_t{entry} * problem.page_size.value < keys) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(problem.page_table +
                                                    sequence * problem.page_table_stride + entry));
    }
  }

 private:
  static constexpr int kRoundsAtOnce = Config::kWholeRuns ? kWarpSize : 1;

  static __device__ __forceinline__ int load(const AttentionProblem& problem, const Work& work,
                                             int key) {
    return PageIds<kRunKeys>::load_one(problem, work.sequence().index, work.keys,
                                       key + lane_index() % kRoundsAtOnce * kRoundKeys);
  }

  unsigned taken_;
  int next_;
  int current_ = 0;
};

class KvRing {
 public:
  /// `barriers` are kStages, each initialised for one arrival.
  __device__ __forceinline__ KvRing(const DecodeAttentionParams& params, const Schedule& schedule,
                                    unsigned buffers, unsigned barriers)
      : params_(params), schedule_(schedule), buffers_(buffers), barriers_(barriers) {}

  /// Sets where the copies go on from, and starts none.
  __device__ __forceinline__ void aim_at(const Work& work) {
    work_ = work;
    key_ = first_key_of_warp(work);
    pages_.begin(params_.problem, work);
  }

  __device__ __forceinline__ void fill() {
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      start(stage);
    }
    PageQueue::prefetch(params_.problem, work_.sequence().index + 1);
  }

  /// Waits for the next round. Returns whether this lane met a bad page in it.
  __device__ __forceinline__ bool wait() const {
    if constexpr (Config::kBulkCopies) {
      barrier_wait(barrier(position_.stage), position_.parity);
    } else {
      wait_for_copies<kStages - 1>();
      __syncwarp();
    }
    return (poisoned_stages_ >> position_.stage & 1) != 0;
  }
  __device__ __forceinline__ RunAttention::Keys keys() const { return keys_in(position_.stage); }
  __device__ __forceinline__ RunAttention::Values values() const {
    return values_in(position_.stage);
  }

  /// Ends the round, and refills its buffers.
  __device__ __forceinline__ void advance() {
    __syncwarp();
    start(position_.stage);
    position_.advance();
  }

 private:
  __device__ __forceinline__ RunAttention::Keys keys_in(unsigned stage) const {
    return {buffers_ + stage * kLayout.run_bytes()};
  }
  __device__ __forceinline__ RunAttention::Values values_in(unsigned stage) const {
    return {keys_in(stage).next().address};
  }
  __device__ __forceinline__ unsigned barrier(unsigned stage) const {
    return barriers_ + stage * sizeof(uint64_t);
  }

  /// Starts the copies of the next round, if there is one.
  __device__ __forceinline__ void start(unsigned stage) {
    const AttentionProblem& problem = params_.problem;
    while (key_ >= work_.keys.end && work_.exists()) {
      aim_at(work_.next(params_, schedule_));
      PageQueue::prefetch(problem, work_.sequence().index + 1);
    }
    if (key_ < work_.keys.end) {
      const PageIds<kRunKeys> pages = pages_.take(problem, work_, key_);
      bool poisoned = false;
      if constexpr (Config::kBulkCopies) {
        start_bulk_copies(stage, pages.ids[0], poisoned);
      } else {
        KvRows<KeyRow>(problem, work_.sequence(), work_.kv_head, work_.keys)
            .copy(key_, pages, poisoned, keys_in(stage).for_copies());
        KvRows<ValueRow>(problem, work_.sequence(), work_.kv_head, work_.keys)
            .copy(key_, pages, poisoned, values_in(stage).for_copies());
      }
      poisoned_stages_ = (poisoned_stages_ & ~(1U << stage)) | unsigned{poisoned} << stage;
      key_ += kRoundKeys;
    }
    if constexpr (!Config::kBulkCopies) {
      commit_copies();
    }
  }

  __device__ __forceinline__ void start_bulk_copies(unsigned stage, int page_id, bool& poisoned) {
    const Sequence& sequence = work_.sequence();
    int token;
    const TokenRun run = TokenRun::of_keys(params_.problem, sequence, work_.keys, key_, kRunKeys,
                                           page_id, token, poisoned);
    constexpr CacheHint hint = CacheHint::evict_first;
    if (elect_one()) {
      barrier_arrive_expect(barrier(stage), kLayout.run_bytes());
      run.load<KeyRow::kPanels>(keys_in(stage).address, RunAttention::Keys::kLineStride,
                                {params_.k_map, params_.problem, sequence, false}, barrier(stage),
                                hint, work_.kv_head, token);
      run.load<ValueRow::kPanels>(values_in(stage).address, RunAttention::Values::kLineStride,
                                  {params_.v_map, params_.problem, sequence, true}, barrier(stage),
                                  hint, work_.kv_head, token);
    }
  }

  const DecodeAttentionParams& params_;
  const Schedule& schedule_;
  unsigned buffers_;
  unsigned barriers_;
  RingPosition<kStages> position_;  ///< Of the round that is read.
  unsigned poisoned_stages_ = 0;
  // The next round to be copied.
  Work work_;
  int key_;
  PageQueue pages_;
};

/// Asks L2 for the first rounds, ahead of wait_for_previous_kernel(). The indices may still be
/// changing, which at worst fetches other rows of the same pool.
__device__ __forceinline__ void prefetch_rounds(const DecodeAttentionParams& params,
                                                const Work& work) {
  const AttentionProblem& problem = params.problem;
  const int key = first_key_of_warp(work) + lane_index() * kRoundKeys;
  if (lane_index() < kStages && key < work.keys.end) {
    const int page_id = load_page_id<true>(problem, work.sequence().index, {0, work.keys.end}, key);
    int token;
    bool is_bad = false;
    const TokenRun run = TokenRun::of_keys(problem, work.sequence(), work.keys, key, kRunKeys,
                                           page_id, token, is_bad);
    run.prefetch<KeyRow::kPanels>(params.k_map, work.kv_head, token);
    run.prefetch<ValueRow::kPanels>(params.v_map, work.kv_head, token);
  }
  __syncwarp();
}

}  // namespace treadle::backend::cuda
