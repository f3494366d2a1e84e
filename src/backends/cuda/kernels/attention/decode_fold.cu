// Folds the runs that attention/decode_invariant.cu has left in the workspace, from first to last.
//
// A block takes one row of the sequence that starts in its partition, and a thread one column. Only
// the multiply-adds must wait for one another: a warp finds the factors of 32 runs at once, a lane
// for each, while the next 32 are being loaded.
#include "attention/partials.cuh"

namespace treadle::backend::cuda {

/// A thread's part of up to 32 runs. Those beyond the last have no keys.
struct Runs {
  RowSoftmax softmax = RowSoftmax::of_no_keys();
  float values[kWarpSize];

  __device__ __forceinline__ Runs(const float* row, int64_t stride, int count) {
    if (lane_index() < count) {
      const float2 pair =
          __ldcg(reinterpret_cast<const float2*>(row + lane_index() * stride + kPaddedValueDim));
      softmax = {pair.x, pair.y};
    }
    const float* value = row + min(static_cast<int>(threadIdx.x), kPaddedValueDim - 1);
#pragma unroll
    for (int run = 0; run < kWarpSize; ++run, value += stride) {
      values[run] = run < count ? __ldcg(value) : 0.0F;
    }
  }

  __device__ __forceinline__ void fold_into(RowSoftmax& total, float& total_value) const {
    float highest = fmaxf(total.reference, softmax.reference);
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      highest = fmaxf(highest, __shfl_up_sync(kAllLanes, highest, distance));
    }
    const float before = __shfl_up_sync(kAllLanes, highest, 1);
    const Fold own = RowSoftmax{lane_index() == 0 ? total.reference : before}.absorb(softmax);
    total.reference = __shfl_sync(kAllLanes, highest, kWarpSize - 1);
#pragma unroll
    for (int run = 0; run < kWarpSize; ++run) {
      const Fold fold{__shfl_sync(kAllLanes, own.kept, run),
                      __shfl_sync(kAllLanes, own.added, run)};
      total.sum = fold(total.sum, __shfl_sync(kAllLanes, softmax.sum, run));
      total_value = fold(total_value, values[run]);
    }
  }
};

extern "C" __global__ void __launch_bounds__((kValueDim + kWarpSize - 1) / kWarpSize * kWarpSize)
    attention_decode_fold(const __grid_constant__ DecodeAttentionParams params) {
  const AttentionProblem& problem = params.problem;
  const int group = static_cast<int>(blockIdx.x) % params.row_groups;
  const int row_of_kv_head = group % params.row_tiles * kDecodeRows + blockIdx.y;
  const int token = row_of_kv_head / problem.heads_per_kv_head;
  const int head = group / params.row_tiles * problem.heads_per_kv_head.value +
                   row_of_kv_head % problem.heads_per_kv_head;
  allow_next_kernel();
  wait_for_previous_kernel();

  const SplitSequence split =
      params.split_sequences[static_cast<int>(blockIdx.x) / params.row_groups];
  if (split.index < 0 || token >= split.q_len) {
    return;
  }
  const KeyRange keys =
      Sequence{.q_len = split.q_len, .kv_len = split.kv_len}.visible_keys(problem, token, token);
  const int first_run = keys.begin / Config::kRunKeys;
  int left = keys.begin < keys.end ? divide_up(keys.end, Config::kRunKeys) - first_run : 0;
  const float* row = slot_row(params, split.first_slot + first_run, group, blockIdx.y);
  const int64_t stride = slot_row(params, 1, 0, 0) - params.partials;

  RowSoftmax total = RowSoftmax::of_no_keys();
  float value = 0.0F;
  Runs runs(row, stride, left);
#pragma unroll 1
  while (left > 0) {
    left -= kWarpSize;
    row += kWarpSize * stride;
    const Runs next(row, stride, left);
    runs.fold_into(total, value);
    runs = next;
  }

  const Partial result{
      total,
      {value, __shfl_down_sync(kAllLanes, value, 1), __shfl_down_sync(kAllLanes, value, 2),
       __shfl_down_sync(kAllLanes, value, 3)}};
  if (threadIdx.x % 4 == 0 && threadIdx.x < kValueDim) {
    result.finish(problem, split.index, split.q_start + token, head, threadIdx.x);
  }
}

}  // namespace treadle::backend::cuda
