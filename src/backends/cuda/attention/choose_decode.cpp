// Configurations of kernels/attention/decode.cu, decode_invariant.cu and hopper_wide_decode.cu.
#include <algorithm>

#include "backends/cuda/attention/choosers.h"
#include "core/fail.h"
#include "core/integers.h"

namespace treadle::backend::cuda {
namespace {

int run_bytes(const AttentionSpec& spec) {
  return DecodeLayout{.row_bytes = shared_row_bytes(spec)}.run_bytes();
}

int partial_bytes(const AttentionSpec& spec, const DecodeConfig& config) {
  return config.partial_rows * partial_row_floats(spec.value_dim) * static_cast<int>(sizeof(float));
}

int fitting_blocks(const GpuInfo& gpu, int shared_bytes) {
  return gpu.shared_bytes_per_multiprocessor / (shared_bytes + GpuInfo::kReservedSharedBytes);
}

/// For `blocks` on a multiprocessor, or as many as fit.
void choose_decode_buffers(const AttentionSpec& spec, const GpuInfo& gpu, int blocks,
                           DecodeConfig& config) {
  const ForcedConfig& forced = spec.forced();
  // Enough in flight to cover the memory's latency. More would only take the place of L1, through
  // which cp.async's loads pass.
  constexpr int kRingBytes = 128 * 1024;
  const auto shared_bytes = [&](int warps, int stages) {
    return DecodeLayout{shared_row_bytes(spec), warps, stages}.bytes(partial_bytes(spec, config));
  };
  const auto fits = [&](int warps, int stages) {
    return blocks * warps * stages * run_bytes(spec) <= kRingBytes &&
           shared_bytes(warps, stages) <= gpu.shared_bytes_per_block &&
           fitting_blocks(gpu, shared_bytes(warps, stages)) >= blocks;
  };
  config.warps = 8 / blocks;
  while (config.warps > 1 && !fits(config.warps, 2)) {
    config.warps /= 2;
  }
  config.warps = forced.integer_or("warps", config.warps);
  require(config.warps >= 1 && config.warps <= 16, "warps");
  // Blocks that share a multiprocessor mostly have short splits, which a deep ring only delays.
  const int shallow_stages = shared_kv_dtype(spec) == DType::e4m3 ? 3 : 2;
  config.stages = blocks > 1 && spec.head_dim >= 64 ? shallow_stages : 4;
  while (config.stages > 1 && !fits(config.warps, config.stages)) {
    --config.stages;
  }
  config.stages = forced.integer_or("stages", config.stages);
  require(config.stages >= 1 && config.stages <= 8 &&
              shared_bytes(config.warps, config.stages) <= gpu.shared_bytes_per_block,
          "stages");
  config.shared_bytes = shared_bytes(config.warps, config.stages);
  config.blocks_per_multiprocessor = std::min(blocks, fitting_blocks(gpu, config.shared_bytes));
}

/// The partitions that fill the fewest waves of blocks well.
std::int64_t partitions_to_fill(std::int64_t groups, std::int64_t resident_blocks) {
  for (std::int64_t waves = ceil_div(groups, resident_blocks);; ++waves) {
    const std::int64_t partitions = waves * resident_blocks / groups;
    if (8 * partitions * groups >= 7 * waves * resident_blocks) {
      return partitions;
    }
  }
}

/// Slightly fewer partitions, if sequences of one length then need fewer cuts. Memory stays as
/// busy. A short call can give up more of them, since a merge is a larger part of its time.
std::int64_t partitions_in_step(std::int64_t partitions, const AttentionSpec& spec) {
  constexpr double kShortCallBytes = 48e6;
  const double bytes = static_cast<double>(spec.batch) * spec.max_kv_len * spec.kv_heads *
                       run_bytes(spec) / kRunKeys;
  const std::int64_t fewest = partitions - partitions / (bytes <= kShortCallBytes ? 5 : 12);
  for (std::int64_t fewer = partitions; fewer > 0 && fewer >= fewest; --fewer) {
    if (fewer % spec.batch == 0 || spec.batch % fewer == 0) {
      return fewer;
    }
  }
  return partitions;
}

void size_partitions(const AttentionSpec& spec, DecodeConfig& config) {
  const ForcedConfig& forced = spec.forced();
  const auto runs_in = [&](int kib) {
    return std::max(kib * 1024 / (run_bytes(spec) * config.run_keys / kRunKeys), 1);
  };
  const int runs_at_once = config.wide || spec.batch_invariant() ? 1 : config.warps;
  config.sequence_cost = forced.integer_or("sequence_cost", runs_in(32));
  config.shortest_partition = forced.integer_or("shortest_partition", runs_at_once);
  config.widest_margin = forced.integer_or("widest_margin", runs_in(64));
  config.longest_unsplit = forced.integer_or("longest_unsplit", 3 * runs_at_once);
  const auto is_sane = [](int runs) { return runs >= 0 && runs <= 1 << 16; };
  require(is_sane(config.sequence_cost) && is_sane(config.shortest_partition - 1) &&
              is_sane(config.widest_margin) && is_sane(config.longest_unsplit),
          "partitions");
}

/// A kernel of its own merges with the whole GPU, which pays once a sequence's splits are large.
void choose_merge(const AttentionSpec& spec, DecodeConfig& config) {
  constexpr std::int64_t kLargeBytes = 256 * 1024;
  const bool are_large =
      config.partitions / spec.batch * partial_bytes(spec, config) >= kLargeBytes;
  config.separate_merge =
      config.partitions > 1 && spec.forced().integer_or("separate_merge", are_large ? 1 : 0) != 0;
  if (!config.separate_merge && spec.forced().integer_or("splits", 0) <= 0) {
    config.merge_cost =
        static_cast<float>(partial_bytes(spec, config)) / static_cast<float>(run_bytes(spec));
  }
}

/// Returns the number of row groups.
std::int64_t size_row_tiles(const AttentionSpec& spec, int q_len, DecodeConfig& config) {
  const std::int64_t rows = std::int64_t{q_len} * head_ratio(spec);
  const std::int64_t groups = spec.kv_heads * ceil_div(rows, config.tile_rows);
  if (groups > kLongestSequence || spec.batch > kLongestSequence) {
    fail_unsupported("attention: {} sequences with {} row tiles each are too many for one call",
                     spec.batch, groups);
  }
  config.row_tiles = static_cast<int>(groups / spec.kv_heads);
  config.partial_rows = static_cast<int>(std::min<std::int64_t>(rows, config.tile_rows));
  return groups;
}

void choose_partitions(const AttentionSpec& spec, const GpuInfo& gpu, std::int64_t groups,
                       DecodeConfig& config) {
  const ForcedConfig& forced = spec.forced();
  std::int64_t partitions = forced.integer_or("splits", 0) * spec.batch;
  if (partitions <= 0) {
    size_partitions(spec, config);
    const std::int64_t longest_line =
        spec.batch * (ceil_div(spec.max_kv_len, config.run_keys) + config.sequence_cost);
    partitions =
        std::min(partitions_to_fill(groups, config.blocks_per_multiprocessor * gpu.multiprocessors),
                 ceil_div(longest_line - config.sequence_cost, config.shortest_partition));
    partitions =
        forced.integer_or("partitions", static_cast<int>(partitions_in_step(partitions, spec)));
  }
  config.partitions =
      static_cast<int>(std::max<std::int64_t>(std::min(partitions, kStreamCounters / groups), 1));
  config.blocks = groups * config.partitions;
}

int invariant_shared_bytes(const AttentionSpec& spec, const DecodeConfig& config) {
  const DecodeLayout layout{shared_row_bytes(spec), config.warps,
                            invariant_block_keys(spec) / kRunKeys};
  return layout.bytes(partial_bytes(spec, config)) + 2 * partial_bytes(spec, config);
}

/// Every run of a split sequence needs a slot. There are fewer than the bounds allow: on an H100,
/// for 500k keys of a model like Llama-3.1-8B.
int invariant_slots(const AttentionSpec& spec, const GpuInfo& gpu, std::int64_t groups,
                    const DecodeConfig& config) {
  constexpr std::int64_t kBytesPerMultiprocessor = 1024 * 1024;
  const std::int64_t longest_line =
      spec.batch * (ceil_div(spec.max_kv_len, config.run_keys) + 1 + config.sequence_cost);
  const std::int64_t affordable =
      kBytesPerMultiprocessor * gpu.multiprocessors / (groups * partial_bytes(spec, config));
  const int slots =
      spec.forced().integer_or("slots", static_cast<int>(std::min(longest_line, affordable)));
  require(slots >= 0, "slots");
  return slots;
}

DecodeConfig choose_invariant_decode(const AttentionSpec& spec, const GpuInfo& gpu, int q_len) {
  const ForcedConfig& forced = spec.forced();
  DecodeConfig config{.run_keys = invariant_block_keys(spec), .stages = 1};
  const std::int64_t groups = size_row_tiles(spec, q_len, config);
  const int blocks = forced.integer_or("blocks", spec.batch * groups > gpu.multiprocessors ? 2 : 1);
  require(blocks >= 1 && blocks <= 8, "blocks");
  constexpr int kBufferBytes = 128 * 1024;
  const int warp_bytes = run_bytes(spec) * config.run_keys / kRunKeys;
  config.warps = std::max(std::min(kBufferBytes / warp_bytes, 8) / blocks, 1);
  while (config.warps > 1 && (invariant_shared_bytes(spec, config) > gpu.shared_bytes_per_block ||
                              fitting_blocks(gpu, invariant_shared_bytes(spec, config)) < blocks)) {
    --config.warps;
  }
  config.warps = forced.integer_or("warps", config.warps);
  config.shared_bytes = invariant_shared_bytes(spec, config);
  require(
      config.warps >= 1 && config.warps <= 16 && config.shared_bytes <= gpu.shared_bytes_per_block,
      "warps");
  config.blocks_per_multiprocessor = std::min(blocks, fitting_blocks(gpu, config.shared_bytes));
  choose_partitions(spec, gpu, groups, config);
  config.separate_merge = config.partitions > 1;
  config.slots = config.separate_merge ? invariant_slots(spec, gpu, groups, config) : 0;
  return config;
}

/// Later GPUs have TMA too, but there these copies link a driver call that reserves much memory,
/// and maps that reach past their tensors can fault.
bool allows_bulk_copies(const AttentionSpec& spec, const GpuInfo& gpu) {
  return gpu.has_wgmma() && is_aligned(spec) && spec.dtype != DType::f32 &&
         spec.page_size % 16 == 0 && !gathers(spec) && spec.forced().text("family") != "portable";
}

/// Whether two K/V heads fill a line between them, and their queries fit one row tile.
bool can_pair_heads(const AttentionSpec& spec, int q_len) {
  const auto is_half_line = [&](int width, const HeadsLayout& layout) {
    return 2 * width == kLineBytes && layout.head_stride == width;
  };
  return spec.kv_format.dtype == DType::e4m3 && spec.kv.size() == 1 && spec.kv_heads % 2 == 0 &&
         is_half_line(spec.head_dim, spec.kv.front().k) &&
         is_half_line(spec.value_dim, spec.kv.front().v) &&
         q_len * std::int64_t{head_ratio(spec)} <= kDecodeRows / 2;
}

DecodeConfig size_decode(const AttentionSpec& spec, const GpuInfo& gpu, int q_len) {
  DecodeConfig config;
  const std::int64_t groups = size_row_tiles(spec, q_len, config);
  // A block pauses between sequences. Where it has several, a second block fills those pauses.
  const int blocks =
      spec.forced().integer_or("blocks", spec.batch * groups > gpu.multiprocessors ? 2 : 1);
  require(blocks >= 1 && blocks <= 8, "blocks");
  choose_decode_buffers(spec, gpu, blocks, config);
  choose_partitions(spec, gpu, groups, config);
  choose_merge(spec, config);
  return config;
}

}  // namespace

bool decode_fits(const AttentionSpec& spec, const GpuInfo& gpu) {
  if (spec.batch_invariant()) {
    return invariant_shared_bytes(spec, {.warps = 1, .partial_rows = kDecodeRows}) <=
           gpu.shared_bytes_per_block;
  }
  const DecodeLayout smallest{shared_row_bytes(spec), 1, 1};
  return smallest.bytes(partial_bytes(spec, {.partial_rows = kDecodeRows})) <=
         gpu.shared_bytes_per_block;
}

DecodeConfig choose_wide_decode(const AttentionSpec& spec, const GpuInfo& gpu, int q_len) {
  DecodeConfig config{.wide = choose_wide(spec, gpu),
                      .tile_rows = WideLayout::kRows,
                      .run_keys = WideLayout::kKeys,
                      .bulk_copies = true,
                      .warps = WideLayout::kWarps,
                      .blocks_per_multiprocessor = 1};
  config.stages = config.wide->stages;
  config.shared_bytes = config.wide->shared_bytes;
  choose_partitions(spec, gpu, size_row_tiles(spec, q_len, config), config);
  config.wide->reads_keys_once = config.row_tiles == 1;
  // It slows a kernel that memory limits.
  config.wide->prefetch =
      spec.forced().integer_or("prefetch",
                               config.row_tiles > 1 && config.wide->values_in_keys ? 1 : 0) != 0;
  config.separate_merge = config.partitions > 1;
  return config;
}

DecodeConfig choose_decode(const AttentionSpec& spec, const GpuInfo& gpu, int q_len) {
  if (spec.batch_invariant()) {
    return choose_invariant_decode(spec, gpu, q_len);
  }
  const ForcedConfig& forced = spec.forced();
  if (allows_bulk_copies(spec, gpu) && can_pair_heads(spec, q_len) &&
      forced.integer_or("bulk_copies", 1) != 0) {
    // A row takes a whole line of shared memory either way.
    AttentionSpec paired = spec;
    paired.kv_heads /= 2;
    DecodeConfig config = size_decode(paired, gpu, q_len);
    config.paired_heads = config.bulk_copies = true;
    return config;
  }
  DecodeConfig config = size_decode(spec, gpu, q_len);
  // TMA is slow to pad a head that does not fill its last box.
  const std::int64_t line_elements = kLineBytes / size_of(spec.kv_format.dtype);
  const bool fills_boxes =
      spec.head_dim % line_elements == 0 && spec.value_dim % line_elements == 0;
  config.bulk_copies =
      allows_bulk_copies(spec, gpu) && forced.integer_or("bulk_copies", fills_boxes ? 1 : 0) != 0;
  return config;
}

}  // namespace treadle::backend::cuda
