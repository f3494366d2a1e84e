// A model of the Hopper tiled kernel's time, in clock cycles. Its coefficients are fitted so that
// it ranks tilings well on an H100; they are not the hardware's limits.
#include <algorithm>

#include "backends/cuda/matmul/choosers.h"
#include "core/integers.h"

namespace treadle::backend::cuda {
namespace {

/// What a step takes from each row of an operand.
constexpr double kStepBytes = 128.0;
constexpr int kSlabRows = 64;

// What one multiprocessor does in a cycle, while all the others do the same.
constexpr double kMultiplyAdds = 1890.0;
constexpr double kSharedBytes = 197.0;     // Through shared memory.
constexpr double kLoadedBytes = 73.0;      // From L2.
constexpr double kMulticastBytes = 283.0;  // The same, shared by a cluster.
constexpr double kReceivedBytes = 158.0;   // The same, if the others do not load.
constexpr double kStoredBytes = 19.7;      // To L2.
constexpr double kPartialBytes = 8.0;      // To L2 and back.
constexpr double kMemoryBytes = 13.3;      // From device memory.

constexpr double kStepCycles = 66.0;
/// More for each step of a tile with one slab, which has no second product to hide its waits
/// behind.
constexpr double kLoneSlabCycles = 63.0;
constexpr double kTileCycles = 254.0;
constexpr double kClusterCycles = 34.0;
/// A second kernel's start and end.
constexpr double kFinishCycles = 5050.0;

/// The longer of two things that overlap, which they never quite do.
double overlapped(double first, double second, double friction) {
  return std::max(first, second) + friction * std::min(first, second);
}

/// What one row costs to load, in bytes. Lines that start within a sector of L2 cost much more.
double loaded_bytes(const Matrix& operand, OperandAccess access) {
  const std::int64_t stride = access.along_k ? operand.row_stride : operand.column_stride;
  return kStepBytes * (stride * size_of(operand.dtype) % 32 == 0 ? 1.0 : 2.2);
}

/// `busy` is the share of the multiprocessors that have a block.
double step_cycles(const Product& product, const MatmulConfig& config, double busy) {
  const double rows = config.tile_m;
  const double columns = config.tile_n;
  const double shared_rows = rows / kSlabRows * (kSlabRows + columns) + rows + columns;
  const double multiplying = std::max(rows * columns * config.tile_k / kMultiplyAdds,
                                      shared_rows * kStepBytes / kSharedBytes);

  const auto m = static_cast<double>(product.m());
  const double mean_rows = m / static_cast<double>(config.row_tiles * config.cluster);
  const double mean_columns = static_cast<double>(product.n() * product.weight_matrices()) /
                              static_cast<double>(config.column_tiles);
  const double a_bytes = loaded_bytes(product.a, config.a);
  const double weight_bytes = loaded_bytes(product.b, config.b);
  const double weight_rate = config.cluster > 1 ? kMulticastBytes : kLoadedBytes;
  const double loading = std::max(
      busy * (mean_rows * a_bytes / kLoadedBytes + mean_columns * weight_bytes / weight_rate),
      (std::min(rows, m) * a_bytes + columns * weight_bytes) / kReceivedBytes);
  return overlapped(multiplying, loading, 0.19) + kStepCycles +
         (config.tile_m == kSlabRows ? kLoneSlabCycles : 0.0);
}

/// For one element of the result.
double epilogue_cycles(const Product& product, const MatmulConfig& config) {
  const bool in_pairs = product.n() % 2 == 0 && (config.partial || product.out.column_stride == 1);
  const double store = config.store_buffers > 0 ? 0.019 : (in_pairs ? 0.131 : 0.9);
  if (config.partial) {
    return store;
  }
  const bool is_smooth =
      product.activation != Activation::none && product.activation != Activation::relu;
  return store + (is_smooth ? 0.09 : 0.0) + (product.bias ? 0.01 : 0.0) +
         (product.beta != 0.0F ? 0.01 : 0.0);
}

}  // namespace

double expected_hopper_cycles(const MatmulChoice& choice, const MatmulConfig& config) {
  const Product& product = choice.product;
  const double all = choice.gpu.multiprocessors;
  const std::int64_t waves =
      ceil_div(config.work_items, choice.gpu.multiprocessors / config.cluster);
  const double busy =
      static_cast<double>(ceil_div(config.work_items, waves) * config.cluster) / all;

  const double main_loop =
      step_cycles(product, config, busy) * static_cast<double>(config.split_depth) / config.tile_k;
  const double outputs = 1.0 * config.tile_m * config.tile_n / product.weight_matrices();
  const double epilogue = outputs * epilogue_cycles(product, config) + kTileCycles;
  const double tile =
      config.take_turns ? overlapped(main_loop, epilogue, 0.26) : main_loop + epilogue;
  const double tail = (config.take_turns ? epilogue : 0.0) + outputs * busy / kStoredBytes;

  const auto batches = static_cast<double>(product.batches());
  const auto weight_rows = static_cast<double>(product.n() * product.weight_matrices());
  const auto m = static_cast<double>(product.m());
  const double operand_bytes = 2 * batches * (m + weight_rows) * static_cast<double>(product.k());
  const double partial_bytes = 4 * batches * m * weight_rows * config.splits;
  // Blocks that each ask for the same weights do not reach memory's rate.
  const double reading = operand_bytes / (all * kMemoryBytes) * (config.cluster > 1 ? 1.0 : 1.07);
  return overlapped(static_cast<double>(waves) * tile, reading, 0.14) + tail +
         (config.cluster > 1 ? kClusterCycles : 0.0) +
         (config.partial ? kFinishCycles + partial_bytes / (all * kPartialBytes) : 0.0);
}

}  // namespace treadle::backend::cuda
