// Finds the neighbouring sequences that begin with the same pages, and makes the works of
// attention/prefix.cu or hopper_prefix.cuh.
//
// Each block compares one sequence's row of the page table with the row before. The last to end
// forms the groups, and cuts their shared keys into splits of about one length.
#include "attention/sequence.cuh"

namespace treadle::backend::cuda {

constexpr int kThreads = PrefixParams::kPlanThreads;
/// Fewer keys are not worth a partial result.
constexpr int kShortestSplit = 128;
constexpr int kMostSplits = 64;
/// Splits begin at multiples of this, so that they are whole blocks of keys.
constexpr int kCutKeys = Config::kKeys;

struct Group {
  int first_sequence;
  int sequences;
  int keys;
  int splits;
  int first_work;
  int first_slot;
};

struct Plan {
  int common_keys[PrefixParams::kLargestBatch + 1];
  Group groups[PrefixParams::kLargestBatch / 2];
  int group_count;
  int work_count;
};

/// The whole block calls it. The decode kernel keeps at least each sequence's last key, and any
/// that a tree may hide.
__device__ __forceinline__ int keys_shared_with_previous(const AttentionProblem& problem,
                                                         int index) {
  __shared__ int equal_pages;
  const Sequence own = read_sequence(problem, index);
  const Sequence other = read_sequence(problem, max(index - 1, 0));
  const bool may_share = index > 0 && own.q_len == 1 && other.q_len == 1 && own.pool == other.pool;
  const int most_keys =
      may_share ? max(min(own.kv_len, other.kv_len) - max(problem.tree_size, 1), 0) : 0;
  const int pages = divide_up(most_keys, problem.page_size.value);
  if (threadIdx.x == 0) {
    equal_pages = pages;
  }
  __syncthreads();
  const int32_t* const row = problem.page_table + index * problem.page_table_stride;
  int first_unequal = pages;
#pragma unroll 4
  for (int page = threadIdx.x; page < pages; page += kThreads) {
    if (row[page] != row[page - problem.page_table_stride]) {
      first_unequal = min(first_unequal, page);
    }
  }
  if (first_unequal < pages) {
    atomicMin(&equal_pages, first_unequal);
  }
  __syncthreads();
  const int64_t keys = min(int64_t{equal_pages} * problem.page_size.value, int64_t{most_keys});
  return static_cast<int>(keys) / kRunKeys * kRunKeys;
}

/// A group grows for as long as the reads that it saves do not fall. It leaves out a sequence that
/// has far more in common with the next. A whole warp calls it, and each lane tries one sequence.
__device__ __forceinline__ Group grow_group(const PrefixParams& params, const Plan& plan,
                                            int first) {
  const int most = min(params.problem.batch - first, params.most_sequences);
  Group group{first, 1, kLongestSequence};
  while (true) {
    const int others = group.sequences + lane_index();
    const bool exists = others < most;
    const int common = exists ? plan.common_keys[first + others] : 0;
    int with = min(group.keys, common);
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      with = min(with, __shfl_up_sync(kAllLanes, with, distance));
    }
    const int earlier = __shfl_up_sync(kAllLanes, with, 1);
    const int without = lane_index() > 0 ? earlier : group.keys;
    const bool joins = with >= kShortestSplit &&
                       int64_t{others} * with >= int64_t{others - 1} * without &&
                       plan.common_keys[first + others + 1] / 2 <= common;
    if (const unsigned refused = __ballot_sync(kAllLanes, !joins); refused != 0) {
      const int joined = __ffs(refused) - 1;
      return {first, group.sequences + joined, __shfl_sync(kAllLanes, without, joined)};
    }
    group = {first, group.sequences + kWarpSize, __shfl_sync(kAllLanes, with, kWarpSize - 1)};
  }
}

/// A whole warp calls it. Returns the sum of the groups' keys.
__device__ __forceinline__ int64_t form_groups(const PrefixParams& params, Plan& plan) {
  int64_t total_keys = 0;
  int groups = 0;
  for (int first = 0; first < params.problem.batch;) {
    if (plan.common_keys[first + 1] < kShortestSplit) {
      ++first;
      continue;
    }
    const Group group = grow_group(params, plan, first);
    if (group.sequences > 1) {
      if (lane_index() == 0) {
        plan.groups[groups] = group;
      }
      ++groups;
      total_keys += group.keys;
    }
    first += group.sequences;
  }
  if (lane_index() == 0) {
    plan.group_count = groups;
  }
  return total_keys;
}

/// There are at most params.wanted_works splits, and one more for each group.
__device__ __forceinline__ void split_groups(const PrefixParams& params, int64_t total_keys,
                                             Plan& plan) {
  const int64_t share = (total_keys + params.wanted_works - 1) / params.wanted_works;
  const auto length =
      static_cast<int>(min(max(share, int64_t{kShortestSplit}), int64_t{kLongestSequence}));
  int works = 0;
  int slots = 0;
  for (int number = 0; number < plan.group_count; ++number) {
    Group& group = plan.groups[number];
    group.splits = min(max(group.keys / length, 1), kMostSplits);
    group.first_work = works;
    group.first_slot = slots;
    works += group.splits;
    slots += group.splits * group.sequences;
  }
  plan.work_count = works;
}

/// A whole warp calls it.
__device__ __forceinline__ void write_group(const PrefixParams& params, const Group& group) {
  for (int member = lane_index(); member < group.sequences; member += kWarpSize) {
    params.prefixes[group.first_sequence + member] = {
        group.keys, group.first_slot + member * group.splits, group.splits};
  }
  const int steps = divide_up(group.keys, kCutKeys);
  const auto cut = [&](int split) {
    return min(static_cast<int>(int64_t{steps} * split / group.splits) * kCutKeys, group.keys);
  };
  for (int split = lane_index(); split < group.splits; split += kWarpSize) {
    params.works[group.first_work + split] = {
        group.first_sequence, group.sequences,          cut(split),
        cut(split + 1),       group.first_slot + split, group.splits};
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_prefix_plan(const __grid_constant__ PrefixParams params) {
  __shared__ Plan plan;
  const int batch = params.problem.batch;
  allow_next_kernel();
  wait_for_previous_kernel();
  const int keys = keys_shared_with_previous(params.problem, blockIdx.x);
  if (threadIdx.x == 0) {
    params.common_keys[blockIdx.x] = keys;
    params.prefixes[blockIdx.x] = {};
  }
  if (!__syncthreads_or(threadIdx.x == 0 && count_arrival(params.arrivals, batch))) {
    return;
  }

  for (int index = threadIdx.x; index <= batch; index += kThreads) {
    plan.common_keys[index] = index < batch ? __ldcg(params.common_keys + index) : 0;
  }
  __syncthreads();
  if (threadIdx.x < kWarpSize) {
    const int64_t total_keys = form_groups(params, plan);
    if (threadIdx.x == 0) {
      split_groups(params, total_keys, plan);
    }
  }
  __syncthreads();
  for (int number = threadIdx.x / kWarpSize; number < plan.group_count;
       number += kThreads / kWarpSize) {
    write_group(params, plan.groups[number]);
  }
  for (int work = plan.work_count + threadIdx.x; work < params.work_places; work += kThreads) {
    params.works[work] = {};
  }
}

}  // namespace treadle::backend::cuda
