#include "backends/cuda/matmul/invariant.h"

#include <algorithm>

#include "backends/cuda/matmul/choosers.h"
#include "backends/cuda/matmul/grouping.h"
#include "core/fail.h"
#include "core/integers.h"

namespace treadle::backend::cuda {
namespace {

/// Without splits, few rows fill the GPU only if blocks take fewer weights than a panel holds.
std::string thin_tiles(const Product& product, const GpuInfo& gpu, const ForcedConfig& forced) {
  constexpr std::int64_t kFewestRows = 16;
  const std::int64_t blocks = std::max<std::int64_t>(gpu.multiprocessors / product.batches(), 1);
  const std::int64_t rows = std::max(round_up(ceil_div(product.n(), blocks), 8), kFewestRows);
  if (rows >= kPanelRows || product.up || !product.b.runs_along_rows() || forced.text("tile_n")) {
    return {};
  }
  // Longer steps make up for their fewer bytes.
  return fmt::format(",box_rows={},tile_k={}",
                     forced.integer_or("box_rows", static_cast<int>(rows)),
                     forced.integer_or("tile_k", 256));
}

}  // namespace

const ForcedConfig& invariant_dense_choices(const Product& product, const GpuInfo& gpu,
                                            const ForcedConfig& forced) {
  const std::string_view route =
      forced.text("route").value_or(product.m() <= kWideRows ? "wide_gemv" : "tiled");
  if (route != "wide_gemv" && route != "tiled") {
    fail_unsupported("matmul: the forced route {} cannot keep batch_invariant", route);
  }
  std::string pinned = fmt::format("route={},splits=1,cluster_k=1", route);
  if (product.a.dtype == DType::f32 || product.a.dtype != product.b.dtype) {
    // Only some layouts could go to the f64 tensor cores, and one row's layout may suit them.
    pinned += ",family=general";
  } else if (route == "wide_gemv" && gpu.has_wgmma()) {
    pinned += thin_tiles(product, gpu, forced);
  }
  return forced.with(pinned);
}

const ForcedConfig& invariant_quantized_choices(const Product& product, const GpuInfo& gpu,
                                                const ForcedConfig& forced) {
  constexpr std::int64_t kLeastSplitDepth = 1024;
  const std::int64_t panels = ceil_div(product.n(), kPanelRows) * product.weight_matrices();
  const bool splits = takes_hopper(gpu, forced) && panels <= gpu.multiprocessors &&
                      product.k() >= 2 * kLeastSplitDepth;
  return forced.with(
      fmt::format("route=tiled,splits={}", forced.integer_or("splits", splits ? 2 : 1)));
}

}  // namespace treadle::backend::cuda
