#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "backends/cuda/constants.h"
#include "backends/cuda/gpu_info.h"
#include "backends/cuda/kernels/matmul/groups.h"
#include "backends/forced_config.h"

namespace treadle::backend::cuda {

/// How a product's rows fall into tiles that each have a weight of their own. By default they do
/// not.
struct Grouping {
  /// The tiles of rows that run at one time, among which an expert's share its weights in L2.
  static constexpr int kBandTiles = 8;

  /// Tiles that suit `rows` rows spread over the experts by chance.
  static Grouping listed(std::int64_t rows, std::int64_t experts, int most_tile_rows);
  /// A tile for each of `choices`.
  static Grouping by_ids(std::int64_t choices, std::int64_t experts);

  explicit operator bool() const { return source != RowSource::plain; }
  /// Adds what kernels/matmul/groups.cuh and fragment_output.cuh need.
  void describe(Constants& constants) const;

  RowSource source = RowSource::plain;
  std::int64_t experts = 1;
  int tile_rows = 0;           ///< 1, or a multiple of 8, and from 32 to 128 of 16.
  std::int64_t row_tiles = 0;  ///< Enough for any routing.
  // What is expected, for choosing configurations.
  std::int64_t busy_experts = 1;
  std::int64_t busy_row_tiles = 0;
  bool streams = false;  ///< Whether an expert has one tile.

  std::array<std::optional<DType>, 2> biases{};
  bool shapes_gate = false;
};

/// Whether the GPU has wgmma, and no other family is forced. Throws if it is forced in vain.
bool takes_hopper(const GpuInfo& gpu, const ForcedConfig& forced);

}  // namespace treadle::backend::cuda
