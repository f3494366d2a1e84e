// attention/decode.cu for kInvariant, where a run is one of attention/softmax.cuh's blocks.
//
// Row groups and partitions are the same. Each warp takes every kWarps-th run, and computes its
// result apart from all others. If the block has the whole sequence, it folds its warps' results
// after each round. If not, each goes to its slot of the workspace, for attention/decode_fold.cu.
//
// A warp has one buffer for keys and one for values. It refills each as soon as it has read it, and
// runs on into the next sequence, so at least one of them is always on its way.
#include "attention/decode_schedule.cuh"
#include "attention/partials.cuh"
#include "attention/warp.cuh"

namespace treadle::backend::cuda {

constexpr int kKeys = Config::kRunKeys;
constexpr int kRoundKeys = kWarps * kKeys;
constexpr int kQuads = (kValueDim + 3) / 4;
constexpr DecodeLayout kLayout{kRowBytes, kWarps, kKeys / kRunKeys};

using Attention = WarpAttention<1, kKeys>;

/// It is followed by params.partial_rows partial rows for each warp, and then by the totals.
struct alignas(16) Shared {
  uint8_t buffers[kWarps][kLayout.ring_bytes()];
  uint8_t queries[2][kLayout.query_bytes()];
  ScheduleScratch scratch;

  __device__ __forceinline__ float* warp_row(const DecodeAttentionParams& params, int warp,
                                             int row) {
    return reinterpret_cast<float*>(this + 1) + (warp * params.partial_rows + row) * kPartialWidth;
  }
  /// [row, kQuads]. Each is one thread's alone.
  __device__ __forceinline__ Partial* totals(const DecodeAttentionParams& params) {
    return reinterpret_cast<Partial*>(warp_row(params, kWarps, 0));
  }
};
static_assert(sizeof(Shared) <= kLayout.bytes(0));
static_assert(kQuads * sizeof(Partial) <= 2 * kPartialWidth * sizeof(float));

__device__ __forceinline__ int first_key_of_block(const Work& work) {
  return work.keys.begin / kKeys * kKeys;
}

__device__ __forceinline__ int keys_before_warp() {
  return threadIdx.x / kWarpSize * kKeys;
}

/// A warp's copies. For each run in turn, start_keys() and then start_values() commit one group.
class Supply {
 public:
  const Attention::Keys keys;
  const Attention::Values values;
  /// Whether this lane met a bad page in the run that was started last.
  bool poisoned = false;

  __device__ __forceinline__ Supply(const DecodeAttentionParams& params, const Schedule& schedule,
                                    const Work& work, unsigned buffers)
      : keys{buffers},
        values{keys.next().address},
        params_(params),
        schedule_(schedule),
        work_(work),
        key_(first_key_of_block(work) + keys_before_warp()) {
    find_run();
  }

  __device__ __forceinline__ void start_keys() {
    poisoned = false;
    start<KeyRow>(keys);
  }

  __device__ __forceinline__ void start_values() {
    start<ValueRow>(values);
    key_ += work_.exists() ? kRoundKeys : 0;
    find_run();
  }

 private:
  template <typename Row, typename Buffer>
  __device__ __forceinline__ void start(Buffer buffer) {
    __syncwarp();
    if (work_.exists()) {
      KvRows<Row>(params_.problem, work_.sequence(), work_.kv_head, work_.keys)
          .copy(key_, pages_, poisoned, buffer.for_copies());
    }
    commit_copies();
  }

  __device__ __forceinline__ void find_run() {
    while (key_ >= work_.keys.end && work_.exists()) {
      work_ = work_.next(params_, schedule_);
      key_ = first_key_of_block(work_) + keys_before_warp();
    }
    pages_.load(params_.problem, work_.sequence().index, work_.keys, key_);
  }

  const DecodeAttentionParams& params_;
  const Schedule& schedule_;
  Work work_;
  int key_;
  PageIds<kKeys> pages_;
};

/// The copies join the next group that is committed.
__device__ __forceinline__ void start_queries(const AttentionProblem& problem, const Work& work,
                                              Attention::Queries queries) {
  if (work.is_attended()) {
    for (int row = threadIdx.x / 8; row < kDecodeRows; row += kThreads / 8) {
      copy_row<QueryRow>(0, work.address<const Element>(problem, problem.q, row), row < work.rows,
                         queries.at(row, threadIdx.x % 8));
    }
  }
}

/// Leaves the partial rows of the run that starts at `key` at `rows`.
__device__ __forceinline__ void attend_to_run(const AttentionProblem& problem, const Work& work,
                                              const RowMasks& masks, float scale, int key,
                                              Attention::Queries queries, Supply& supply,
                                              float* rows) {
  Attention attention;
  attention.masks[0] = masks;
  const bool poisoned = __any_sync(kAllLanes, supply.poisoned);
  if (poisoned) {
    report_fault(problem.fault_word, kBadPage, work.sequence().index);
  }
  wait_for_copies<1>();
  __syncwarp();
  attention.score(queries, supply.keys);
  supply.start_keys();
  attention.weigh(problem, key, scale);
  wait_for_copies<1>();
  __syncwarp();
  attention.accumulate(supply.values);
  supply.start_values();
  attention.finish();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (const int row = 8 * half + lane_index() / 4; row < work.rows) {
      store_partial(rows + row * kPartialWidth, attention.output[0], half,
                    attention.softmax[0].finish(half, poisoned));
    }
  }
}

/// Folds the results of a round's first `runs` warps into the totals, or after the last round into
/// the output.
__device__ __forceinline__ void fold_round(const DecodeAttentionParams& params, const Work& work,
                                           Shared& shared, int runs, bool is_first, bool is_last) {
  const AttentionProblem& problem = params.problem;
  for (int item = threadIdx.x; item < work.rows * kQuads; item += kThreads) {
    const int row = item / kQuads;
    const int column = item % kQuads * 4;
    Partial total = is_first ? Partial{RowSoftmax::of_no_keys(), {}} : shared.totals(params)[item];
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp < runs) {
        const Partial part = Partial::load<false>(shared.warp_row(params, warp, row), column);
        const Fold fold = total.softmax.absorb(part.softmax);
        total.values = {fold(total.values.x, part.values.x), fold(total.values.y, part.values.y),
                        fold(total.values.z, part.values.z), fold(total.values.w, part.values.w)};
      }
    }
    if (is_last) {
      total.finish(problem, work.sequence().index,
                   work.sequence().q_start + work.token(problem, row), work.head(problem, row),
                   column);
    } else {
      shared.totals(params)[item] = total;
    }
  }
}

__device__ __forceinline__ void attend(const DecodeAttentionParams& params, const Work& work,
                                       const KvSplit& split, Attention::Queries queries,
                                       Supply& supply, Shared& shared) {
  const AttentionProblem& problem = params.problem;
  const Sequence& sequence = work.sequence();
  const auto first_slot = static_cast<int>(work.place.start - work.place.first_run);
  if (split.count > 1 && split.index == 0) {
    record_split(params, {.index = sequence.index,
                          .q_start = sequence.q_start,
                          .q_len = sequence.q_len,
                          .kv_len = sequence.kv_len,
                          .first_slot = first_slot});
  }
  const RowMasks masks = work.masks(problem, 0);
  const float scale = score_scale(problem, work.kv_head);
  int first_key = first_key_of_block(work);
#pragma unroll 1
  do {
    if (const int key = first_key + keys_before_warp(); key < work.keys.end) {
      attend_to_run(problem, work, masks, scale, key, queries, supply,
                    split.count > 1 ? slot_row(params, first_slot + key / kKeys, work.group, 0)
                                    : shared.warp_row(params, threadIdx.x / kWarpSize, 0));
    }
    if (split.count == 1) {
      const int runs = divide_up(work.keys.end - first_key, kKeys);
      __syncthreads();
      fold_round(params, work, shared, runs, first_key <= work.keys.begin, runs <= kWarps);
      __syncthreads();
    }
    first_key += kRoundKeys;
  } while (first_key < work.keys.end);
}

/// Asks L2 for a warp's first run. The indices may still be changing, which at worst fetches other
/// rows of the same pool.
template <typename Row>
__device__ __forceinline__ void prefetch_run(const AttentionProblem& problem, const Work& work) {
  const KvRows<Row> rows(problem, work.sequence(), work.kv_head, work.keys);
#pragma unroll
  for (int index = 0; index < kKeys; index += kWarpSize) {
    const int key = first_key_of_block(work) + keys_before_warp() + index + lane_index() % kKeys;
    bool is_bad = false;
    const KvElement* const row = rows.locate(
        key, load_page_id<true>(problem, work.sequence().index, work.keys, key), is_bad);
#pragma unroll
    for (int column = 0; column < Row::kDim; column += kLineBytes / sizeof(KvElement)) {
      if (row != nullptr) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(row + column));
      }
    }
  }
}

/// As in attention/decode.cu.
__device__ __forceinline__ Work begin(const DecodeAttentionParams& params, Shared& shared,
                                      Schedule& schedule) {
  if (Config::kStartsEarly && !Config::kPoolList && params.problem.batch <= kThreads) {
    schedule.make<true>(params, shared.scratch);
    const Work work(params, schedule, schedule.first);
    prefetch_run<KeyRow>(params.problem, work);
    prefetch_run<ValueRow>(params.problem, work);
    wait_for_previous_kernel();
    if (schedule.still_holds(params.problem)) {
      return work;
    }
  }
  wait_for_previous_kernel();
  schedule.make<false>(params, shared.scratch);
  return {params, schedule, schedule.first};
}

extern "C" __global__ void __launch_bounds__(kThreads, Config::kBlocksPerMultiprocessor)
    attention_decode_invariant(const __grid_constant__ DecodeAttentionParams params) {
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory);
  const AttentionProblem& problem = params.problem;
  allow_next_kernel();
  Schedule schedule;
  Work work = begin(params, shared, schedule);
  if constexpr (Config::kSeparateMerge) {
    record_split(params, {.index = -1});
  }
  if (schedule.starts_are_bad) [[unlikely]] {
    poison_whole_output(problem);
    return;
  }

  Attention::Queries queries{shared_address(shared.queries[0])};
  Attention::Queries next_queries{shared_address(shared.queries[1])};
  Supply supply(params, schedule, work, shared_address(shared.buffers[threadIdx.x / kWarpSize]));
  start_queries(problem, work, queries);
  supply.start_keys();
  supply.start_values();
  while (work.exists()) {
    const Work next = work.next(params, schedule);
    const KvSplit split = schedule.split_of(params, work.place);
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();  // The queries have landed, and no warp still reads those before them.
    start_queries(problem, next, next_queries);
    if (work.is_attended()) {
      attend(params, work, split, queries, supply, shared);
    } else if (work.rows > 0) [[unlikely]] {
      work.answer_fault(problem, threadIdx.x, kThreads);
    }
    work = next;
    const Attention::Queries spent = queries;
    queries = next_queries;
    next_queries = spent;
  }
}

}  // namespace treadle::backend::cuda
