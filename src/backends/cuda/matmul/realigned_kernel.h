#pragma once

#include "backends/cuda/cuda_device.h"
#include "backends/cuda/matmul/realignment.h"

namespace treadle::backend::cuda {

/// Makes the copies, and then runs `product`, which was prepared for `realignment.product`.
KernelPtr with_copies_first(CudaDevice& device, const Realignment& realignment, KernelPtr product);

}  // namespace treadle::backend::cuda
