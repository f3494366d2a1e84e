// Attention for sequences with few queries, where reading the keys and values is all the cost.
//
// A sequence's queries times the heads that share a K/V head make rows, 16 to a row tile; a row
// group is one row tile of one K/V head. A block takes one row group through its partition's share
// of the batch's keys (attention/decode_schedule.cuh). Row groups run fastest in the grid, so
// neighbouring blocks read neighbouring memory.
//
// Each warp takes every kWarps-th run of 16 keys, through its own ring of buffers, and so waits for
// no other warp until a sequence ends. The warps' results are then merged in shared memory. If the
// sequence was split, the block leaves its result in the workspace. The last block to arrive, or
// with kSeparateMerge attention/decode_merge.cu, merges the splits in their order, which makes the
// bits the same on every run.
#include "attention/decode_ring.cuh"
#include "attention/partials.cuh"

namespace treadle::backend::cuda {

constexpr int kQuads = (kValueDim + 3) / 4;

/// It is followed by params.partial_rows partial rows for each warp.
struct alignas(16) Shared {
  uint8_t rings[kWarps][kLayout.ring_bytes()];
  uint8_t queries[2][kLayout.query_bytes()];
  uint64_t barriers[kWarps][kStages];
  ScheduleScratch scratch;

  __device__ __forceinline__ float* warp_rows() { return reinterpret_cast<float*>(this + 1); }
};
static_assert(sizeof(Shared) <= kLayout.bytes(0));

__device__ __forceinline__ void store_result(const AttentionProblem& problem, const Work& work,
                                             int row, int column, float sink,
                                             const Partial& result) {
  finish_row(problem, work.sequence().index, work.sequence().q_start + work.token(problem, row),
             work.head(problem, row), column, sink, result);
}

__device__ __forceinline__ void start_queries(const AttentionProblem& problem, const Work& work,
                                              RunAttention::Queries queries) {
  if (work.is_attended()) {
    for (int row = threadIdx.x / 8; row < kDecodeRows; row += kThreads / 8) {
      copy_row<QueryRow>(0, work.address<const Element>(problem, problem.q, row), row < work.rows,
                         queries.at(row, threadIdx.x % 8));
    }
  }
  commit_copies();
}

/// Runs this warp's share of the split, and leaves its partial rows at `rows`.
__device__ __forceinline__ void attend(const AttentionProblem& problem, const Work& work,
                                       RunAttention::Queries queries, KvRing& ring, float* rows) {
  const int lane = lane_index();
  RunAttention attention;
  attention.masks[0] = work.masks(problem, 0);
  attention.hold_queries(queries);
  const float scale = Config::kPairedHeads ? problem.scale : score_scale(problem, work.kv_head);
  if constexpr (Config::kPairedHeads) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      attention.choose_head(problem, half, work.head(problem, 8 * half + lane / 4));
    }
  }

  bool poisoned = false;
#pragma unroll 1
  for (int key = first_key_of_warp(work); key < work.keys.end; key += kRoundKeys) {
    poisoned |= ring.wait();
    attention.score(queries, ring.keys());
    attention.weigh(problem, key, scale);
    attention.accumulate(ring.values());
    ring.advance();
  }

  attention.finish();
  poisoned = __any_sync(kAllLanes, poisoned);
  if (poisoned) {
    report_fault(problem.fault_word, kBadPage, work.sequence().index);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const RowSoftmax softmax = attention.softmax[0].finish(half, poisoned);
    const int row = 8 * half + lane / 4;
    if (row < work.rows) {
      store_partial(rows + row * kPartialWidth, attention.output[0], half, softmax);
    }
  }
}

/// Merges the warps' rows, and then the sequence's splits if this is the last of them to end.
__device__ __forceinline__ void merge(const DecodeAttentionParams& params, const Work& work,
                                      const KvSplit& split, const float* warp_rows) {
  const AttentionProblem& problem = params.problem;
  const SplitResults results(params, split.first_partition, work.group);
  for (int item = threadIdx.x; item < work.rows * kQuads; item += kThreads) {
    const int row = item / kQuads;
    const int column = item % kQuads * 4;
    const float sink = sink_of(problem, work.head(problem, row));
    const Partial merged = merge_partials<false, kWarps>(
        warp_rows + row * kPartialWidth, params.partial_rows * kPartialWidth, kWarps, column);
    if (split.count == 1) {
      store_result(problem, work, row, column, sink, merged);
    } else {
      merged.store(results.row(split.index, row), column);
    }
  }
  if (split.count == 1) {
    return;
  }
  if constexpr (Config::kSeparateMerge) {
    if (const Sequence& sequence = work.sequence(); split.index == 0) {
      record_split(params, {sequence.index, sequence.q_start, sequence.q_len, split.first_partition,
                            split.count});
    }
  } else if (arrives_last(
                 params.arrivals + split.first_partition * params.row_groups.value + work.group,
                 split.count)) {
    for (int item = threadIdx.x; item < work.rows * kQuads; item += kThreads) {
      const int row = item / kQuads;
      const int column = item % kQuads * 4;
      const float sink = sink_of(problem, work.head(problem, row));
      store_result(
          problem, work, row, column, sink,
          merge_partials<true, 16>(results.row(0, row), results.stride(), split.count, column));
    }
  }
}

/// Waits for the previous kernel, makes the schedule, aims the ring and returns the first work.
///
/// A short call's time is mostly this chain of loads. So the block goes through it while the
/// previous kernel still runs, and afterwards only checks that the lengths have stayed the same.
__device__ __forceinline__ Work begin(const DecodeAttentionParams& params, Shared& shared,
                                      Schedule& schedule, KvRing& ring) {
  // The table of a list's pools is an earlier kernel's output.
  if (Config::kStartsEarly && !Config::kPoolList && params.problem.batch <= kThreads) {
    schedule.make<true>(params, shared.scratch);
    const Work work(params, schedule, schedule.first);
    if constexpr (Config::kBulkCopies) {
      prefetch_rounds(params, work);
    }
    wait_for_previous_kernel();
    ring.aim_at(work);
    if (schedule.still_holds(params.problem)) {
      return work;
    }
  }
  wait_for_previous_kernel();
  schedule.make<false>(params, shared.scratch);
  const Work work(params, schedule, schedule.first);
  ring.aim_at(work);
  return work;
}

extern "C" __global__ void __launch_bounds__(kThreads, Config::kBlocksPerMultiprocessor)
    attention_decode(const __grid_constant__ DecodeAttentionParams params) {
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  const AttentionProblem& problem = params.problem;
  const int warp = threadIdx.x / kWarpSize;
  allow_next_kernel();
  if constexpr (Config::kBulkCopies) {
    if (lane_index() < kStages) {
      barrier_init(shared_address(&shared.barriers[warp][lane_index()]), 1);
      fence_barrier_init();
    }
    if (threadIdx.x == 0) {
      prefetch_tensor_map(&params.k_map);
      prefetch_tensor_map(&params.v_map);
    }
  }
  Schedule schedule;
  KvRing ring(params, schedule, shared_address(shared.rings[warp]),
              shared_address(shared.barriers[warp]));
  Work work = begin(params, shared, schedule, ring);
  if constexpr (Config::kSeparateMerge) {
    record_split(params, {.index = -1});
  }
  if (schedule.starts_are_bad) [[unlikely]] {
    poison_whole_output(problem);
    return;
  }

  RunAttention::Queries queries{shared_address(shared.queries[0])};
  RunAttention::Queries next_queries{shared_address(shared.queries[1])};
  start_queries(problem, work, queries);
  ring.fill();
  while (work.exists()) {
    const Work next = work.next(params, schedule);
    const KvSplit split = schedule.split_of(params, work.place);
    wait_for_copies<0>();
    __syncthreads();  // The queries have landed, and the last merge has read the warps' rows.
    start_queries(problem, next, next_queries);
    if (work.is_attended()) {
      attend(problem, work, queries, ring,
             shared.warp_rows() + warp * params.partial_rows * kPartialWidth);
      __syncthreads();
      merge(params, work, split, shared.warp_rows());
    } else if (work.rows > 0) [[unlikely]] {
      work.answer_fault(problem, threadIdx.x, kThreads);
    }
    work = next;
    const RunAttention::Queries spent = queries;
    queries = next_queries;
    next_queries = spent;
  }
}

}  // namespace treadle::backend::cuda
