// Chooses attention's kernels and their sizes. Pure: it needs no device.
#pragma once

#include <optional>

#include "backends/attention_specs.h"
#include "backends/cuda/gpu_info.h"
#include "backends/cuda/kernels/attention/params.h"
#include "backends/specs.h"

namespace treadle::backend::cuda {

/// The widest values that a warp's registers hold. Wider ones go to the wide kernels, or in slices.
inline constexpr int kWidestSlice = 256;

/// The fields of these configs are explained in their kernels and in attention/params.h.
struct WideConfig {
  bool values_in_keys = false;
  bool reads_keys_once = false;
  bool prefetch = false;
  int stages = 0;
  int cluster = 1;
  int box_keys = 0;
  int shared_bytes = 0;
};

struct WidePrefillConfig {
  WideConfig wide;
  TileShape tile{};
  std::int64_t blocks = 0;
};

struct DecodeConfig {
  std::optional<WideConfig> wide;
  int tile_rows = kDecodeRows;
  int run_keys = kRunKeys;
  bool bulk_copies = false;
  bool paired_heads = false;  ///< The sizes below then count each two K/V heads as one.
  bool separate_merge = false;
  int warps = 0;
  int stages = 0;
  int shared_bytes = 0;
  int blocks_per_multiprocessor = 0;
  int row_tiles = 0;
  int partial_rows = 0;
  int partitions = 0;
  int sequence_cost = 0;
  int shortest_partition = 1;
  int widest_margin = 0;
  int longest_unsplit = 0;
  float merge_cost = 0;
  int slots = 0;
  std::int64_t blocks = 0;
};

struct PortableConfig {
  int warps = 0;
  int row_tiles = 0;
  int keys = 0;
  int shared_bytes = 0;
  TileShape tile{};
  std::int64_t blocks = 0;
};

struct HopperConfig {
  int math_warpgroups = 0;
  int keys = 0;
  int stages = 0;
  int query_stages = 0;
  int math_registers = 0;
  int loader_registers = 0;
  bool gather = false;
  int box_keys = 0;
  bool staged_output = false;
  bool keep_reference = false;
  bool descends = false;
  bool seeds_bias = false;
  bool prefix_works = false;
  bool rotate_queries = false;
  bool rotate_keys = false;
  int rotated_at_once = 1;
  int most_splits = 1;
  float merges_per_step = 0;
  int shared_bytes = 0;
  TileShape tile{};
  TileShape span{};
  int blocks_per_multiprocessor = 1;
  std::int64_t blocks = 0;

  int loader_warpgroups() const { return rotate_keys ? 2 : 1; }
};

struct PrefixConfig {
  /// One of these two attends to the works.
  std::optional<HopperConfig> hopper;
  std::optional<PortableConfig> portable;  ///< Without its tile and blocks.
  int most_sequences = 0;
  int wanted_works = 0;
  int work_places = 0;
  std::int64_t slots = 0;
};

/// What kernels/attention/mask.cu writes: [sequences, heads, tokens, row_stride], with a size of 1
/// where the mask is broadcast.
struct MaskPassConfig {
  std::int64_t sequences = 1;
  std::int64_t heads = 1;
  std::int64_t tokens = 1;
  std::int64_t row_stride = 0;
  std::int64_t element_bytes = 0;

  std::int64_t rows() const { return sequences * heads * tokens; }
  std::int64_t bytes() const { return rows() * row_stride * element_bytes; }
};

struct MaskConfig {
  MaskForm form = MaskForm::none;
  std::optional<MaskPassConfig> pass;
};

/// At most one prefill kernel. With a decode kernel too, they share the sequences by decode_q_len.
struct AttentionConfig {
  /// Every row of q, k, v and out starts at a multiple of 16 bytes, and fills whole ones.
  bool aligned = false;
  int decode_q_len = 0;
  MaskConfig mask;
  std::optional<DecodeConfig> decode;
  std::optional<PortableConfig> portable;
  std::optional<HopperConfig> hopper;
  std::optional<WidePrefillConfig> wide;
  std::optional<PrefixConfig> prefix;
  /// What a pass before the attention kernel rotates: 0 nothing, 1 k, 2 k and q.
  int rotated_before = 0;
};

/// Whether the spec must be cut into calls of at most kWidestSlice columns of the values.
bool needs_value_slices(const AttentionSpec& spec, const GpuInfo& gpu);

/// The type that keys and values have in shared memory.
inline DType shared_kv_dtype(const AttentionSpec& spec) {
  return spec.dtype == DType::f32 ? DType::f32 : spec.kv_format.dtype;
}

/// Whether the scale can wait until the softmax's exponent. Biases are then divided by it.
bool is_scale_foldable(const AttentionSpec& spec);

/// Throws `unsupported` if a forced choice cannot serve the spec.
AttentionConfig choose_config(const AttentionSpec& spec, const GpuInfo& gpu);

}  // namespace treadle::backend::cuda
