// Merges the splits that attention/decode.cu has left in the workspace, when a sequence may have so
// many that one block would take as long to merge them as all took to read the keys.
//
// A block takes kQuadsOfBlock * 4 columns of one row of one sequence. Each thread merges every
// kShares-th split of four columns, and the shares are then merged in order, so the bits are the
// same on every run.
#include "attention/partials.cuh"

namespace treadle::backend::cuda {

constexpr int kQuadsOfBlock = DecodeMergeShape::kColumns / 4;
constexpr int kShares = DecodeMergeShape::kThreads / kQuadsOfBlock;

extern "C" __global__ void __launch_bounds__(DecodeMergeShape::kThreads)
    attention_decode_merge(const __grid_constant__ DecodeAttentionParams params) {
  __shared__ SplitSequence found;
  __shared__ Partial shares[kShares][kQuadsOfBlock];
  const AttentionProblem& problem = params.problem;
  const int sequence = static_cast<int>(blockIdx.x) / params.row_groups;
  const int group = static_cast<int>(blockIdx.x) % params.row_groups;
  const int row = blockIdx.y;
  const int quad = threadIdx.x % kQuadsOfBlock;
  const int share = threadIdx.x / kQuadsOfBlock;
  const int column = blockIdx.z * DecodeMergeShape::kColumns + 4 * quad;
  allow_next_kernel();
  wait_for_previous_kernel();

  bool has_found = false;
  for (int partition = threadIdx.x; partition < params.partitions; partition += blockDim.x) {
    if (const SplitSequence entry = params.split_sequences[partition]; entry.index == sequence) {
      found = entry;
      has_found = true;
    }
  }
  const int row_of_kv_head = group % params.row_tiles * kDecodeRows + row;
  const int token = row_of_kv_head / problem.heads_per_kv_head;
  if (!__syncthreads_or(has_found) || token >= found.q_len) {
    return;
  }

  const int head = group / params.row_tiles * problem.heads_per_kv_head.value +
                   row_of_kv_head % problem.heads_per_kv_head;
  const float sink = sink_of(problem, head);
  const SplitResults results(params, found.first_partition, group);
  if (column < kValueDim) {
    shares[share][quad] =
        merge_partials<true, 8>(results.row(share, row), kShares * results.stride(),
                                divide_up(max(found.splits - share, 0), kShares), column);
  }
  __syncthreads();
  if (share == 0 && column < kValueDim) {
    finish_row(problem, sequence, found.q_start + token, head, column, sink,
               Partial::merge<kShares>([&](int index) { return shares[index][quad]; }));
  }
}

}  // namespace treadle::backend::cuda
