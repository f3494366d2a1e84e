// Configurations of kernels/attention/hopper.cu.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cuda/attention/choosers.h"
#include "core/integers.h"

namespace treadle::backend::cuda {
namespace {

constexpr int kMostHopperStages = 6;
/// More warpgroups have no registers to spare for a merge.
constexpr int kMostSplitWarpgroups = 2;
constexpr float kMergesPerStep = 0.75F;

/// Whether attention/hopper_seeds.cuh serves. It divides the bias by the scale. A cap comes before
/// the bias, a tree's keys are not at their indices, and invariance needs the decode kernel's
/// rounding.
bool seeds_bias(const AttentionSpec& spec) {
  return spec.scores.relative_bias && spec.scores.softcap <= 0 && is_scale_foldable(spec) &&
         !spec.tree && !spec.batch_invariant();
}

/// Only small heads, loaders that merely start copies, and rows with little state of their own
/// leave registers for four.
int most_math_warpgroups(const AttentionSpec& spec, const HopperConfig& config) {
  if (larger_dim(spec) > 64 || config.rotate_queries) {
    return 2;
  }
  const bool has_alibi = spec.scores.alibi_stride.has_value();
  const bool has_much_state = spec.tree ||
                              (spec.scores.relative_bias && (!config.seeds_bias || has_alibi)) ||
                              (has_alibi && (spec.batch_invariant() || has_additive_mask(spec)));
  return (config.gather || has_much_state ? 3 : 4) - (spec.batch_invariant() ? 1 : 0);
}

/// Whether every tile takes the same time, so that they run in whole waves.
bool tiles_are_equal(const AttentionSpec& spec) {
  return spec.q_tokens == spec.batch * spec.max_q_len && spec.window_right < 0;
}

/// The most blocks that are worth giving to one tile, by the rule of attention/hopper_splits.cuh.
int most_useful_splits(const AttentionSpec& spec) {
  const double steps = static_cast<double>(spec.max_kv_len) / 128;
  return static_cast<int>(
      std::clamp(std::sqrt(steps * kMergesPerStep), 1.0, spec.batch_invariant() ? 1.0 : 64.0));
}

/// More warpgroups hide more of the softmax, but make coarser tiles.
int choose_math_warpgroups(const AttentionSpec& spec, const GpuInfo& gpu, int most_warpgroups) {
  // The time for 128 keys with 1 to 4 warpgroups.
  constexpr double kStepTime[] = {0.8, 1.0, 1.3, 1.7};
  int best = 1;
  double best_time = 0;
  for (int groups = 1; groups <= most_warpgroups; ++groups) {
    const double waves =
        likely_tiles(spec, choose_tile(spec, gpu, 64 * groups)) / gpu.multiprocessors;
    const double splits =
        groups <= kMostSplitWarpgroups
            ? std::clamp<double>(std::floor(1 / waves), 1, most_useful_splits(spec))
            : 1;
    const double time = kStepTime[groups - 1] *
                        (tiles_are_equal(spec) ? std::ceil(waves) : std::max(waves, 1.0)) / splits;
    if (groups == 1 || time < best_time) {
      best = groups;
      best_time = time;
    }
  }
  return best;
}

/// The kernel counts the tiles when it runs. It needs room to split them only if they may be few.
void choose_splits(const AttentionSpec& spec, const GpuInfo& gpu, HopperConfig& config) {
  const std::int64_t full_tiles =
      ceil_div(spec.q_tokens, config.tile.tokens) * (spec.heads / config.tile.heads);
  const int forced = spec.forced().integer_or("splits", 0);
  if (config.math_warpgroups > kMostSplitWarpgroups || config.rotate_keys ||
      spec.batch_invariant() || (forced <= 0 && 2 * full_tiles > gpu.multiprocessors)) {
    return;
  }
  config.most_splits = forced > 0 ? forced : most_useful_splits(spec);
  config.merges_per_step = forced > 0 ? 1e6F : kMergesPerStep;
}

/// As many as the registers hold beside the output.
int choose_block_keys(const AttentionSpec& spec, const HopperConfig& config) {
  const int head_dim = larger_dim(spec);
  // A mask comes in pieces of 64 or 128 keys.
  if (config.math_warpgroups == 4 || (spec.mask && head_dim > 128) || spec.max_kv_len <= 64) {
    return 64;
  }
  if (spec.value_dim > 128) {
    return head_dim <= 192 ? 96 : 80;
  }
  if (head_dim > 192) {
    return 96;
  }
  // Only short sequences have their keys rotated inside, and there the last block's padding counts.
  const bool longer_fit_better = round_up(spec.max_kv_len, 160) < round_up(spec.max_kv_len, 128);
  return config.rotate_keys && head_dim <= 64 && longer_fit_better ? 160 : 128;
}

/// How a tile goes through its keys.
void choose_steps(const AttentionSpec& spec, HopperConfig& config) {
  const ForcedConfig& forced = spec.forced();
  config.keys = spec.batch_invariant() ? invariant_block_keys(spec)
                                       : forced.integer_or("keys", choose_block_keys(spec, config));
  require(spec.mask ? config.keys == 64 || config.keys == 128
                    : config.keys >= 16 && config.keys <= 256 && config.keys % 16 == 0,
          "keys");
  config.box_keys = static_cast<int>(std::gcd(spec.page_size, config.keys));
  config.descends = spec.scores.alibi_stride && !spec.batch_invariant() && !config.rotate_keys &&
                    !config.prefix_works;
  // It costs registers, and a tile's first block cannot use it. Nor can scores that keep rising.
  const bool can_keep =
      spec.max_kv_len > config.keys && (!spec.scores.alibi_stride || config.descends);
  config.keep_reference =
      !spec.batch_invariant() && forced.integer_or("keep_reference", can_keep ? 1 : 0) != 0;
}

/// Longer spans rotate keys less often, but share the work out less evenly.
TileShape choose_span(const AttentionSpec& spec, const GpuInfo& gpu, const TileShape& tile) {
  constexpr double kRotationTime = 0.4;  // Of a span's keys, in the time of a tile.
  const auto span_of = [&](int tiles) {
    return TileShape{tiles * tile.tokens, tile.heads, tile.cached_keys};
  };
  const auto time_of = [&](int tiles) {
    const double waves = likely_tiles(spec, span_of(tiles)) / gpu.multiprocessors;
    const double span_time = tiles + kRotationTime;
    return tiles_are_equal(spec) ? std::ceil(waves) * span_time
                                 : likely_tiles(spec, tile) / gpu.multiprocessors +
                                       waves * kRotationTime + span_time / 2;
  };
  int best = 1;
  for (int tiles = 2; tiles <= ceil_div(spec.max_q_len, tile.tokens); ++tiles) {
    best = time_of(tiles) < time_of(best) ? tiles : best;
  }
  const int tiles = spec.forced().integer_or("span_tiles", best);
  require(tiles >= 1 && tiles <= 16, "span_tiles");
  return span_of(tiles);
}

void choose_hopper_buffers(const AttentionSpec& spec, const GpuInfo& gpu, HopperConfig& config) {
  const ForcedConfig& forced = spec.forced();
  const int room = std::min(gpu.shared_bytes_per_block,
                            gpu.shared_bytes_per_multiprocessor / config.blocks_per_multiprocessor -
                                GpuInfo::kReservedSharedBytes);
  HopperLayout layout{.row_bytes = shared_row_bytes(spec),
                      .query_rows = 64 * config.math_warpgroups,
                      .keys = config.keys,
                      .stages = 2,
                      .query_stages = 1,
                      .staged_output = false,
                      .bias_element_bytes = has_additive_mask(spec)
                                                ? static_cast<int>(size_of(spec.mask->dtype))
                                                : 0};
  // What is left goes to the output's staging, then to more queries, and then to more keys.
  const auto has_room_for = [&](int bytes) { return layout.bytes() + bytes <= room; };
  layout.staged_output =
      !config.prefix_works && 16 % config.tile.heads == 0 && query_rows_suit_tma(spec, spec.out) &&
      has_room_for(layout.output_bytes()) && forced.integer_or("staged_output", 1) != 0;
  layout.query_stages =
      forced.integer_or("query_stages", has_room_for(layout.query_bytes()) ? 2 : 1);
  // More than four stages serve only to hold a span's keys.
  const int most_stages = config.rotate_keys ? kMostHopperStages : 4;
  layout.stages =
      forced.integer_or(config.prefix_works ? "prefix_stages" : "stages",
                        std::min(2 + (room - layout.bytes()) / layout.stage_bytes(), most_stages));
  require(layout.query_stages >= 1 && layout.query_stages <= 4 && layout.stages >= 2 &&
              layout.stages <= kMostHopperStages && has_room_for(0),
          "stages");
  config.staged_output = layout.staged_output;
  config.query_stages = layout.query_stages;
  config.stages = layout.stages;
  config.shared_bytes = layout.bytes();
}

/// The warpgroups share out the registers that the block starts with: the loaders keep what the
/// math can spare. Two warpgroups have all that a thread can use, and need no sharing.
void share_registers(const AttentionSpec& spec, HopperConfig& config) {
  constexpr int kFewestRegisters = 24;
  const int warpgroups = config.math_warpgroups + config.loader_warpgroups();
  if (warpgroups == 2) {
    return;
  }
  const int at_start = 512 / warpgroups / 8 * 8;
  const int all = at_start * warpgroups;
  const int most = std::min(
      (all - kFewestRegisters * config.loader_warpgroups()) / config.math_warpgroups / 8 * 8, 256);
  const int accumulators_and_weights =
      pad_head_dim(spec.value_dim) / (spec.batch_invariant() ? 1 : 2) + config.keys * 3 / 4;
  const int others = spec.scores.has_bias() || spec.tree ? 72 : 48;
  const auto wanted = static_cast<int>(round_up(accumulators_and_weights + others, 8));
  config.math_registers =
      spec.forced().integer_or("math_registers", std::clamp(wanted, at_start + 8, most));
  require(config.math_registers % 8 == 0 && config.math_registers > at_start &&
              config.math_registers <= most,
          "math_registers");
  config.loader_registers =
      (all - config.math_warpgroups * config.math_registers) / config.loader_warpgroups() / 8 * 8;
}

/// `rotated_inside` counts the tensors that the kernel rotates: none, q, or q and k.
HopperConfig size_hopper(const AttentionSpec& spec, const GpuInfo& gpu, int rotated_inside) {
  const ForcedConfig& forced = spec.forced();
  const int head_dim = larger_dim(spec);
  HopperConfig config;
  config.gather = gathers(spec);
  config.rotate_queries = rotated_inside >= 1;
  config.rotate_keys = rotated_inside >= 2;
  config.seeds_bias = seeds_bias(spec);
  const int most_warpgroups = most_math_warpgroups(spec, config);
  config.math_warpgroups =
      forced.integer_or("math_warpgroups", choose_math_warpgroups(spec, gpu, most_warpgroups));
  require(config.math_warpgroups >= 1 && config.math_warpgroups <= most_warpgroups,
          "math_warpgroups");
  choose_steps(spec, config);

  config.tile = choose_tile(spec, gpu, 64 * config.math_warpgroups);
  config.span = config.rotate_keys ? choose_span(spec, gpu, config.tile) : config.tile;
  choose_splits(spec, gpu, config);
  // A tile of a single step is mostly latency, which a second block hides if the registers hold it.
  const bool fits_twice = config.math_warpgroups == 1 && head_dim <= 64 && config.keys <= 64 &&
                          !config.rotate_queries && config.most_splits == 1 &&
                          !spec.batch_invariant();
  config.blocks_per_multiprocessor = forced.integer_or("blocks", fits_twice ? 2 : 1);
  require(config.blocks_per_multiprocessor == 1 ||
              (config.blocks_per_multiprocessor == 2 && fits_twice),
          "blocks");
  config.blocks = std::min<std::int64_t>(most_tiles(spec, config.span) * config.most_splits,
                                         config.blocks_per_multiprocessor * gpu.multiprocessors);
  choose_hopper_buffers(spec, gpu, config);
  share_registers(spec, config);
  config.rotated_at_once = config.loader_registers == 0 || config.loader_registers > 64 ? 2 : 1;
  return config;
}

}  // namespace

HopperConfig choose_hopper(const AttentionSpec& spec, const GpuInfo& gpu) {
  const bool turns_halves =
      spec.rotation && spec.rotation->dim == spec.head_dim && !spec.rotation->interleaved;
  if (!turns_halves || gathers(spec) || spec.batch_invariant()) {
    return size_hopper(spec, gpu, 0);
  }
  // With less than a wave of tiles there is nothing to hide a rotation behind, and a pass of its
  // own spreads it over the whole GPU. For few keys that is not worth a launch.
  const bool is_small = spec.max_kv_len > 256 &&
                        likely_tiles(spec, choose_tile(spec, gpu, 128)) < gpu.multiprocessors;
  const int rotated_inside =
      spec.forced().integer_or("rotate_inside", is_small && spec.max_kv_len > 512 ? 0 : 2);
  if (rotated_inside >= 2 && pad_head_dim(spec.head_dim) <= 128 && spec.max_kv_len <= 1024) {
    const HopperConfig config = size_hopper(spec, gpu, 2);
    if (spec.max_kv_len <= std::int64_t{config.stages} * config.keys) {
      return config;
    }
  }
  // More warpgroups gain more than a pass over q costs.
  const HopperConfig plain = size_hopper(spec, gpu, 0);
  const bool rotates_queries =
      spec.forced().integer_or("rotate_inside", is_small || plain.math_warpgroups > 2 ? 0 : 1) >= 1;
  return rotates_queries ? size_hopper(spec, gpu, 1) : plain;
}

HopperConfig choose_hopper_for_prefixes(const AttentionSpec& spec, const GpuInfo& gpu) {
  HopperConfig config{.math_warpgroups = spec.batch * head_ratio(spec) > 64 ? 2 : 1,
                      .gather = gathers(spec),
                      .prefix_works = true};
  choose_steps(spec, config);
  config.tile = config.span = {64 * config.math_warpgroups / head_ratio(spec), head_ratio(spec)};
  config.blocks = gpu.multiprocessors;
  choose_hopper_buffers(spec, gpu, config);
  share_registers(spec, config);
  return config;
}

}  // namespace treadle::backend::cuda
