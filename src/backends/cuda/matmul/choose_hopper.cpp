// Configurations of the Hopper kernels. The tiled kernel takes the candidate that hopper_cost.cpp
// expects to be fastest.
#include <algorithm>
#include <array>
#include <limits>
#include <optional>
#include <vector>

#include "backends/cuda/matmul/choosers.h"
#include "core/fail.h"
#include "core/integers.h"

namespace treadle::backend::cuda {
namespace {

// The kernels' layouts of shared memory.
constexpr int kPanelDepth = 64;
constexpr int kPanelRows = 64;
constexpr int kRowBytes = 128;
constexpr int kColumnStep = 16;
constexpr int kBarrierBytes = 8;
constexpr int kMathWarps = 8;
constexpr int kChunkBytes = 16 * kRowBytes;
constexpr int kMaxStages = 12;
constexpr int kMaxCluster = 8;

struct TileShape {
  int rows;
  int columns;
  bool take_turns;
};

/// Of two that tie, the earlier one wins.
const std::vector<TileShape>& tile_shapes() {
  static const std::vector<TileShape> shapes = [] {
    constexpr std::array<TileShape, 5> kWidest = {{{128, 256, false},
                                                   {256, 128, false},
                                                   {128, 192, true},
                                                   {192, 128, true},
                                                   {64, 256, true}}};
    std::vector<TileShape> all;
    for (TileShape shape : kWidest) {
      for (; shape.columns >= kPanelRows; shape.columns -= kColumnStep) {
        all.push_back(shape);
      }
    }
    return all;
  }();
  return shapes;
}

/// Whether a tensor map can describe the matrix, with its rows as the contiguous lines.
bool is_mappable(const Matrix& matrix) {
  constexpr std::int64_t kMaxSize = (std::int64_t{1} << 31) - 1024;
  constexpr std::int64_t kMaxStride = std::int64_t{1} << 38;
  const auto fits = [](std::int64_t stride) { return stride >= 0 && stride < kMaxStride; };
  return matrix.has_aligned_rows() && matrix.rows < kMaxSize && matrix.columns < kMaxSize &&
         fits(matrix.row_stride) && (matrix.row_stride > 0 || matrix.rows == 1) &&
         std::all_of(matrix.batch_strides.begin(), matrix.batch_strides.end(), fits);
}

bool is_mappable(const Matrix& operand, OperandAccess access) {
  return is_mappable(access.along_k ? operand : operand.transposed());
}

bool can_stage_output(const Product& product) {
  return product.out.dtype == product.a.dtype && is_mappable(product.out) && product.n() % 8 == 0;
}

/// Nothing if the shape cannot serve the product, or is not the forced one.
std::optional<MatmulConfig> tiled_candidate(const MatmulChoice& choice, TileShape shape,
                                            int cluster, bool split) {
  const Product& product = choice.product;
  // Beside more than 128 sums, a thread has no registers for old values.
  const bool is_crowded = shape.take_turns && shape.rows * shape.columns > 128 * 128;
  const int out_columns = shape.columns / product.weight_matrices();
  const bool has_idle_block = cluster > 1 && product.m() <= shape.rows;
  if (has_idle_block && !choice.forced.text("cluster")) {
    return std::nullopt;
  }
  // Weights that run along n come in whole panels.
  const int column_step = choice.weight_access().along_k ? kColumnStep : kPanelRows;
  if (!choice.permits("tile_m", shape.rows) || !choice.permits("tile_n", shape.columns) ||
      !choice.permits("take_turns", shape.take_turns ? 1 : 0) ||
      !choice.permits("cluster", cluster) || out_columns < kPanelRows ||
      out_columns % column_step != 0) {
    return std::nullopt;
  }
  MatmulConfig config;
  config.kernel = MatmulKernel::hopper;
  config.a = choice.a_access();
  config.b = choice.weight_access();
  config.tile_m = shape.rows;
  config.tile_n = shape.columns;
  config.tile_k = kPanelDepth;
  config.take_turns = shape.take_turns;
  config.cluster = cluster;
  config.threads = 384;
  config.a_box_rows = config.a.along_k ? shape.rows : kPanelRows;
  config.b_box_rows =
      config.b.along_k ? shape.columns / std::max(cluster, product.weight_matrices()) : kPanelRows;
  config.prefetch = choice.within("prefetch", 2, 0, kMaxStages);
  choice.cut_into_tiles(config, cluster);
  const int clusters = choice.gpu.multiprocessors / cluster;
  choice.split_depth(config, split ? choice.splits_to_fill(config, clusters, 4 * kPanelDepth) : 1);

  const bool staged = !config.partial && can_stage_output(product);
  const int stage_bytes = (shape.rows + shape.columns) * kRowBytes + 2 * kBarrierBytes;
  const int buffer_bytes = staged ? kMathWarps * kChunkBytes : 0;
  const auto bias_bytes = static_cast<int>(round_up(out_columns, kPanelRows) * 4);
  const int other_bytes = kMathWarps * (kBarrierBytes + (staged && product.bias ? bias_bytes : 0));
  const int room = choice.gpu.shared_bytes_per_block - other_bytes - buffer_bytes;
  const int most_stages = std::min(room / stage_bytes, kMaxStages);
  config.stages = choice.forced.integer_or("stages", most_stages);
  if (config.stages < 2 || config.stages > most_stages ||
      (is_crowded && (!staged || product.beta != 0.0F))) {
    return std::nullopt;
  }
  if (staged) {
    config.store_buffers = room - config.stages * stage_bytes >= buffer_bytes ? 2 : 1;
  }
  config.shared_bytes =
      config.stages * stage_bytes + config.store_buffers * buffer_bytes + other_bytes;
  return config;
}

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
  const int slabs = config.tile_k / kPanelDepth;
  const int ring_bytes = slabs * (config.tile_m + config.tile_n) * kRowBytes;
  const int stage_bytes =
      ring_bytes + (product.norm_weight ? slabs * kRowBytes : 0) + 3 * kBarrierBytes;
  const int pass_tokens = 512 * product.weight_matrices() / config.tile_n;
  const auto inbox_tokens = static_cast<int>(round_up(config.tile_m, pass_tokens * config.cluster));
  const int other_bytes = (config.cluster > 1 ? inbox_tokens * config.tile_n * 4 : 0) +
                          (product.norm_weight ? config.cluster * config.tile_m * 4 : 0) +
                          kBarrierBytes;
  const int most_stages = (choice.gpu.shared_bytes_per_block - other_bytes) / stage_bytes;
  const std::int64_t wanted = ceil_div(weight_bytes, slabs * config.tile_n * kRowBytes);
  config.stages =
      choice.within("stages", std::min(wanted, block_steps), 2, std::min(most_stages, kMaxStages));
  config.shared_bytes = config.stages * stage_bytes + other_bytes;
}

}  // namespace

bool hopper_can_serve(const MatmulChoice& choice) {
  const Product& product = choice.product;
  const OperandAccess weights = choice.weight_access();
  const double tiles = static_cast<double>(product.batches()) *
                       static_cast<double>(ceil_div(product.m(), kPanelRows)) *
                       static_cast<double>(ceil_div(product.n(), kPanelRows));
  return choice.gpu.has_wgmma() && product.a.dtype == product.b.dtype &&
         product.a.dtype != DType::f32 && product.k() > 0 && product.batch_axes <= 2 &&
         tiles * kMaxCluster < std::numeric_limits<int>::max() &&
         is_mappable(product.a, choice.a_access()) && is_mappable(product.b, weights) &&
         (!product.up || is_mappable(*product.up, weights));
}

MatmulConfig choose_hopper(const MatmulChoice& choice) {
  std::optional<MatmulConfig> best;
  double best_cycles = std::numeric_limits<double>::infinity();
  for (const TileShape shape : tile_shapes()) {
    for (const int cluster : {1, 2}) {
      for (const bool split : {false, true}) {
        const std::optional<MatmulConfig> config = tiled_candidate(choice, shape, cluster, split);
        const double cycles = config ? expected_hopper_cycles(choice, *config) : best_cycles;
        if (cycles < best_cycles) {
          best = config;
          best_cycles = cycles;
        }
      }
    }
  }
  if (!best) {
    fail_unsupported("matmul: the forced tile, cluster and stages cannot serve this product");
  }
  return *best;
}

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

  const std::int64_t steps = ceil_div(product.k(), config.tile_k);
  config.cluster = choice.within("cluster", wide_cluster(choice, config), 1,
                                 std::min<std::int64_t>(steps, kMaxCluster));
  config.split_depth = steps * config.tile_k;
  const std::int64_t block_steps = ceil_div(steps, config.cluster);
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
