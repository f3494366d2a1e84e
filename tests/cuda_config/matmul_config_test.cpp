#include <fmt/format.h>
#include <gmock/gmock.h>

#include <array>
#include <random>

#include "backends/cuda/matmul/config.h"
#include "backends/cuda/matmul/gpcs.h"
#include "backends/cuda/matmul/realignment.h"
#include "gpus.h"
#include "products.h"
#include "treadle/error.h"

namespace treadle::backend::cuda {
namespace {

Product normalized(Product product) {
  product.norm_weight = VectorLayout{product.a.dtype, 16};
  return product;
}

MatmulConfig choose(const Product& product, const GpuInfo& gpu = kH100,
                    std::string_view force = "") {
  return choose_matmul_config(product, gpu, ForcedConfig::intern(force));
}

bool fuses(const Product& product, const GpuInfo& gpu = kH100, std::string_view force = "") {
  return should_fuse_norm(product, gpu, ForcedConfig::intern(force));
}

void expect_refusal(const Product& product, const GpuInfo& gpu, std::string_view force,
                    const std::string& words) {
  try {
    choose(product, gpu, force);
    ADD_FAILURE() << force << " was accepted";
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ErrorCode::unsupported);
    EXPECT_THAT(error.what(), testing::HasSubstr(words));
  }
}

TEST(CudaMatmulConfig, ShapeDecidesTheRoute) {
  for (const GpuInfo& gpu : {kH100, kA100}) {
    EXPECT_EQ(choose(linear(1, 1, 5000), gpu).route, MatmulRoute::dot);
    EXPECT_EQ(choose(linear(1, 3584, 3584), gpu).route, MatmulRoute::gemv);
    EXPECT_EQ(choose(linear(2, 3584, 3584), gpu).route, MatmulRoute::wide_gemv);
    EXPECT_EQ(choose(linear(64, 3584, 3584), gpu).route, MatmulRoute::wide_gemv);
    EXPECT_EQ(choose(linear(96, 96, 100'000), gpu).route, MatmulRoute::split_k);
    EXPECT_EQ(choose(linear(8, 128, 1'000'000), gpu).route, MatmulRoute::split_k);
    EXPECT_EQ(choose(linear(3000, 3584, 3584), gpu).route, MatmulRoute::tiled);
  }
}

TEST(CudaMatmulConfig, TypesAndLayoutDecideTheFamily) {
  Product product = linear(512, 512, 512);
  EXPECT_EQ(choose(product).kernel, MatmulKernel::hopper);
  EXPECT_EQ(choose(product, kA100).kernel, MatmulKernel::portable);
  product.a = product.a.transposed();
  EXPECT_EQ(choose(product).kernel, MatmulKernel::hopper);
  EXPECT_FALSE(choose(product).a.along_k);
  product.b.alignment = 2;
  EXPECT_EQ(choose(product).kernel, MatmulKernel::portable);
  EXPECT_TRUE(choose(product).a.aligned);
  EXPECT_FALSE(choose(product).b.aligned);
  product.a.dtype = DType::f16;
  EXPECT_EQ(choose(product).kernel, MatmulKernel::general);
}

TEST(CudaMatmulConfig, ExactF32UsesTensorCoresOnlyWhereTheirF64IsFast) {
  Product product = linear(512, 512, 512, DType::f32);
  const GpuInfo slow_f64{.has_fast_f64 = false};
  EXPECT_EQ(choose(product).kernel, MatmulKernel::hopper);
  EXPECT_EQ(choose(product, slow_f64).kernel, MatmulKernel::general);
  EXPECT_EQ(choose(product, kA100).kernel, MatmulKernel::general);
  EXPECT_EQ(choose(product, kH100, "family=portable").kernel, MatmulKernel::general);
  product.tf32 = true;
  EXPECT_EQ(choose(product, slow_f64).kernel, MatmulKernel::hopper);
  EXPECT_EQ(choose(product, kA100).kernel, MatmulKernel::portable);
  product.b = product.b.transposed();
  EXPECT_EQ(choose(product).kernel, MatmulKernel::portable);
}

TEST(CudaMatmulConfig, TensorMapsAreKeptFromWhatTheyCannotDescribe) {
  Product reversed = linear(512, 512, 512);
  reversed.b.row_stride = -512;
  Product repeated = linear(512, 512, 512);
  repeated.a.row_stride = 0;
  Product batched = linear(512, 512, 512);
  batched.batch_axes = 3;
  batched.batch_shape = {2, 2, 2, 1, 1, 1};
  for (const Product& product :
       {reversed, repeated, batched, linear(512, 512, 0), linear(128, std::int64_t{1} << 31, 8)}) {
    EXPECT_EQ(choose(product).kernel, MatmulKernel::portable);
  }
  EXPECT_GT(choose(linear(2048, 50'256, 768)).store_buffers, 0);
  EXPECT_EQ(choose(linear(2048, 50'257, 768)).store_buffers, 0);
}

TEST(CudaMatmulConfig, AMatrixIsReadAlongItsContiguousAxis) {
  Product product = linear(1, 2048, 2048);
  EXPECT_EQ(choose(product).kernel, MatmulKernel::gemv_rows);
  product.b = product.b.transposed();
  EXPECT_EQ(choose(product).kernel, MatmulKernel::gemv_columns);
  EXPECT_EQ(choose(product).vector, 8);
  EXPECT_EQ(choose(linear(1, 2048, 2047)).vector, 1);
}

TEST(CudaMatmulConfig, ASlowEpilogueOnShallowTilesIsHiddenByPingPong) {
  Product product = linear(20'000, 3072, 512);
  product.activation = Activation::gelu;
  EXPECT_TRUE(choose(product).ping_pong);
  EXPECT_FALSE(choose(linear(4096, 8192, 8192)).ping_pong);
}

TEST(CudaMatmulConfig, NeighbouringBlocksShareTheLargerOperand) {
  EXPECT_TRUE(choose(linear(4096, 768, 3072), kH100, "cluster_m=1,cluster_n=1").across);
  EXPECT_FALSE(choose(linear(768, 4096, 3072), kH100, "cluster_m=1,cluster_n=1").across);
  EXPECT_TRUE(choose(linear(768, 4096, 3072), kH100, "cluster_m=2,cluster_n=1").across);
}

TEST(CudaMatmulConfig, NoBlockOfAClusterIsWithoutRows) {
  for (const std::int64_t m : {65, 128, 192, 256}) {
    const MatmulConfig config = choose(linear(m, 128, 65'536));
    EXPECT_LT((config.cluster_m - 1) * config.tile_m, m);
  }
}

TEST(CudaMatmulConfig, TilesFitAnyNumberOfTokensClosely) {
  for (std::int64_t m = 400; m < 3000; m += 97) {
    const MatmulConfig config = choose(linear(m, 12'288, 4096));
    EXPECT_LT(config.row_tiles * config.cluster_m * config.tile_m, m * 9 / 8) << m;
  }
}

TEST(CudaMatmulConfig, ManyWavesDoNotRelyOnL2ToMergeRequests) {
  for (std::int64_t m = 260; m < 3000; m += 9) {
    for (const std::int64_t n : {17'408, 28'672}) {
      const MatmulConfig config = choose(linear(m, n, 5120));
      const int loaded_rows = config.tile_m / config.cluster_n + config.tile_n / config.cluster_m;
      // A multiprocessor advances about 80 sums while L2 serves it a row of its own.
      EXPECT_GT(config.tile_m * config.tile_n, 66 * loaded_rows) << m << ": " << describe(config);
    }
  }
}

TEST(CudaMatmulConfig, AFewDeepTilesAreSplitWithinClustersThatAllRunAtOnce) {
  const MatmulConfig config = choose(linear(100, 1024, 8192));
  EXPECT_GT(config.cluster_k, 1);
  EXPECT_FALSE(config.partial);
  EXPECT_LE(config.work_items, resident_clusters(kH100, config.cluster_blocks()));
}

TEST(CudaMatmulConfig, OnlyHopperUsesTensorMaps) {
  for (const int arch : {80, 89, 100, 120}) {
    for (const std::int64_t m : {8, 512}) {
      EXPECT_EQ(choose(linear(m, 512, 512), {.arch = arch}).kernel, MatmulKernel::portable);
    }
  }
}

Realignment realign(const Product& product, std::string_view force = "") {
  return choose_realignment(product, kH100, ForcedConfig::intern(force));
}

TEST(CudaMatmulConfig, UnalignedOperandsAreCopiedForTheFastKernel) {
  Product product = linear(2048, 1024, 1001);
  product.constant_weights = true;
  const Realignment result = realign(product);
  ASSERT_EQ(result.copies.size(), 2U);
  EXPECT_EQ(result.copies[1].byte_offset, 2048 * 1024 * 2);
  EXPECT_EQ(result.workspace_bytes, (2048 + 1024) * 1024 * 2);
  EXPECT_EQ(choose(result.product).kernel, MatmulKernel::hopper);
  // The product must wait for the copy before it loads them.
  EXPECT_FALSE(result.product.constant_weights);
}

TEST(CudaMatmulConfig, F32IsCopiedToRunAlongK) {
  Product product = linear(2048, 1024, 1024, DType::f32);
  product.b = product.b.transposed();
  EXPECT_EQ(choose(product).kernel, MatmulKernel::general);
  EXPECT_EQ(choose(realign(product).product).kernel, MatmulKernel::hopper);
  EXPECT_THAT(choose_realignment(product, kA100, ForcedConfig::intern("")).copies,
              testing::IsEmpty());
}

TEST(CudaMatmulConfig, NothingIsCopiedWhereThatCannotPay) {
  for (const Product& product :
       {linear(2048, 1024, 1000), linear(33, 33, 33), linear(1, 8192, 4097), linear(8, 50'257, 769),
        linear(100'000, 4096, 4097), linear(64, 512, 513, DType::f32)}) {
    EXPECT_THAT(realign(product).copies, testing::IsEmpty()) << product.m();
  }
  EXPECT_THAT(realign(linear(2048, 1024, 1001), "realign=0").copies, testing::IsEmpty());
}

TEST(CudaMatmulConfig, OneWaveOfWideBlocksFitsAndDoesNotShareMultiprocessors) {
  for (const std::int64_t n : {896, 1536, 2048, 3584, 4096, 5120, 8192}) {
    Product product = linear(24, n, 4096);
    product.constant_weights = true;
    const MatmulConfig config = choose(product);
    EXPECT_LE(config.work_items * config.cluster_k, kH100.multiprocessors) << n;
    EXPECT_GT(config.work_items * config.cluster_k, kH100.multiprocessors / 2) << n;
    EXPECT_GT(2 * (config.shared_bytes + GpuInfo::kReservedSharedBytes),
              kH100.shared_bytes_per_multiprocessor)
        << n;
  }
}

TEST(CudaMatmulConfig, TheNormIsFusedOnlyForFewRowsAndSafeTypes) {
  EXPECT_TRUE(fuses(normalized(linear(1, 3072, 2048, DType::f16)), kA100));
  EXPECT_TRUE(fuses(normalized(linear(32, 3072, 2048))));
  EXPECT_FALSE(fuses(normalized(linear(32, 3072, 2048, DType::f16))));
  EXPECT_FALSE(fuses(normalized(linear(32, 3072, 2048)), kA100));
  EXPECT_FALSE(fuses(normalized(linear(65, 3072, 2048))));
  EXPECT_FALSE(fuses(normalized(linear(1, 3072, 2047))));
  EXPECT_FALSE(fuses(normalized(linear(1, 3072, 2048)), kH100, "fuse_norm=0"));
  // The sum of squares needs all of k.
  EXPECT_TRUE(choose(linear(1, 4, 65'536)).partial);
  EXPECT_FALSE(choose(normalized(linear(1, 4, 65'536))).partial);
}

TEST(CudaMatmulConfig, AForcedChoiceThatCannotServeIsRefusedByName) {
  const Product product = linear(512, 512, 512);
  expect_refusal(product, kH100, "route=gemv", "gemv");
  expect_refusal(product, kH100, "route=wide_gemv", "wide_gemv");
  expect_refusal(product, kH100, "route=sideways", "sideways");
  expect_refusal(product, kA100, "family=hopper", "hopper");
  expect_refusal(product, kH100, "tile_n=100", "tile");
  expect_refusal(product, kA100, "tile_m=48", "tile_m=48");
  expect_refusal(product, kRtx3090, "tile_m=128,tile_n=128,stages=4", "stages=4");
  expect_refusal(linear(8, 512, 128), kH100, "cluster_k=2", "cluster_k=2");
}

TEST(CudaMatmulConfig, ASmoothActivationKeepsPingPongTilesUnswapped) {
  Product product = linear(16384, 3072, 768);
  product.activation = Activation::gelu_tanh;
  const std::string chosen = describe(choose(product, kH100));
  EXPECT_NE(chosen.find("tile_m=128,tile_n=192,swap_ab=0,ping_pong=1"), std::string::npos)
      << chosen;
}

Product random_product(std::mt19937& random) {
  const auto pick = [&](std::initializer_list<std::int64_t> values) {
    return values.begin()[random() % values.size()];
  };
  const auto size = [&] {
    const std::int64_t most = pick({1, 8, 64, 300, 5000, 200'000});
    return (1 + static_cast<std::int64_t>(random()) % most) * pick({1, 8, 8});
  };
  const DType dtype = pick({0, 1, 1, 1}) == 0 ? DType::f32 : DType::bf16;
  Product product = linear(size(), size(), size(), dtype);
  for (Matrix* operand : {&product.a, &product.b}) {
    if (pick({0, 0, 1}) == 1) {
      *operand = row_major(dtype, operand->columns, operand->rows).transposed();
    }
  }
  if (pick({0, 0, 1}) == 1) {
    product.up = product.b;
  } else if (pick({0, 1}) == 1) {
    product.bias = row_major(dtype, 1, product.n());
    product.beta = static_cast<float>(pick({0, 1}));
  }
  product.batch_shape[0] = pick({1, 1, 5});
  product.batch_axes = product.batch_shape[0] > 1 ? 1 : 0;
  product.tf32 = pick({0, 1}) == 1;
  product.constant_weights = pick({0, 1}) == 1;
  return product;
}

void expect_exact_cover(std::int64_t parts, std::int64_t part_size, std::int64_t size) {
  EXPECT_GE(parts * part_size, size);
  EXPECT_LT((parts - 1) * part_size, size);
}

TEST(CudaMatmulConfig, EveryChoiceCoversItsProductFitsItsGpuAndCanBeForcedAgain) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 6000 && !HasFailure(); ++trial) {
    const GpuInfo gpu = std::array{kH100, kH100, kA100, kRtx3090}[trial % 4];
    Product product = random_product(random);
    if (trial % 3 == 0 && fuses(normalized(product), gpu)) {
      product = normalized(product);
    }
    const MatmulConfig config = choose(product, gpu);
    const std::string force = fmt::format("route={},{}", to_string(config.route), describe(config));
    SCOPED_TRACE(fmt::format("{} x {} x {} on sm_{}: {}", product.m(), product.n(), product.k(),
                             gpu.arch, force));

    expect_exact_cover(config.row_tiles, config.tile_m * config.cluster_m, product.m());
    expect_exact_cover(config.column_tiles,
                       config.tile_n / product.weight_matrices() * config.cluster_n, product.n());
    EXPECT_LE(config.cluster_k, config.split_depth / config.tile_k);
    expect_exact_cover(config.splits, config.split_depth, product.k());
    EXPECT_EQ(config.split_depth % config.tile_k, 0);
    EXPECT_EQ(config.partial, config.splits > 1);
    EXPECT_EQ(config.work_items,
              config.row_tiles * config.column_tiles * config.splits * product.batches());
    EXPECT_LE(config.shared_bytes, gpu.shared_bytes_per_block);
    EXPECT_LE(config.cluster_blocks(), gpu.has_clusters() ? 8 : 1);
    EXPECT_EQ(describe(choose(product, gpu, force)), describe(config));
  }
}

}  // namespace
}  // namespace treadle::backend::cuda
