// The chooser of each attention kernel, and what they share.
#pragma once

#include "backends/cuda/attention/config.h"

namespace treadle::backend::cuda {

/// `q_len` is the longest that the kernel takes.
DecodeConfig choose_decode(const AttentionSpec& spec, const GpuInfo& gpu, int q_len);
DecodeConfig choose_wide_decode(const AttentionSpec& spec, const GpuInfo& gpu, int q_len);
/// Whether the decode kernel's smallest buffers fit.
bool decode_fits(const AttentionSpec& spec, const GpuInfo& gpu);
/// Nothing if shared prefixes are not to be looked for.
std::optional<PrefixConfig> choose_prefix(const AttentionSpec& spec, const GpuInfo& gpu,
                                          bool suits_hopper);
WideConfig choose_wide(const AttentionSpec& spec, const GpuInfo& gpu);
WidePrefillConfig choose_wide_prefill(const AttentionSpec& spec, const GpuInfo& gpu);
PortableConfig choose_portable(const AttentionSpec& spec, const GpuInfo& gpu, MaskForm mask);
HopperConfig choose_hopper(const AttentionSpec& spec, const GpuInfo& gpu);
HopperConfig choose_hopper_for_prefixes(const AttentionSpec& spec, const GpuInfo& gpu);
/// Without the tile and the blocks. `is_large` says whether there are rows enough to fill the GPU
/// with tiles of 128.
PortableConfig size_portable(const AttentionSpec& spec, const GpuInfo& gpu, MaskForm mask,
                             bool is_large);
/// `may_stage` says whether the Hopper kernel could serve the call. It cannot read a mask directly.
MaskConfig choose_mask(const AttentionSpec& spec, bool may_stage);

/// Packs as many heads of a K/V head into a tile as leaves the fewest tiles. More heads mean fewer
/// tokens, and so less waste at a sequence's end.
TileShape choose_tile(const AttentionSpec& spec, const GpuInfo& gpu, int rows);
/// The most tiles that any lengths can make.
std::int64_t most_tiles(const AttentionSpec& spec, const TileShape& tile);
/// The number to expect: a sequence of unknown length wastes half a tile.
double likely_tiles(const AttentionSpec& spec, const TileShape& tile);

/// Throws `unsupported`, for a forced choice that breaks `condition`.
void require(bool condition, const char* problem);

inline int head_ratio(const AttentionSpec& spec) {
  return spec.heads / spec.kv_heads;
}

inline bool has_additive_mask(const AttentionSpec& spec) {
  return spec.mask && is_floating(spec.mask->dtype);
}

/// The larger of the keys' and the values' sizes, padded.
int larger_dim(const AttentionSpec& spec);

/// The keys in a block of every kernel, if the call is batch-invariant.
int invariant_block_keys(const AttentionSpec& spec);

RowBytes shared_row_bytes(const AttentionSpec& spec);
/// As AttentionConfig::aligned.
bool is_aligned(const AttentionSpec& spec);
/// For q or out.
bool query_rows_suit_tma(const AttentionSpec& spec, const HeadsLayout& layout);
/// Whether keys come by cp.async, and not by TMA.
bool gathers(const AttentionSpec& spec);

}  // namespace treadle::backend::cuda
