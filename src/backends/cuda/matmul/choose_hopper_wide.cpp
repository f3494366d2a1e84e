// Configurations of the Hopper kernel for few rows.
#include <algorithm>

#include "backends/cuda/matmul/choosers.h"
#include "core/integers.h"

namespace treadle::backend::cuda {
namespace {

constexpr int kPanelDepth = kRowBytes / 2;

/// The most blocks to a tile with which all tiles still run at once, one block to a multiprocessor.
/// A cluster must lie in one group of multiprocessors, so large ones leave some over.
std::int64_t wide_cluster(const MatmulChoice& choice, const MatmulConfig& config) {
  constexpr int kLeastDepth = 256;
  const int all = choice.gpu.multiprocessors;
  return std::max(std::min<std::int64_t>(choice.splits_to_fill(config, all, kLeastDepth), 2),
                  choice.splits_to_fill(config, all * 3 / 4, kLeastDepth));
}

/// Sets the stages, which should hold `weight_bytes` between them, and the shared memory.
void size_wide_ring(const MatmulChoice& choice, MatmulConfig& config, int weight_bytes,
                    std::int64_t block_steps) {
  const Product& product = choice.product;
  WideProductLayout layout{.tile_m = config.tile_m,
                           .tile_n = config.tile_n,
                           .slabs = config.tile_k / kPanelDepth,
                           .stages = kMaxStages,
                           .splits = config.cluster_k,
                           .weight_matrices = product.weight_matrices(),
                           .has_norm = product.norm_weight.has_value(),
                           .box_rows = config.box_rows};
  while (layout.bytes() > choice.gpu.shared_bytes_per_block) {
    --layout.stages;
  }
  const std::int64_t wanted =
      ceil_div(weight_bytes, layout.slabs * layout.weight_rows() * kRowBytes);
  layout.stages = choice.within("stages", std::min(wanted, block_steps), 2, layout.stages);
  config.stages = layout.stages;
  config.shared_bytes = layout.bytes();
}

}  // namespace

/// Memory serves multiprocessors evenly, but a kernel that starts early is not placed evenly on
/// them. So blocks are either many and small, or each asks for more than half of the shared memory
/// and has its multiprocessor to itself.
MatmulConfig choose_hopper_wide(const MatmulChoice& choice) {
  const Product& product = choice.product;
  const GpuInfo& gpu = choice.gpu;
  MatmulConfig config;
  config.kernel = MatmulKernel::hopper_wide;
  config.b = choice.weight_access();
  config.threads = product.norm_weight ? 288 : 160;
  config.a = choice.a_access();
  const std::int64_t fewest_tokens = config.a.along_k ? product.m() : kPanelRows;
  const int tokens = choice.within("tile_m", fewest_tokens, fewest_tokens, kWideRows);
  config.tile_m = tokens <= 8 ? 8 : static_cast<int>(round_up(tokens, 16));
  const std::int64_t panels = ceil_div(product.n(), kPanelRows) * product.batches();
  const bool are_many = panels > (product.up ? 4 : 2) * gpu.multiprocessors;
  // L2 is slow to serve lines of half a sector, so fewer blocks should ask for them.
  const bool has_thin_lines = !config.a.along_k && product.m() <= 8;
  const bool is_tall = product.up || has_thin_lines || (panels > gpu.multiprocessors && !are_many);
  config.tile_n = choice.one_of("tile_n", is_tall ? 128 : 64, {product.up ? 128 : 64, 128});
  config.tile_k = choice.one_of("tile_k", 128, {64, 128, 256});
  choice.cut_into_tiles(config);
  config.box_rows = config.tile_n == kPanelRows && config.b.along_k
                        ? choice.one_of("box_rows", kPanelRows, {16, 24, 32, 40, 48, 56, 64})
                        : kPanelRows;
  if (config.box_rows < kPanelRows) {
    config.column_tiles = ceil_div(product.n(), config.box_rows);
    config.work_items = config.column_tiles * product.batches();
  }

  const std::int64_t steps = ceil_div(product.k(), config.tile_k);
  config.cluster_k = choice.within("cluster_k", wide_cluster(choice, config), 1,
                                   std::min<std::int64_t>(steps, kMaxCluster));
  config.split_depth = steps * config.tile_k;
  const std::int64_t block_steps = ceil_div(steps, config.cluster_k);
  // Deeper rings only lengthen memory's queues, unless they can be filled ahead of time.
  const bool is_deep = product.constant_weights || is_tall;
  size_wide_ring(choice, config, (are_many ? 32 : (is_deep ? 80 : 64)) * 1024, block_steps);
  config.prefetch = choice.within("prefetch", 2, 0, kMaxStages);

  // A brief block gains more by starting beside the previous kernel's than it can lose.
  const bool is_brief =
      !product.constant_weights && block_steps * config.tile_k * config.tile_n <= 128 * 1024;
  const bool is_alone = choice.within("alone", are_many || is_brief ? 0 : 1, 0, 1) == 1;
  if (is_alone) {
    config.shared_bytes = std::max(config.shared_bytes, gpu.shared_bytes_per_multiprocessor / 2);
  }
  config.early_start = choice.within("early_start", is_alone ? 1 : 0, 0, 1) == 1;
  return config;
}

}  // namespace treadle::backend::cuda
