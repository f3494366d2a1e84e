// The parameters of the attention kernels, shared with the host.
#pragma once

#include "attention/layout.h"
#include "pool_scale.h"
#include "shared_types.h"

namespace treadle::backend::cuda {

/// Lengths are at most this, and a window's open side is this, so that their sums fit 32 bits.
inline constexpr int32_t kLongestSequence = (1 << 30) - 1;

/// Divides numbers in [0, 2^31) with a multiplication and a shift.
struct Divisor {
  int32_t value;
  uint32_t multiplier;
  int32_t shift;

  static constexpr Divisor of(int32_t value) {
    int32_t shift = 0;
    while ((int64_t{1} << shift) < value) {
      ++shift;
    }
    const uint64_t excess = (uint64_t{1} << shift) - value;
    return {value, static_cast<uint32_t>((excess << 32) / value + 1), shift};
  }
};

/// Element [outer, token, head, :], with strides in elements. `outer` is a sequence or a page.
struct HeadsView {
  void* base;
  int64_t outer_stride;
  int64_t token_stride;
  int64_t head_stride;
};

/// Where a tensor lies in a tensor map of runs (attention/runs.cuh).
struct RunOrigin {
  int32_t outer_step;  ///< Its outer stride, in steps of the map's `end` axis.
  int32_t end;
  int32_t back;
};

struct KvSource {
  HeadsView k;
  HeadsView v;
  int32_t pages;
  /// For a pool of a list, in the maps of the list's first.
  RunOrigin k_origin;
  RunOrigin v_origin;
};

/// How an attention kernel gets its mask.
enum class MaskForm {
  none,
  direct,  ///< As the caller gave it, an element at a time.
  packed,  ///< A boolean one, as rows of PackedMaskRow. The strides count words.
  staged,  ///< An additive one, through shared memory (attention/hopper_bias.cuh).
};

/// How an attention kernel gets its relative bias.
enum class BiasForm {
  none,
  direct,  ///< As the caller gave it.
  pairs,   ///< From attention/bias_pairs.cu.
  seeds,   ///< Likewise, but over the scale and for a tile's heads (attention/hopper_seeds.cuh).
};

/// A row of a tree mask, as attention/tree.cu leaves it.
struct TreeRow {
  static constexpr int kMostRows = 64;
  uint64_t seen;  ///< Bit i is for column i, and includes the window.
  int32_t gap;    ///< The token's index less its position.
};

/// Where a sequence's result over the keys that it shares with its neighbours lies.
struct SharedPrefix {
  int32_t keys;  ///< A multiple of kRunKeys; 0 if it shares none.
  int32_t first_slot;
  int32_t splits;  ///< Each has a slot of `prefix_partials`.
};

/// Some neighbouring sequences, and one split of the keys that they share.
struct PrefixWork {
  int32_t first_sequence;
  int32_t sequences;  ///< 0 for the end of the works.
  int32_t first_key;
  int32_t end_key;
  int32_t first_slot;
  int32_t splits;  ///< The slots from one of the sequences to the next.
};

/// AttentionSpec, with addresses. A pointer is null for what a call does not have.
struct AttentionProblem {
  HeadsView q;
  HeadsView out;
  HeadsView lse;
  KvSource kv;
  const KvSource* pools;  ///< In place of `kv`, if there is more than one.
  const int32_t* pool_index;
  const int32_t* q_starts;
  const int32_t* kv_starts;
  const int32_t* kv_lens;
  const int32_t* page_table;
  int64_t page_table_stride;
  HeadsView mask;
  int64_t mask_key_stride;
  FaultWord* fault_word;
  int32_t batch;
  int32_t heads;
  int32_t kv_heads;
  Divisor heads_per_kv_head;
  int32_t q_tokens;
  int32_t kv_tokens;
  int32_t max_q_len;
  int32_t max_kv_len;
  Divisor page_size;
  int32_t pool_count;
  int32_t window_left;
  int32_t window_right;
  /// Sequences with up to this many queries are the decode kernel's, and longer ones the prefill
  /// kernel's.
  int32_t decode_q_len;
  float scale;
  float softcap;
  float inverse_scale;
  const float* sinks;
  const float* alibi_slopes;
  int64_t alibi_stride;
  const void* relative_bias;
  int64_t relative_bias_stride;
  int32_t relative_radius;
  int32_t tree_size;
  const TreeRow* tree;  ///< [batch, tree_size].
  PoolScaleView k_scale;
  PoolScaleView v_scale;
  const SharedPrefix* prefixes;  ///< [batch].
  float* prefix_partials;        ///< [slot, head, partial_row_floats()].
  const PrefixWork* prefix_works;
};

/// A prefill tile's rows are `tokens` queries times `heads` heads that share a K/V head, with the
/// head running fastest.
struct TileShape {
  int32_t tokens;
  int32_t heads;
  /// Heads are worked on together while their keys add up to no more than this, to stay in L2.
  int32_t cached_keys;
};

struct PortableAttentionParams {
  AttentionProblem problem;
  TileShape tile;
};

template <int kLargestDim>
struct RotaryFrequencies {
  float values[kLargestDim / 2];
};

/// A tensor map of runs of tokens, as attention/runs.cuh describes it.
struct RunMap {
  static constexpr int32_t kLongestRun = 1 << 30;
  TensorMap map;
  int32_t token_step;  ///< The token stride, in steps of the map's `end` axis.
  RunOrigin origin;
};

struct HopperAttentionParams {
  RunMap q_map;
  RunMap k_map;
  RunMap v_map;
  RunMap out_map;
  TensorMap bias_map;  ///< [key, head, token, sequence].
  AttentionProblem problem;
  TileShape span;    ///< What a block claims at a time: one tile, or several that share their keys.
  int32_t box_keys;  ///< The keys in one copy: a block's, or a divisor of them and of a page's.
  int32_t* claimed_spans;
  // For attention/hopper_splits.cuh.
  float* partials;
  int32_t* arrivals;  ///< One for each math warp of the grid.
  int32_t most_splits;
  float merges_per_step;  ///< How many parts can be merged in the time of a step.
  RotaryFrequencies<256> frequencies;
};

struct WidePrefillParams {
  RunMap k_map;
  RunMap v_map;
  AttentionProblem problem;
  TileShape tile;  ///< Of a cluster.
};

/// A sequence whose keys were split, as the partition with its first split records it.
struct SplitSequence {
  int32_t index;  ///< -1 if the partition has none.
  int32_t q_start;
  int32_t q_len;
  int32_t first_partition;
  int32_t splits;
  // For attention/decode_fold.cu.
  int32_t kv_len;
  int32_t first_slot;  ///< Where the result of the run at key 0 lies, or would.
};

/// A block of attention/decode_merge.cu.
struct DecodeMergeShape {
  static constexpr int kThreads = 256;
  static constexpr int kColumns = 32;
};

/// A block of attention/hopper_wide_merge.cu.
struct WideMergeShape {
  static constexpr int kRowThreads = 128;
  static constexpr int kRows = 4;
};

struct DecodeAttentionParams {
  RunMap k_map;
  RunMap v_map;
  AttentionProblem problem;
  float* partials;                 ///< [2 * partitions, row group, row, partial_row_floats()].
  int32_t* arrivals;               ///< [partitions, row group], if the last block to arrive merges.
  SplitSequence* split_sequences;  ///< [partitions], if a kernel of its own does.
  Divisor row_groups;
  Divisor row_tiles;     ///< For each K/V head.
  int32_t partial_rows;  ///< The most rows that a row tile has.
  int32_t partitions;
  // For attention/decode_schedule.cuh, in runs of keys or in the time that a block takes for
  // one.
  int32_t sequence_cost;
  int32_t shortest_partition;
  int32_t widest_margin;
  int32_t longest_unsplit;
  float merge_cost;  ///< Of one split.
  /// With kInvariant, `partials` has a slot for each step of the line: [slot, row group, row,
  /// partial_row_floats()]. On a longer line, no sequence is split.
  int32_t slots;
};

struct PrefixParams {
  static constexpr int kLargestBatch = 2048;
  static constexpr int kPlanThreads = 256;
  AttentionProblem problem;
  SharedPrefix* prefixes;
  int32_t* common_keys;  ///< [batch]: those that each sequence shares with the one before.
  int32_t* arrivals;
  PrefixWork* works;
  int32_t work_places;     ///< Those after the last work mark the end.
  int32_t wanted_works;    ///< So many fill the GPU.
  int32_t most_sequences;  ///< In one work.
};

struct BiasPairsParams {
  static constexpr int kThreads = 256;
  /// The entries added at each end: no fewer than a block has keys.
  static constexpr int kPadding = 256;
  const void* table;
  int64_t table_stride;
  float* pairs;  ///< [heads / interleaved_heads, entry, interleaved_heads, 2].
  int64_t entries;
  int32_t heads;
  int32_t interleaved_heads;
  int32_t radius;
  float factor;
};

struct TreeParams {
  const uint8_t* mask;
  int64_t sequence_stride;
  int64_t row_stride;
  const int32_t* kv_lens;
  TreeRow* rows;
  int32_t size;
  int32_t window_left;
};

struct MaskParams {
  static constexpr int kWarps = 8;
  HeadsView source;
  int64_t key_stride;
  void* target;  ///< Rows in the order [sequence, head, token].
  int32_t target_stride;
  int32_t rows;
  int32_t heads;
  int32_t tokens;
  int32_t keys;
};

struct RotateParams {
  HeadsView sources[2];
  void* targets[2];       ///< Contiguous [tokens, heads, head_dim].
  const int32_t* starts;  ///< Null for a single sequence.
  int32_t batch;
  int32_t tokens;
  int32_t heads;
  RotaryFrequencies<576> frequencies;
};

struct PoolTableParams {
  static constexpr int kMostPools = 42;  ///< Parameters may take 4 KB.
  KvSource* table;
  int32_t count;
  KvSource pools[kMostPools];
};

}  // namespace treadle::backend::cuda
