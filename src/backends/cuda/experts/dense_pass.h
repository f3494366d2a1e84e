#pragma once

#include <array>
#include <optional>
#include <string>

#include "backends/cuda/cuda_device.h"
#include "backends/cuda/kernels/experts/params.h"
#include "backends/cuda/launcher.h"
#include "backends/cuda/matmul/grouping.h"
#include "backends/cuda/matmul/product.h"
#include "backends/cuda/tensor_map.h"

namespace treadle::backend::cuda {

/// The launch of a grouped product with dense weights. The first batch stride of each matrix of
/// weights leads from one expert to the next.
class DensePass {
 public:
  DensePass(CudaDevice& device, const Product& product, const ForcedConfig& forced,
            const Grouping& grouping);

  Launch describe() const;
  /// `given` has the addresses of the operands.
  void launch(Launcher& launcher, const MatmulParams& given, const GroupParams& groups) const;

 private:
  void prepare_tensor_maps(const Product& product, const Grouping& grouping, int tile_rows,
                           int box_tokens);

  MatmulParams params_;
  int matrices_;
  const Function* function_ = nullptr;
  LaunchShape shape_;
  std::string config_;
  std::optional<TensorMapLayout> x_map_;
  std::array<TensorMapLayout, 2> weight_maps_;
};

}  // namespace treadle::backend::cuda
