// Which operands of a product are first copied into a layout that its kernels read at full speed.
// Nothing here touches a device.
#pragma once

#include <cstdint>
#include <vector>

#include "backends/cuda/gpu_info.h"
#include "backends/cuda/matmul/product.h"
#include "backends/forced_config.h"

namespace treadle::backend::cuda {

/// A copy of one operand into the workspace.
struct OperandCopy {
  MatmulSpec::Slot slot;
  Dims shape;
  StridedLayout source;
  StridedLayout target;
  std::int64_t byte_offset;
};

struct Realignment {
  Product product;  ///< With the copies in place of their sources.
  std::vector<OperandCopy> copies;
  std::int64_t workspace_bytes = 0;
};

/// A forced `realign` of 0 forbids copies, and one of 1 makes them at any size.
Realignment choose_realignment(const Product& product, const GpuInfo& gpu,
                               const ForcedConfig& forced);

}  // namespace treadle::backend::cuda
