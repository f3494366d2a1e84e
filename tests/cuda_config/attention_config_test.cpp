#include <gmock/gmock.h>

#include <random>

#include "backends/cuda/attention/config.h"
#include "backends/cuda/attention/run_map.h"
#include "gpus.h"
#include "ops/checks.h"
#include "treadle/experimental.h"

namespace treadle::backend::cuda {
namespace {

using Keys = AttentionSpec::Keys;

HeadsLayout contiguous(std::int64_t tokens, int heads, int head_dim) {
  return {tokens * heads * head_dim, tokens == 1 ? 0 : heads * head_dim, heads == 1 ? 0 : head_dim,
          16};
}

AttentionSpec dense(std::int64_t batch, std::int64_t q_len, std::int64_t kv_len, int heads = 32,
                    int kv_heads = 8, int head_dim = 128) {
  auto spec = ops::SpecFactory::make<AttentionSpec>();
  spec.dtype = DType::bf16;
  spec.batch = batch;
  spec.heads = heads;
  spec.kv_heads = kv_heads;
  spec.head_dim = spec.value_dim = head_dim;
  spec.kv_format.dtype = spec.dtype;
  spec.q_tokens = batch * q_len;
  spec.max_q_len = q_len;
  spec.max_kv_len = kv_len;
  spec.q = spec.out = contiguous(q_len, heads, head_dim);
  const HeadsLayout keys = contiguous(kv_len, kv_heads, head_dim);
  spec.kv = {{.k = keys, .v = keys}};
  return spec;
}

AttentionSpec paged(AttentionSpec spec, std::int64_t page_size, std::size_t pools = 1) {
  spec.keys = Keys::paged;
  spec.page_size = page_size;
  const HeadsLayout pool = contiguous(page_size, spec.kv_heads, spec.head_dim);
  spec.kv.assign(pools, {.pages = 1000, .k = pool, .v = pool});
  return spec;
}

AttentionSpec encoder(std::int64_t batch, std::int64_t length, int head_dim = 64) {
  AttentionSpec spec = dense(batch, length, length, 12, 12, head_dim);
  spec.rotation = {.dim = head_dim};
  spec.rotary_frequencies.assign(head_dim / 2, 1.0F);
  return spec;
}

TEST(CudaAttentionConfig, RowsAndHardwareDecideTheKernel) {
  const AttentionConfig step = choose_config(paged(dense(16, 4, 4096), 16), kH100);
  EXPECT_TRUE(step.decode && !step.hopper && !step.portable);

  AttentionSpec prefill = dense(2, 1000, 1000);
  EXPECT_TRUE(choose_config(prefill, kH100).hopper);
  EXPECT_FALSE(choose_config(prefill, kH100).decode);
  EXPECT_TRUE(choose_config(prefill, kA100).portable);
  prefill.q.alignment = 2;
  EXPECT_TRUE(choose_config(prefill, kH100).portable);
}

TEST(CudaAttentionConfig, AMixedBatchIsSharedBetweenTwoKernels) {
  AttentionSpec spec = paged(dense(8, 512, 4096), 64);
  spec.packed_queries = true;
  spec.q_tokens = 512;
  const AttentionConfig config = choose_config(spec, kH100);
  EXPECT_TRUE(config.decode && config.hopper);
  EXPECT_EQ(config.decode_q_len, 4);
}

TEST(CudaAttentionConfig, FewTilesOnLongKeysFillTheGpu) {
  const HopperConfig chunk = *choose_config(paged(dense(1, 100, 20000), 16), kH100).hopper;
  EXPECT_GT(chunk.most_splits, 1);
  EXPECT_EQ(chunk.blocks, kH100.multiprocessors);
  EXPECT_EQ(choose_config(dense(1, 100, 100), kH100).hopper->most_splits, 1);
  EXPECT_EQ(choose_config(dense(1, 2000, 20000), kH100).hopper->most_splits, 1);
}

TEST(CudaAttentionConfig, DecodeFillsOneWaveAtAnyBatchSize) {
  for (int batch = 1; batch <= 300; ++batch) {
    const DecodeConfig config = *choose_config(paged(dense(batch, 1, 4096), 16), kH100).decode;
    const int resident = config.blocks_per_multiprocessor * kH100.multiprocessors;
    EXPECT_EQ(config.blocks_per_multiprocessor, batch > 16 ? 2 : 1) << batch;
    EXPECT_LE(config.blocks, resident) << batch;
    EXPECT_GE(config.blocks, resident * 7 / 8) << batch;
  }
}

TEST(CudaAttentionConfig, OnlyHopperDecodesByTma) {
  for (const int arch : {80, 90, 100, 120}) {
    EXPECT_EQ(choose_config(paged(dense(16, 1, 4096), 16), {.arch = arch}).decode->bulk_copies,
              arch == 90);
  }
}

TEST(CudaAttentionConfig, OnlyLargeSplitsGetAMergeKernel) {
  EXPECT_TRUE(choose_config(dense(1, 1, 32768, 8, 1, 256), kH100).decode->separate_merge);
  EXPECT_FALSE(choose_config(dense(1, 1, 32768), kH100).decode->separate_merge);
  EXPECT_FALSE(choose_config(dense(64, 1, 32768, 8, 1, 256), kH100).decode->separate_merge);
}

TEST(CudaAttentionConfig, AMaskIsCopiedOnlyWhereThatPays) {
  const auto choose = [](std::int64_t length, DType dtype, const Dims& strides) {
    AttentionSpec spec = dense(4, length, length);
    spec.mask = {dtype, strides, 16};
    return choose_config(spec, kH100);
  };
  const AttentionConfig padding = choose(500, DType::boolean, {500, 0, 0, 1});
  EXPECT_TRUE(padding.hopper && padding.mask.form == MaskForm::packed);
  EXPECT_EQ(padding.mask.pass->rows(), 4);
  const AttentionConfig bias = choose(512, DType::bf16, {0, 0, 512, 1});
  EXPECT_TRUE(bias.hopper && bias.mask.form == MaskForm::staged && !bias.mask.pass);
  EXPECT_EQ(choose(500, DType::bf16, {0, 0, 500, 1}).mask.pass->bytes(), 500 * 504 * 2);
  const AttentionConfig toeplitz = choose(100'000, DType::bf16, {0, 0, -1, 1});
  EXPECT_TRUE(toeplitz.portable && toeplitz.mask.form == MaskForm::direct && !toeplitz.mask.pass);
}

TEST(CudaAttentionConfig, OnlySmallPagesAndUnlikePoolsAreGathered) {
  const auto gathers = [](const AttentionSpec& spec) {
    return choose_config(spec, kH100).hopper->gather;
  };
  const AttentionSpec chunks = dense(4, 512, 8192);
  EXPECT_FALSE(gathers(paged(chunks, 8)));
  EXPECT_TRUE(gathers(paged(chunks, 12)));
  AttentionSpec list = paged(chunks, 16, 3);
  EXPECT_FALSE(gathers(list));
  list.kv[2].v.head_stride += 8;
  EXPECT_TRUE(gathers(list));
}

TEST(CudaAttentionConfig, AnOriginReachesAPoolAtAnyDistance) {
  constexpr std::int64_t kTokenStride = 1024;
  constexpr std::int64_t kBackBytes = (std::int64_t{1} << 34) - 2 * kTokenStride;
  const auto pool_at = [](std::int64_t offset) {
    return HeadsView{reinterpret_cast<void*>((std::int64_t{1} << 46) + offset), 16 * kTokenStride,
                     kTokenStride, 128};
  };
  for (const std::int64_t offset :
       {std::int64_t{0}, std::int64_t{16}, std::int64_t{-16}, kBackBytes, -kBackBytes,
        std::int64_t{5} << 40, -(std::int64_t{7} << 38) + 48}) {
    const RunOrigin origin = origin_in_list(pool_at(0), pool_at(offset));
    EXPECT_EQ(16 * std::int64_t{origin.end} + (origin.back - RunMap::kLongestRun) * kBackBytes,
              offset);
    EXPECT_THAT(origin.end, testing::AllOf(testing::Ge(0), testing::Lt(1 << 30)));
  }
}

TEST(CudaAttentionConfig, KeysAreRotatedInsideOnlyWhileTheyFitTheRing) {
  EXPECT_EQ(choose_config(encoder(64, 640), kH100).rotated_before, 0);
  EXPECT_EQ(choose_config(encoder(64, 641), kH100).rotated_before, 2);
  EXPECT_EQ(choose_config(encoder(64, 256, 128), kH100).rotated_before, 0);
  EXPECT_EQ(choose_config(encoder(64, 257, 128), kH100).rotated_before, 1);
  EXPECT_EQ(choose_config(encoder(64, 128), kA100).rotated_before, 2);
}

TEST(CudaAttentionConfig, WideValuesAreSlicedUnlessHopperCanLoadThem) {
  AttentionSpec latent = paged(dense(64, 1, 4096, 128, 1, 576), 64);
  latent.value_dim = 512;
  latent.values_in_keys = true;
  EXPECT_TRUE(needs_value_slices(latent, kA100));
  ASSERT_FALSE(needs_value_slices(latent, kH100));
  const DecodeConfig config = *choose_config(latent, kH100).decode;
  EXPECT_EQ(config.blocks, 128);
  EXPECT_TRUE(config.wide->values_in_keys && config.wide->stages == 2);
  latent.kv_format.dtype = DType::e4m3;
  EXPECT_TRUE(needs_value_slices(latent, kH100));
}

TEST(CudaAttentionConfig, AForcedChoiceThatCannotServeIsRefused) {
  const experimental::ForceConfig forced("route=prefill,family=hopper");
  EXPECT_THAT([] { choose_config(dense(2, 100, 100), kA100); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("the Hopper kernel needs")));
}

TEST(CudaAttentionConfig, EveryChoiceFitsItsGpu) {
  std::mt19937 random(1);
  const auto up_to = [&](int most) { return std::uniform_int_distribution(1, most)(random); };
  for (int trial = 0; trial < 5000; ++trial) {
    const int kv_heads = up_to(8);
    const int head_dim = trial % 4 == 0 ? up_to(256) : 8 * up_to(32);
    AttentionSpec spec = dense(up_to(1 << up_to(11)), up_to(1 << up_to(14)), up_to(1 << up_to(17)),
                               kv_heads * up_to(17), kv_heads, head_dim);
    if (trial % 3 == 1) {
      spec = paged(spec, 8 * up_to(8), up_to(2));
    } else if (trial % 3 == 2) {
      spec = encoder(spec.batch, spec.max_q_len, head_dim + head_dim % 2);
    }
    if (trial % 6 == 0) {
      spec.mask = {std::array{DType::boolean, DType::f16, DType::f32}[up_to(3) - 1],
                   {0, 0, spec.max_kv_len, 1},
                   16};
    }
    spec.dtype = spec.kv_format.dtype = trial % 5 == 0 ? DType::f32 : DType::f16;
    if (trial % 7 == 0 && !spec.rotation) {
      spec.head_dim = 8 * up_to(72);
      spec.value_dim = 8 * up_to(64);
      spec.values_in_keys = spec.value_dim < spec.head_dim && trial % 2 == 0;
    }
    if (trial % 12 == 1) {
      spec.kv_format.dtype = DType::e4m3;
    }
    spec.shared_prefixes = trial % 9 == 1;
    for (const GpuInfo& gpu : {kH100, kA100, kRtx3090}) {
      SCOPED_TRACE(testing::Message() << "trial " << trial << " on sm_" << gpu.arch);
      if (needs_value_slices(spec, gpu)) {
        spec.value_dim = kWidestSlice;
      }
      const AttentionConfig config = choose_config(spec, gpu);
      const auto expect_fit = [&](const auto& kernel) {
        if (kernel) {
          EXPECT_LE(kernel->shared_bytes, gpu.shared_bytes_per_block);
          EXPECT_GE(kernel->blocks, 1);
        }
      };
      ASSERT_TRUE(config.decode || config.portable || config.hopper || config.wide);
      expect_fit(config.decode);
      expect_fit(config.portable);
      expect_fit(config.hopper);
      expect_fit(config.prefix.value_or(PrefixConfig()).hopper);
      EXPECT_LE(config.wide ? config.wide->wide.shared_bytes : 0, gpu.shared_bytes_per_block);
      if (const auto& hopper = config.hopper) {
        EXPECT_LE(hopper->math_warpgroups * hopper->math_registers +
                      hopper->loader_warpgroups() * hopper->loader_registers,
                  512);
        EXPECT_TRUE(!hopper->rotate_keys || spec.max_kv_len <= hopper->stages * hopper->keys);
      }
    }
  }
}

}  // namespace
}  // namespace treadle::backend::cuda
