#include "backends/cuda/matmul/grouping.h"

#include <algorithm>
#include <cmath>

#include "core/fail.h"
#include "core/integers.h"

namespace treadle::backend::cuda {

Grouping Grouping::listed(std::int64_t rows, std::int64_t experts, int most_tile_rows) {
  const double mean = static_cast<double>(rows) / static_cast<double>(experts);
  // All but a few experts stay within two standard deviations.
  const std::int64_t usual =
      std::min(rows, static_cast<std::int64_t>(mean + 2 * std::sqrt(mean)) + 1);
  const std::int64_t parts = ceil_div(usual, most_tile_rows);
  const std::int64_t part = ceil_div(usual, parts);
  const auto tile_rows = static_cast<int>(round_up(part, part <= 32 || part > 128 ? 8 : 16));
  const std::int64_t row_tiles = rows / tile_rows + std::min(experts, rows);
  const auto busy_experts =
      static_cast<std::int64_t>(std::ceil(static_cast<double>(experts) * -std::expm1(-mean)));
  return {.source = RowSource::listed,
          .experts = experts,
          .tile_rows = tile_rows,
          .row_tiles = row_tiles,
          .busy_experts = busy_experts,
          .busy_row_tiles = std::min(row_tiles, busy_experts * parts),
          .streams = parts == 1};
}

Grouping Grouping::by_ids(std::int64_t choices, std::int64_t experts) {
  return {.source = RowSource::ids,
          .experts = experts,
          .tile_rows = 1,
          .row_tiles = choices,
          .busy_experts = choices,
          .busy_row_tiles = choices,
          .streams = true};
}

void Grouping::describe(Constants& constants) const {
  constants.set("kRowSource", static_cast<int>(source))
      .set("kHasExpertBias", biases[0].has_value())
      .set("kHasUpBias", biases[1].has_value())
      .set("ExpertBias", biases[0].value_or(DType::f32))
      .set("UpBias", biases[1].value_or(DType::f32))
      .set("kShapesGate", shapes_gate);
}

bool takes_hopper(const GpuInfo& gpu, const ForcedConfig& forced) {
  const std::optional<std::string_view> family = forced.text("family");
  if (family == "hopper" && !gpu.has_wgmma()) {
    fail_unsupported("matmul: the forced family hopper needs sm_90");
  }
  return gpu.has_wgmma() && family.value_or("hopper") == "hopper";
}

}  // namespace treadle::backend::cuda
