#pragma once

#include "backends/cuda/cuda_device.h"
#include "backends/cuda/matmul/grouping.h"
#include "backends/experts_specs.h"

namespace treadle::backend::cuda {

/// out[rows, n] from x and each tile's expert's matrix, or the gated form with `up`.
struct GroupedProduct {
  /// kTiles holds the list of tiles, or the ids.
  enum Slot { kX, kOut, kTiles, kWeight, kBias, kUp, kUpBias };

  const ForcedConfig& forced;
  Grouping grouping;
  GroupParams groups;  ///< All that does not follow from the matrices, without addresses.
  std::int64_t rows;
  RowsLayout x;
  RowsLayout out;
  const ExpertMatrices& weight;
  const ExpertMatrices* up = nullptr;
  Activation activation = Activation::none;
  bool batch_invariant = false;
};

/// The most rows that a tile may have in a product of x with these matrices.
int most_tile_rows(const CudaDevice& device, const ForcedConfig& forced, DType x,
                   const ExpertMatrices& matrices);
/// Whether one product can take both.
bool can_be_gated(const ExpertMatrices& gate, const ExpertMatrices& up);

KernelPtr prepare_grouped_product(CudaDevice& device, const GroupedProduct& product);

}  // namespace treadle::backend::cuda
