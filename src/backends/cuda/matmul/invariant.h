// What keeps a product's rows independent of one another. Nothing here touches a device.
//
// Tensor cores add 16 terms of k at a time to a running sum, and give the same bits for that by
// mma and by wgmma, on either side, in a tile of any size. So tilings agree as long as none splits
// k, or all split it at the same places.
#pragma once

#include "backends/cuda/gpu_info.h"
#include "backends/cuda/matmul/product.h"
#include "backends/forced_config.h"

namespace treadle::backend::cuda {

/// `forced`, with whatever more the choosers must obey if the product is to be batch-invariant.
const ForcedConfig& choices_for_dense(const Product& product, const GpuInfo& gpu,
                                      const ForcedConfig& forced);
const ForcedConfig& choices_for_quantized(const Product& product, const GpuInfo& gpu,
                                          const ForcedConfig& forced);

}  // namespace treadle::backend::cuda
