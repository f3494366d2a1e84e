#include <gmock/gmock.h>

#include "backends/cuda/quantized/config.h"
#include "gpus.h"
#include "products.h"
#include "treadle/error.h"

namespace treadle::backend::cuda {
namespace {

QuantizedConfig choose_mxfp4(std::int64_t m, std::int64_t n, std::int64_t k,
                             std::string_view force = "") {
  const QuantizedLayout layout{.format = WeightFormat::mxfp4,
                               .n = n,
                               .k = k,
                               .group_size = 32,
                               .scale_type = ScaleType::e8m0};
  const Product product = linear(m, n, k);
  const WeightPacking weight(layout);
  const Grouping grouping;
  return choose_quantized_config({{product, kH100, ForcedConfig::intern(force)}, weight, grouping});
}

// Such a block starts with 80 registers a thread, and ptxas needs 86 for a product of 112 tokens.
TEST(CudaQuantizedConfig, AProductFitsTheRegistersThatItsBlockStartsWith) {
  EXPECT_EQ(choose_mxfp4(2048, 2880, 2880, "tokens=96,warps=8,resident=2").tokens, 96);
  EXPECT_THROW(choose_mxfp4(2048, 2880, 2880, "tokens=112,warps=8,resident=2"), Error);
}

TEST(CudaQuantizedConfig, OneRowHasTheLargestTilesThatFillTheGpu) {
  EXPECT_EQ(choose_mxfp4(1, 1024, 4096).fragments, 1);
  EXPECT_EQ(choose_mxfp4(1, 4096, 14336).fragments, 2);
  EXPECT_EQ(choose_mxfp4(1, 28672, 4096).fragments, 3);
}

}  // namespace
}  // namespace treadle::backend::cuda
