// Attention of several decoding sequences over keys that they share, which are so read once.
//
// A block takes one K/V head of a work of attention/prefix_plan.cu at a time. Its rows are the
// sequences' heads. It leaves partial rows, which the decode kernel merges with those over each
// sequence's own keys.
#include "attention/partials.cuh"
#include "attention/portable.cuh"

namespace treadle::backend::cuda {

// attend_to_keys() then ends with a barrier, so the next work may reuse shared memory.
static_assert(Config::kPaged);

struct PrefixRow {
  int member;  ///< Among the work's sequences; a row that does not exist repeats the last.
  int head;
  bool exists;

  __device__ __forceinline__ PrefixRow(const AttentionProblem& problem, const PrefixWork& work,
                                       int kv_head, int row)
      : member(min(row / problem.heads_per_kv_head, work.sequences - 1)),
        head(kv_head * problem.heads_per_kv_head.value + row % problem.heads_per_kv_head),
        exists(row / problem.heads_per_kv_head < work.sequences) {}
};

__device__ __forceinline__ void attend(const AttentionProblem& problem, const PrefixWork& work,
                                       int kv_head) {
  const int first_row = threadIdx.x / kWarpSize * kWarpRows;
  const auto row_of_half = [&](int half) {
    return PrefixRow(problem, work, kv_head, first_row + 8 * half + lane_index() / 4);
  };

  const auto masks_of = [&](int row_tile) {
    RowMasks masks;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const PrefixRow row = row_of_half(2 * row_tile + half);
      masks.set(half, problem, read_sequence(problem, work.first_sequence + row.member), 0,
                row.head);
      masks.end_at(half, work.end_key);
    }
    return masks;
  };
  Attention attention;
  const PrefixRow my_row(problem, work, kv_head, first_row + lane_index());
  const Sequence mine = read_sequence(problem, work.first_sequence + my_row.member);
  const Element* const my_query =
      row_address<const Element>(problem.q, mine.index, mine.q_start, my_row.head);
  const bool poisoned = attend_to_keys(problem, read_sequence(problem, work.first_sequence),
                                       kv_head, {work.first_key, work.end_key},
                                       my_row.exists ? my_query : nullptr, masks_of, attention);
#pragma unroll
  for (int half = 0; half < 2 * kRowTiles; ++half) {
    const PrefixRow row = row_of_half(half);
    const RowSoftmax softmax = attention.softmax[half / 2].finish(half % 2, poisoned);
    if (row.exists) {
      store_partial(prefix_partial(problem, work.first_slot + row.member * work.splits, row.head),
                    attention.output[half / 2], half % 2, softmax);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize)
    attention_prefix(const __grid_constant__ AttentionProblem problem) {
  allow_next_kernel();
  wait_for_previous_kernel();
#pragma unroll 1
  for (int number = blockIdx.y;; number += gridDim.y) {
    const PrefixWork work = problem.prefix_works[number];
    if (work.sequences == 0) {
      return;
    }
    attend(problem, work, blockIdx.x);
  }
}

}  // namespace treadle::backend::cuda
