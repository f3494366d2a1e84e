// Which kernel serves a matrix product, and how its work is cut up. Nothing here touches a device.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "backends/cuda/gpu_info.h"
#include "backends/cuda/kernels/matmul/hopper_layout.h"
#include "backends/cuda/matmul/product.h"
#include "backends/forced_config.h"

namespace treadle::backend::cuda {

enum class MatmulRoute { dot, gemv, wide_gemv, split_k, tiled };

/// Each is kernels/matmul/NAME.cu, whose contract explains the fields below that it uses.
enum class MatmulKernel { gemv_rows, gemv_columns, general, portable, hopper, hopper_wide };

/// How a kernel reads an operand [row, k].
struct OperandAccess {
  bool along_k = true;   ///< Neighbouring loads differ in k, and not in the row.
  bool aligned = false;  ///< They can take 16 bytes at a time.
};

struct MatmulConfig {
  MatmulRoute route = MatmulRoute::tiled;
  MatmulKernel kernel = MatmulKernel::general;
  OperandAccess a;
  OperandAccess b;

  int tile_m = 1;
  int tile_n = 1;  ///< Rows of weights: in the gated form, twice the tile's columns.
  int tile_k = 1;
  int stages = 1;
  int threads = 0;
  int shared_bytes = 0;  ///< Dynamic shared memory.
  /// The blocks of a cluster that lie side by side along m, along n, and that divide k.
  int cluster_m = 1;
  int cluster_n = 1;
  int cluster_k = 1;
  int prefetch = 0;  ///< As MatmulParams::prefetch.

  /// Whether sums go through the workspace to matmul_finish. Otherwise there is one split.
  bool partial = false;
  int splits = 1;
  std::int64_t split_depth = 0;

  std::int64_t row_tiles = 1;  ///< A cluster's tiles count as one.
  std::int64_t column_tiles = 1;
  std::int64_t work_items = 1;
  int band_tiles = 1;
  bool across = false;

  // The matrix-vector kernels.
  int resident_blocks = 1;  ///< On a multiprocessor; the compiler budgets registers by it.
  int vector = 1;
  int unroll = 1;
  int warps_k = 1;

  // The portable kernel.
  int warps_m = 1;
  int warps_n = 1;

  // The hopper kernel.
  bool swap_ab = false;
  bool ping_pong = false;
  bool placed = false;  ///< See gpcs.h.
  TileOutput output = TileOutput::direct;
  int store_buffers = 0;

  // The hopper_wide kernel.
  bool early_start = false;
  int box_rows = kPanelRows;

  int cluster_blocks() const { return cluster_m * cluster_n * cluster_k; }
};

/// Throws `unsupported` if what is forced cannot serve the product.
MatmulConfig choose_matmul_config(const Product& product, const GpuInfo& gpu,
                                  const ForcedConfig& forced);

/// Whether one kernel should apply the product's input norm too.
bool should_fuse_norm(const Product& product, const GpuInfo& gpu, const ForcedConfig& forced);

std::string_view to_string(MatmulRoute route);
std::string_view to_string(MatmulKernel kernel);
/// For Launch::config. Forcing it gives the same configuration again.
std::string describe(const MatmulConfig& config);

}  // namespace treadle::backend::cuda
