// The choice of kernel, and the configurations of the two that run on any GPU.
#include "backends/cuda/quantized/config.h"

#include <algorithm>
#include <array>
#include <bit>

#include "core/fail.h"

namespace treadle::backend::cuda {
namespace {

/// The kernels count x's columns, and the bytes of a strip's headers, in 32 bits.
constexpr std::int64_t kMaxDepth = 1 << 28;

/// The skinny kernel has its tiles of rows along the grid's second axis.
constexpr std::int64_t kMaxRowTiles = 65535;

/// The most rows that the skinny kernel takes by choice, with and without the Hopper kernel.
constexpr std::int64_t kSkinnyRowsOnHopper = 8;
constexpr std::int64_t kSkinnyRows = 48;

/// Fragments share the cost of x, so tiles grow while every multiprocessor has one. Smaller ones
/// win when a product is timed alone, since the next one's blocks fit beside them, but lose in a
/// model.
int skinny_fragments(const QuantizedChoice& choice, int tokens) {
  const std::int64_t share =
      ceil_div(choice.fragments() * choice.busy_row_tiles(tokens), choice.gpu.multiprocessors);
  if (choice.grouping.source == RowSource::ids) {
    // Its loads cannot start early, so each tile's latency counts.
    return static_cast<int>(std::min<std::int64_t>(share, 4));
  }
  const int most = choice.weight.step.code_bits > 4 || tokens > 8 ? 2 : 3;
  return static_cast<int>(std::min<std::int64_t>(share, most));
}

QuantizedConfig choose_skinny(const QuantizedChoice& choice) {
  constexpr int kMaxTokens = 16;
  constexpr int kMaxWarps = 16;
  constexpr int kMaxRing = 16;
  QuantizedConfig config{.kernel = QuantizedKernel::skinny};
  const auto rows =
      static_cast<unsigned>(choice.grouping ? choice.grouping.tile_rows
                                            : std::min<std::int64_t>(choice.rows(), kMaxTokens));
  config.tokens = static_cast<int>(std::bit_ceil(rows));
  config.row_tiles = choice.row_tiles(config.tokens);
  if (config.row_tiles > kMaxRowTiles) {
    fail_unsupported("matmul: the forced route gemv cannot serve {} rows", choice.rows());
  }
  const std::int64_t most_warps = config.tokens > 8 ? kMaxWarps / 2 : kMaxWarps;
  config.warps =
      choice.within("warps", ceil_div(choice.steps(), ceil_div(choice.steps(), most_warps)), 1,
                    std::min<std::int64_t>(choice.steps(), kMaxWarps));
  const int fitting_fragments =
      shared_bytes_for(choice.gpu, 1) / (2 * kMaxWarps * choice.stage(1).bytes());
  config.fragments = choice.within(
      "fragments", std::min(skinny_fragments(choice, config.tokens), fitting_fragments), 1, 4);
  config.column_tiles = ceil_div(choice.fragments(), config.fragments);

  const int own_blocks = choice.within("blocks", most_warps / config.warps, 1, 8);
  const std::int64_t blocks = std::int64_t{own_blocks} * choice.gpu.multiprocessors;
  const std::int64_t busy_tiles = choice.busy_row_tiles(config.tokens);
  // Many tiles of rows cannot share the GPU evenly in one wave, and so take several.
  config.workers =
      std::min(config.column_tiles,
               blocks >= 4 * busy_tiles ? blocks / busy_tiles : ceil_div(4 * blocks, busy_tiles));
  SkinnyLayout layout{choice.stage(config.fragments), config.tokens, config.warps, kMaxRing};
  const auto stages_for = [&](int resident_blocks) {
    return (shared_bytes_for(choice.gpu, resident_blocks) / config.warps - layout.ring_offset()) /
           layout.weights.bytes();
  };
  // Half of a multiprocessor is left to the next kernel, if that can start early.
  const int shared_blocks = (choice.gpu.has_clusters() ? 2 : 1) * own_blocks;
  const int registers = 65536 / (shared_blocks * config.threads());
  const bool shares =
      stages_for(shared_blocks) >= 2 && registers >= 32 + 24 * config.fragments + 2 * config.tokens;
  config.resident_blocks = choice.within("resident", shares ? shared_blocks : own_blocks, 1,
                                         choice.gpu.threads_per_multiprocessor / config.threads());
  const std::int64_t warp_steps =
      ceil_div(config.column_tiles, config.workers) * ceil_div(choice.steps(), config.warps);
  config.stages = choice.within(
      "stages", std::min<std::int64_t>({stages_for(config.resident_blocks), warp_steps}), 1,
      std::min(stages_for(1), kMaxRing));
  layout.stages = config.stages;
  config.shared_bytes = layout.bytes();
  return config;
}

QuantizedConfig choose_portable_tiles(const QuantizedChoice& choice) {
  QuantizedConfig config{.kernel = QuantizedKernel::portable};
  config.tokens = (choice.grouping ? choice.grouping.tile_rows : choice.rows()) <= 32 ? 32 : 64;
  config.row_tiles = choice.row_tiles(config.tokens);
  config.warps = choice.one_of("warps", 4, {4, 8});
  const bool is_large = config.row_tiles * choice.fragments() >=
                        std::int64_t{2} * config.warps * choice.gpu.multiprocessors;
  config.fragments = choice.within("fragments", is_large ? 2 : 1, 1, 2);
  config.column_tiles = ceil_div(choice.fragments(), config.warps * config.fragments);
  config.band_tiles = 16;
  config.workers = config.row_tiles * config.column_tiles;

  QuantizedPortableLayout layout{choice.stage(config.fragments), config.tokens, config.warps, 0};
  config.stages =
      choice.within("stages", std::min(shared_bytes_for(choice.gpu, 2) / layout.stage_bytes(), 4),
                    2, shared_bytes_for(choice.gpu, 1) / layout.stage_bytes());
  layout.stages = config.stages;
  config.shared_bytes = layout.bytes();
  return config;
}

}  // namespace

QuantizedKernel choose_quantized_kernel(const QuantizedChoice& choice) {
  // TMA's coordinates and the kernel's work items have 32 bits.
  const bool is_hopper = takes_hopper(choice.gpu, choice.forced) && choice.rows() < 1 << 30;
  if (const Grouping& grouping = choice.grouping) {
    if (grouping.source == RowSource::ids ||
        (!is_hopper && !choice.product.batch_invariant && grouping.tile_rows <= 16 &&
         grouping.row_tiles <= kMaxRowTiles)) {
      return QuantizedKernel::skinny;
    }
    return is_hopper ? QuantizedKernel::hopper : QuantizedKernel::portable;
  }
  const std::optional<std::string_view> route = choice.forced.text("route");
  if (route ? route == "gemv" : choice.rows() <= (is_hopper ? kSkinnyRowsOnHopper : kSkinnyRows)) {
    return QuantizedKernel::skinny;
  }
  return is_hopper ? QuantizedKernel::hopper : QuantizedKernel::portable;
}

QuantizedConfig choose_quantized_config(const QuantizedChoice& choice) {
  if (choice.product.k() > kMaxDepth) {
    fail_unsupported("matmul: on CUDA, a quantised weight has at most {} columns, not {}",
                     kMaxDepth, choice.product.k());
  }
  const QuantizedKernel kernel = choose_quantized_kernel(choice);
  QuantizedConfig config = kernel == QuantizedKernel::skinny     ? choose_skinny(choice)
                           : kernel == QuantizedKernel::portable ? choose_portable_tiles(choice)
                                                                 : choose_quantized_hopper(choice);
  const int has_tma = kernel != QuantizedKernel::portable && choice.gpu.has_clusters() ? 1 : 0;
  config.mapped =
      kernel == QuantizedKernel::hopper || choice.one_of("mapped", has_tma, {0, has_tma}) == 1;
  const bool has_one_tile = choice.grouping ? choice.grouping.streams : config.row_tiles == 1;
  config.streams = has_one_tile && choice.planes() == 1;
  return config;
}

std::string_view to_string(QuantizedKernel kernel) {
  constexpr std::array<std::string_view, 3> kNames = {"skinny", "portable", "hopper"};
  return kNames.at(static_cast<std::size_t>(kernel));
}

std::string_view route_of(QuantizedKernel kernel) {
  return kernel == QuantizedKernel::skinny ? "gemv" : "tiled";
}

std::string describe(const QuantizedConfig& config) {
  const std::string common = fmt::format("tokens={},warps={},stages={},resident={}", config.tokens,
                                         config.warps, config.stages, config.resident_blocks);
  if (config.kernel != QuantizedKernel::hopper) {
    return fmt::format("family=portable,{},fragments={},mapped={:d}", common, config.fragments,
                       config.mapped);
  }
  return fmt::format("family=hopper,{},splits={},shares={:d},turns={:d},round={}", common,
                     config.splits, config.shares, config.takes_turns, config.round_slices);
}

}  // namespace treadle::backend::cuda
