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

/// `forced`, with what the choosers must also obey for a batch-invariant product.
const ForcedConfig& invariant_dense_choices(const Product& product, const GpuInfo& gpu,
                                            const ForcedConfig& forced);
const ForcedConfig& invariant_quantized_choices(const Product& product, const GpuInfo& gpu,
                                                const ForcedConfig& forced);

}  // namespace treadle::backend::cuda
