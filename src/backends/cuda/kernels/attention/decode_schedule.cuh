// Split-KV in the manner of stream-K: shares out a decode batch's keys evenly, from the lengths in
// device memory.
//
// The sequences lie end to end on a line, each taking a step for every run of its keys, and then
// `sequence_cost` more. The line is cut into partitions of one length, and each partition has one
// block for every row group. A cut within `margin` of a sequence's first or last run moves to that
// end of it. What a partition then has of a sequence is a split, which is made of whole runs.
#pragma once

#include "attention/softmax.cuh"

namespace treadle::backend::cuda {

constexpr int kWarps = Config::kWarps;
constexpr int kThreads = kWarps * kWarpSize;

/// The leading keys that the prefix kernel attends to. If kEarly, it may be any count.
template <bool kEarly>
__device__ __forceinline__ int shared_keys_of(const AttentionProblem& problem, int index) {
  if (!Config::kSharedPrefixes || index >= problem.batch) {
    return 0;
  }
  return load_index<kEarly>(&problem.prefixes[index].keys) & kLongestSequence;
}

/// A sequence, and where it lies on the line.
struct Place {
  Sequence sequence;
  int first_run;
  int runs;  ///< At least 1, unless the sequence is not the decode kernel's.
  int64_t start;

  Place() = default;
  __device__ __forceinline__ Place(const AttentionProblem& problem, const Sequence& sequence,
                                   int shared_keys, int64_t start)
      : sequence(sequence), start(start) {
    KeyRange keys = sequence.visible_keys(problem, 0, sequence.q_len - 1);
    const bool is_decoded = sequence.q_len > 0 && sequence.q_len <= problem.decode_q_len;
    if (Config::kSharedPrefixes) {
      keys.begin = shared_keys;
    }
    first_run = static_cast<unsigned>(keys.begin) / Config::kRunKeys;
    runs = is_decoded ? max(divide_up(max(keys.end, 0), Config::kRunKeys) - first_run, 1) : 0;
  }

  __device__ __forceinline__ bool exists() const { return runs > 0; }
  __device__ __forceinline__ int64_t end(const DecodeAttentionParams& params) const {
    return start + (exists() ? runs + params.sequence_cost : 0);
  }

  /// The one after it in the batch.
  template <bool kEarly = false>
  __device__ __forceinline__ Place next(const DecodeAttentionParams& params) const {
    const int shared_keys = shared_keys_of<kEarly>(params.problem, sequence.index + 1);
    return {params.problem, read_sequence<kEarly>(params.problem, sequence.index + 1), shared_keys,
            end(params)};
  }
};

/// How a sequence is shared among partitions.
struct KvSplit {
  int count;
  int index;  ///< Of this partition's split.
  int first_partition;
};

/// Shared memory for making a Schedule, with an entry for each warp.
struct ScheduleScratch {
  int64_t lengths[kWarps];
  int longest[kWarps];
  Place firsts[kWarps];
};

/// This block's partition of the line.
class Schedule {
 public:
  Place first;  ///< Does not exist if the partition has no split.
  bool starts_are_bad;

  /// The whole block calls it. It changes only `scratch`, and is safe even while the lengths
  /// change, which they may if kEarly.
  template <bool kEarly>
  __device__ __forceinline__ void make(const DecodeAttentionParams& params,
                                       ScheduleScratch& scratch) {
    // Each thread looks after this many neighbouring sequences.
    const int each = divide_up(params.problem.batch, kThreads);
    my_shared_keys_ = shared_keys_of<kEarly>(params.problem, threadIdx.x * each);
    my_first_ = read_sequence<kEarly>(params.problem, threadIdx.x * each);
    Place place(params.problem, my_first_, my_shared_keys_, 0);
    place.start = measure_line<kEarly>(params, scratch, place, each);

#pragma unroll 1
    for (int left = each - 1; left > 0 && !has(place); --left) {
      place = place.next<kEarly>(params);
    }
    const unsigned holders = __ballot_sync(kAllLanes, has(place));
    if (lane_index() == max(__ffs(holders) - 1, 0)) {
      place.runs = holders != 0 ? place.runs : 0;
      scratch.firsts[threadIdx.x / kWarpSize] = place;
    }
    __syncthreads();
    const unsigned warps =
        __ballot_sync(kAllLanes, lane_index() < kWarps && scratch.firsts[lane_index()].exists());
    first = scratch.firsts[max(__ffs(warps) - 1, 0)];
  }

  /// Whether a schedule that was made early, for at most kThreads sequences, would now be the same.
  /// The whole block calls it.
  __device__ __forceinline__ bool still_holds(const AttentionProblem& problem) const {
    const bool shares_as_many = shared_keys_of<false>(problem, threadIdx.x) == my_shared_keys_;
    return __syncthreads_and(read_sequence(problem, threadIdx.x) == my_first_ && shares_as_many) !=
           0;
  }

  /// The partition's next sequence, which does not exist after its last.
  __device__ __forceinline__ Place after(const DecodeAttentionParams& params, Place place) const {
    while (place.end(params) < end_ && place.sequence.index + 1 < params.problem.batch) {
      place = place.next(params);
      if (has(place)) {
        return place;
      }
    }
    place.runs = 0;
    return place;
  }

  /// The keys of this partition's split. They may reach beyond the sequence's.
  __device__ __forceinline__ KeyRange keys_of(const Place& place) const {
    const int first_run = first_claim(place) < begin_ ? begin_ - place.start : 0;
    const int end_run = last_claim(place) >= end_ ? end_ - place.start : place.runs;
    return {(place.first_run + first_run) * Config::kRunKeys,
            (place.first_run + end_run) * Config::kRunKeys};
  }

  __device__ __forceinline__ KvSplit split_of(const DecodeAttentionParams& params,
                                              const Place& place) const {
    if (first_claim(place) >= begin_ && last_claim(place) < end_) {
      return {.count = 1};
    }
    const auto first_partition = static_cast<int>(first_claim(place) / length_);
    const auto last_partition = static_cast<int>(last_claim(place) / length_);
    return {last_partition - first_partition + 1, partition(params) - first_partition,
            first_partition};
  }

  static __device__ __forceinline__ int partition(const DecodeAttentionParams& params) {
    return static_cast<int>(blockIdx.x) / params.row_groups;
  }

 private:
  /// A sequence goes to the partitions that hold these two points, and to all between.
  __device__ __forceinline__ int64_t first_claim(const Place& place) const {
    return place.start + min(margin_, (place.runs - 1) / 2);
  }
  __device__ __forceinline__ int64_t last_claim(const Place& place) const {
    return place.start + max(place.runs - 1 - margin_, (place.runs - 1) / 2);
  }
  __device__ __forceinline__ bool has(const Place& place) const {
    return place.exists() && first_claim(place) < end_ && last_claim(place) >= begin_;
  }

  /// Sets the partition, and returns where this thread's `each` sequences from `place` on start.
  template <bool kEarly>
  __device__ __forceinline__ int64_t measure_line(const DecodeAttentionParams& params,
                                                  ScheduleScratch& scratch, Place place, int each) {
    bool is_bad = place.sequence.q_len < 0;
    int longest = place.runs;
#pragma unroll 1
    for (int left = each - 1; left > 0; --left) {
      place = place.next<kEarly>(params);
      is_bad |= place.sequence.q_len < 0;
      longest = max(longest, place.runs);
    }
    const int warp = threadIdx.x / kWarpSize;
    const int64_t end_in_warp = warp_running_sum(place.end(params));
    longest = __reduce_max_sync(kAllLanes, longest);
    if (lane_index() == kWarpSize - 1) {
      scratch.lengths[warp] = end_in_warp;
      scratch.longest[warp] = longest;
    }
    starts_are_bad = __syncthreads_or(is_bad) != 0;

    int64_t start = end_in_warp - place.end(params);
    int64_t length = 0;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      start += other < warp ? scratch.lengths[other] : 0;
      length += scratch.lengths[other];
      longest = max(longest, scratch.longest[other]);
    }
    size_partition(params, length, longest);
    return start;
  }

  __device__ __forceinline__ void size_partition(const DecodeAttentionParams& params,
                                                 int64_t length, int longest) {
    // No point is claimed within the last sequence's cost.
    length = max(length - params.sequence_cost, int64_t{0});
    // One block merges all of a sequence's splits. At this length that takes as long as a split.
    const auto mergeable = static_cast<int>(sqrtf(longest * params.merge_cost));
    length_ = max((length + params.partitions - 1) / params.partitions,
                  int64_t{max(params.shortest_partition, mergeable)});
    begin_ = partition(params) * length_;
    end_ = min(begin_ + length_, length);
    // Blocks that have memory to themselves read a few partitions in the time that a merge takes.
    const bool splits_pay = longest > min(int64_t{params.longest_unsplit}, 4 * length_) &&
                            (!Config::kInvariant || length <= params.slots);
    margin_ = splits_pay ? min(int64_t{params.widest_margin}, length_ / 2) : longest;
  }

  Sequence my_first_;
  int my_shared_keys_;
  int64_t length_;
  int64_t begin_;
  int64_t end_;
  int margin_;
};

/// What one block does for one sequence.
struct Work {
  Place place;
  int group;
  int kv_head;
  int first_row;
  int rows;  ///< Not positive if there is nothing to do.
  KeyRange keys;

  Work() = default;
  __device__ __forceinline__ Work(const DecodeAttentionParams& params, const Schedule& schedule,
                                  const Place& place)
      : place(place) {
    const AttentionProblem& problem = params.problem;
    group = static_cast<int>(blockIdx.x) % params.row_groups;
    kv_head = group / params.row_tiles;
    first_row = group % params.row_tiles * Config::kTileRows;
    rows = place.exists() ? min(place.sequence.q_len * problem.heads_per_kv_head.value - first_row,
                                Config::kTileRows)
                          : 0;
    keys = {0, 0};
    if (rows > 0) {
      const KeyRange own = schedule.keys_of(place);
      const KeyRange visible = place.sequence.visible_keys(problem, token(problem, 0),
                                                           token(problem, Config::kTileRows - 1));
      const KeyRange both{max(own.begin, visible.begin), min(own.end, visible.end)};
      keys = both.begin < both.end ? both : keys;
    }
  }

  __device__ __forceinline__ bool exists() const { return place.exists(); }
  __device__ __forceinline__ const Sequence& sequence() const { return place.sequence; }
  /// The block's next work. Call it only for one that exists.
  __device__ __forceinline__ Work next(const DecodeAttentionParams& params,
                                       const Schedule& schedule) const {
    return {params, schedule, schedule.after(params, place)};
  }

  /// Within the sequence. A row that does not exist repeats the last.
  __device__ __forceinline__ int token(const AttentionProblem& problem, int row) const {
    return (first_row + min(row, rows - 1)) / problem.heads_per_kv_head;
  }
  __device__ __forceinline__ int head(const AttentionProblem& problem, int row) const {
    return kv_head * problem.heads_per_kv_head.value +
           (first_row + row) % problem.heads_per_kv_head;
  }
  template <typename Value>
  __device__ __forceinline__ Value* address(const AttentionProblem& problem, const HeadsView& view,
                                            int row) const {
    return row_address<Value>(view, sequence().index, sequence().q_start + token(problem, row),
                              head(problem, row));
  }

  /// Whether there are rows to compute. If not, answer_fault() is all that is due.
  __device__ __forceinline__ bool is_attended() const {
    return rows > 0 && sequence().fault == Sequence::kSound;
  }

  /// Each of `workers` threads calls it.
  __device__ __forceinline__ void answer_fault(const AttentionProblem& problem, int worker,
                                               int workers) const {
    const Sequence& faulty = sequence();
    report_fault(problem.fault_word, static_cast<FaultKind>(faulty.fault), faulty.index);
    if (group == 0) {
      poison_rows(problem, faulty.index, faulty.q_start, faulty.q_len, worker, workers);
    }
  }

  /// Those of a thread's two rows, in a warp whose rows begin at `warp_row`.
  __device__ __forceinline__ RowMasks masks(const AttentionProblem& problem, int warp_row) const {
    RowMasks masks;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = warp_row + 8 * half + lane_index() / 4;
      masks.set(half, problem, sequence(), token(problem, row), head(problem, row));
      prefetch_sink(problem, head(problem, row));
    }
    return masks;
  }
};

/// Leaves this partition's entry for a kernel that merges the splits. The first thread calls it.
__device__ __forceinline__ void record_split(const DecodeAttentionParams& params,
                                             const SplitSequence& entry) {
  if (threadIdx.x == 0 && static_cast<int>(blockIdx.x) % params.row_groups == 0) {
    params.split_sequences[Schedule::partition(params)] = entry;
  }
}

}  // namespace treadle::backend::cuda
