// The loop of the portable prefill kernel, over one block's rows and a range of keys.
//
// Each of kWarps warps owns 16 * kRowTiles of the rows, and all walk the keys together, kKeys at a
// time. Shared memory holds the queries, one block of keys and one of values: the values arrive
// while the scores are computed, and the next keys while the values are summed, with a block
// barrier before each of the two products.
#pragma once

#include "attention/warp.cuh"

namespace treadle::backend::cuda {

constexpr int kWarps = Config::kWarps;
constexpr int kRowTiles = Config::kRowTiles;
constexpr int kKeys = Config::kKeys;
constexpr int kWarpRows = 16 * kRowTiles;
/// Of each block of keys, those that one warp copies.
constexpr int kWarpKeys = kKeys / kWarps;
static_assert(kKeys % kWarps == 0 && kWarpRows <= kWarpSize);

constexpr PortableLayout kLayout{kRowBytes, kWarps* kWarpRows, kKeys};
/// Blocks of keys start at a multiple of this.
constexpr int kKeyAlignment = kMaskForm == MaskForm::packed || Config::kInvariant ? kKeys : 16;

using Attention = WarpAttention<kRowTiles, kKeys>;

/// The whole block calls it. Lane r names the query of the warp's row r, or gives null.
/// `masks_of(row_tile)` is asked once the first copies have started. Returns whether a page was
/// bad, and reports that.
template <typename MasksOf>
__device__ __forceinline__ bool attend_to_keys(const AttentionProblem& problem,
                                               const Sequence& sequence, int kv_head,
                                               KeyRange wanted, const Element* my_query,
                                               const MasksOf& masks_of, Attention& attention) {
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  const int warp = threadIdx.x / kWarpSize;
  const Attention::Keys keys{shared_address(shared_memory)};
  const Attention::Values values{keys.address + kLayout.values_offset()};
  const auto queries = Attention::gather_queries(keys.address + kLayout.queries_offset(), my_query);

  const KvRows<KeyRow> key_rows(problem, sequence, kv_head, wanted);
  const KvRows<ValueRow> value_rows(problem, sequence, kv_head, wanted);
  const unsigned my_keys = warp * kWarpKeys;
  bool poisoned = false;
  PageIds<kWarpKeys> pages;
  const auto start_copy = [&](const auto& rows, auto target, int first_key) {
    rows.copy(first_key + my_keys, pages, poisoned, target.for_copies(my_keys));
    commit_copies();
  };

  const int first_block = wanted.begin / kKeyAlignment * kKeyAlignment;
  pages.load(problem, sequence.index, wanted, first_block + my_keys);
  start_copy(key_rows, keys, first_block);
  const float scale = score_scale(problem, kv_head);
#pragma unroll
  for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
    attention.masks[row_tile] = masks_of(row_tile);
  }

#pragma unroll 1
  for (int first_key = first_block; first_key < wanted.end; first_key += kKeys) {
    wait_for_copies<0>();
    __syncthreads();
    start_copy(value_rows, values, first_key);
#pragma unroll
    for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
      attention.masks[row_tile].fetch(problem, first_key);
    }
    pages.load(problem, sequence.index, wanted, first_key + kKeys + my_keys);
    attention.score(queries, keys);

    wait_for_copies<0>();
    __syncthreads();
    if (first_key + kKeys < wanted.end) {
      start_copy(key_rows, keys, first_key + kKeys);
      // Few blocks share a prefix's values, so these come from memory, and the scores take less
      // time.
      if constexpr (Config::kSharedPrefixes) {
        value_rows.prefetch(first_key + kKeys + my_keys, pages);
      }
    }
    attention.weigh(problem, first_key, scale);
    attention.accumulate(values);
  }

  wait_for_copies<0>();
  attention.finish();
  if (Config::kPaged && __syncthreads_or(poisoned)) {
    report_fault(problem.fault_word, kBadPage, sequence.index);
    return true;
  }
  return false;
}

}  // namespace treadle::backend::cuda
