// The tiles into which all prefill kernels cut their work, and the configurations of the portable
// and the wide kernel.
#include <algorithm>
#include <numeric>

#include "backends/cuda/attention/choosers.h"
#include "core/integers.h"

namespace treadle::backend::cuda {

std::int64_t most_tiles(const AttentionSpec& spec, const TileShape& tile) {
  const std::int64_t token_tiles =
      std::min(spec.batch * ceil_div(spec.max_q_len, tile.tokens),
               (spec.q_tokens + spec.batch * (tile.tokens - 1)) / tile.tokens);
  return std::min(token_tiles, spec.q_tokens) * (spec.heads / tile.heads);
}

double likely_tiles(const AttentionSpec& spec, const TileShape& tile) {
  const double token_tiles = static_cast<double>(spec.q_tokens) / tile.tokens + 0.5 * spec.batch;
  const int head_groups = spec.heads / tile.heads;
  const auto most = static_cast<double>(most_tiles(spec, tile));
  return spec.packed_queries ? std::min(token_tiles * head_groups, most) : most;
}

int larger_dim(const AttentionSpec& spec) {
  return pad_head_dim(std::max(spec.head_dim, spec.value_dim));
}

TileShape choose_tile(const AttentionSpec& spec, const GpuInfo& gpu, int rows) {
  const std::int64_t key_bytes = (spec.head_dim + spec.value_dim) * size_of(spec.kv_format.dtype);
  const std::int64_t cached_bytes =
      std::int64_t{spec.forced().integer_or("cached_kib", gpu.l2_bytes / 3 / 1024)} * 1024;
  TileShape best{rows, 1, static_cast<std::int32_t>(cached_bytes / key_bytes)};
  // Each head has relative biases of its own to load. That is worth it only for clearly fewer
  // tiles, or where one head's tokens would span several blocks of keys.
  const double share = spec.scores.relative_bias && rows <= 128 ? 0.85 : 1.0;
  const int most_heads = spec.forced().integer_or("tile_heads", 16);
  for (int heads = 2; heads <= std::min({head_ratio(spec), rows, most_heads}); ++heads) {
    const TileShape tile{rows / heads, heads, best.cached_keys};
    // A warp's 16 rows of an additive mask are one box, of whole tokens.
    const bool fits =
        head_ratio(spec) % heads == 0 && (!has_additive_mask(spec) || 16 % heads == 0);
    if (fits && likely_tiles(spec, tile) <= share * likely_tiles(spec, best)) {
      best = tile;
    }
  }
  return best;
}

PortableConfig size_portable(const AttentionSpec& spec, const GpuInfo& gpu, MaskForm mask,
                             bool is_large) {
  const ForcedConfig& forced = spec.forced();
  const int head_dim = larger_dim(spec);
  const bool is_f32 = spec.dtype == DType::f32;
  PortableConfig config;
  config.warps = 4;
  // Two row tiles a warp halve its reads of shared memory, if the registers allow it.
  config.row_tiles =
      forced.integer_or("row_tiles", head_dim <= (is_f32 ? 64 : 128) && is_large ? 2 : 1);
  // Wide rows take fewer keys, so that two blocks still fit a multiprocessor.
  const int f32_keys = head_dim > 128 ? 16 : 32;
  config.keys = is_f32 ? f32_keys : 64;
  if (spec.batch_invariant()) {
    config.keys = invariant_block_keys(spec);
  }
  const auto shared_bytes = [&] {
    return PortableLayout{shared_row_bytes(spec), 16 * config.row_tiles * config.warps, config.keys}
        .bytes();
  };
  while (shared_bytes() > gpu.shared_bytes_per_block && config.warps > 1) {
    (config.keys > 16 && !spec.batch_invariant() ? config.keys : config.warps) /= 2;
  }
  config.warps = forced.integer_or("warps", config.warps);
  config.keys = spec.batch_invariant() ? config.keys : forced.integer_or("keys", config.keys);
  require(config.row_tiles == 1 || config.row_tiles == 2, "row_tiles");
  require(config.warps >= 1 && config.warps <= 8 && config.keys >= 16 && config.keys % 16 == 0 &&
              config.keys % (4 * config.warps) == 0 &&
              (mask != MaskForm::packed || PackedMaskRow::kGroupKeys % config.keys == 0),
          "warps and keys");
  config.shared_bytes = shared_bytes();
  require(config.shared_bytes <= gpu.shared_bytes_per_block, "too much shared memory");
  return config;
}

PortableConfig choose_portable(const AttentionSpec& spec, const GpuInfo& gpu, MaskForm mask) {
  const bool is_large = likely_tiles(spec, choose_tile(spec, gpu, 128)) >= gpu.multiprocessors;
  PortableConfig config = size_portable(spec, gpu, mask, is_large);
  config.tile = choose_tile(spec, gpu, 16 * config.row_tiles * config.warps);
  config.blocks = most_tiles(spec, config.tile);
  return config;
}

WideConfig choose_wide(const AttentionSpec& spec, const GpuInfo& gpu) {
  WideLayout layout{shared_row_bytes(spec), false, 2};
  layout.values_in_keys = spec.values_in_keys && 2 * layout.group_panels() <= layout.key_panels();
  if (layout.bytes() > gpu.shared_bytes_per_block) {
    layout.stages = 1;
  }
  return {.values_in_keys = layout.values_in_keys,
          .stages = layout.stages,
          .box_keys = static_cast<int>(std::gcd(spec.page_size, WideLayout::kKeys)),
          .shared_bytes = layout.bytes()};
}

WidePrefillConfig choose_wide_prefill(const AttentionSpec& spec, const GpuInfo& gpu) {
  WidePrefillConfig config{choose_wide(spec, gpu)};
  // L2 cannot feed blocks that each load keys and values for only 64 rows.
  const bool has_rows = spec.q_tokens / spec.batch * head_ratio(spec) >= 4 * WideLayout::kRows;
  config.wide.cluster = spec.forced().integer_or("cluster", has_rows ? 2 : 1);
  require(config.wide.cluster == 1 || config.wide.cluster == 2, "cluster");
  config.tile = choose_tile(spec, gpu, config.wide.cluster * WideLayout::kRows);
  config.blocks = most_tiles(spec, config.tile) * config.wide.cluster;
  return config;
}

}  // namespace treadle::backend::cuda
