// Compiles and launches the FP8 product, and the rounding ahead of it.
#include <fmt/format.h>

#include <algorithm>

#include "backends/cuda/fp8/config.h"
#include "backends/cuda/fp8/fp8.h"
#include "backends/cuda/fp8/rounding.h"
#include "backends/cuda/matmul/arguments.h"
#include "backends/cuda/quantized/packing.h"
#include "backends/cuda/tensor_map.h"
#include "core/fail.h"
#include "core/integers.h"

namespace treadle::backend::cuda {
namespace {

/// Up to here, a product is as fast with its activations as they are.
constexpr std::int64_t kMostUnroundedRows = 24;

/// FP8 formats have none of the 8-bit scales.
DType dtype_of(ScaleType type) {
  return type == ScaleType::f32 ? DType::f32 : (type == ScaleType::f16 ? DType::f16 : DType::bf16);
}

Constants kernel_constants(const QuantizedMatmulSpec& spec, const Fp8Config& config) {
  const Product product = Product::as_given(spec.product);
  const Fp8Tiling& tiling = config.tiling;
  const bool has_blocks = spec.weight.format == WeightFormat::fp8_block;
  Constants constants =
      epilogue_constants(product, false, std::min(output_vector(product, false), 2));
  constants.set("kBlockScales", has_blocks)
      .set("Scale", has_blocks ? DType::f32 : dtype_of(spec.weight.scale_type))
      .set("kTileM", tiling.tile_m)
      .set("kTileN", tiling.tile_n)
      .set("kPasses", tiling.passes)
      .set("kUnroll", tiling.unroll)
      .set("kStages", tiling.stages)
      .set("kSplits", tiling.splits)
      .set("kOutput", static_cast<int>(tiling.output))
      .set("kStoreBuffers", tiling.store_buffers)
      .define("TREADLE_ONLY_WGMMA", fmt::format("TREADLE_WGMMA{}", tiling.tile_n / tiling.passes));
  return constants;
}

/// All but the addresses.
MatmulParams tiled_params(const MatmulSpec& product, const Fp8Config& config) {
  MatmulParams params = product_params(Product::as_given(product));
  params.work_items = config.work_items();
  params.row_tiles = config.row_tiles;
  params.column_tiles = config.column_tiles;
  params.band_tiles = config.band_tiles;
  return params;
}

/// A box is one step of a tile's strips.
TensorMapLayout codes_map(const WeightPacking& packing, const Fp8Tiling& tiling) {
  const std::int64_t strip_words = packing.steps * kFp8StepWords;
  return {.dtype = DType::i32,
          .shape = {strip_words, packing.strips},
          .strides = {1, strip_words},
          .box = {kFp8StepWords, tiling.out_columns() / kStripRows},
          .swizzle = Swizzle::none};
}

/// A box is one chunk.
TensorMapLayout out_map(const MatmulSpec& product, const Fp8Tiling& tiling) {
  const int columns = tiling.chunk_columns();
  return {.dtype = product.out.dtype,
          .shape = {product.n, product.m},
          .strides = {1, product.out.row_stride},
          .box = {columns, Fp8Tiling::kWarpRows},
          .swizzle = columns == 64 ? Swizzle::bytes128
                                   : (columns == 32 ? Swizzle::bytes64 : Swizzle::bytes32)};
}

class Fp8Matmul final : public Kernel {
 public:
  Fp8Matmul(CudaDevice& device, const QuantizedMatmulSpec& spec, const Fp8Config& config)
      : config_(config),
        packing_(spec.weight),
        params_(tiled_params(spec.product, config)),
        codes_map_(codes_map(packing_, config.tiling)),
        out_map_(out_map(spec.product, config.tiling)),
        function_(
            device.compile("fp8/hopper.cu", "matmul_fp8_hopper", kernel_constants(spec, config))) {
    const MatmulSpec& product = spec.product;
    if (!spec.a_is_rounded) {
      rounding_.emplace(device, product.a, product.m, product.k, product.norm_weight,
                        product.norm_epsilon);
    }
    shape_.block = {config.tiling.threads()};
    shape_.shared_bytes = config.tiling.shared_bytes();
    shape_.cluster = {config.cluster_m, config.cluster_n, config.tiling.splits};
    shape_.grid = shape_.cluster;
    shape_.grid.x *= clusters(device.gpu());
  }

  std::int64_t workspace_bytes() const override {
    return rounding_ ? rounding_->rounded_bytes() : 0;
  }

  std::vector<Launch> launches() const override {
    const Launch product{function_.name(), "fp8", shape_.grid.to_array(), describe(config_)};
    return rounding_ ? std::vector{rounding_->description(), product} : std::vector{product};
  }

  void run(Stream& stream, const Arguments& arguments) const override {
    Launcher& launcher = Launcher::of(stream);
    Fp8MatmulParams params{};
    params.product = params_;
    params.product.a.data = (rounding_ ? arguments.workspace : arguments[MatmulSpec::kA]).address();
    params.product.out.data = arguments[MatmulSpec::kOut].address();
    params.product.bias.data = arguments[MatmulSpec::kBias].address();
    params.steps = static_cast<int>(packing_.steps);
    params.strip_scales = static_cast<int>(packing_.strip_headers_bytes / size_of(DType::f32));
    params.streams_weights = config_.row_tiles == 1 ? 1 : 0;
    for (int matrix = 0; matrix < config_.tiling.matrices; ++matrix) {
      const Operand& weight = arguments[matrix == 0 ? MatmulSpec::kB : MatmulSpec::kUp];
      params.codes[matrix] = encode_tensor_map(codes_map_, weight.address());
      params.scales[matrix] = weight.advanced(packing_.headers_offset).address();
    }
    if (config_.tiling.output == Fp8Output::staged) {
      params.out = encode_tensor_map(out_map_, params.product.out.data);
    }
    if (rounding_) {
      rounding_->launch(launcher, arguments[MatmulSpec::kA].address(),
                        arguments[MatmulSpec::kNormWeight].address(), params.product.a.data);
    }
    launcher.launch(function_, shape_, params);
  }

 private:
  /// No more than it takes to finish in the fewest waves.
  std::int64_t clusters(const GpuInfo& gpu) const {
    if (config_.tiling.splits > 1) {
      return params_.work_items;
    }
    const int resident =
        config_.cluster_blocks() > 1 ? function_.max_active_clusters(shape_) : gpu.multiprocessors;
    return ceil_div(params_.work_items, ceil_div(params_.work_items, std::max(1, resident)));
  }

  Fp8Config config_;
  WeightPacking packing_;  ///< Of both weights.
  MatmulParams params_;
  TensorMapLayout codes_map_;
  TensorMapLayout out_map_;
  const Function& function_;
  LaunchShape shape_;
  std::optional<Rounding> rounding_;
};

std::optional<Fp8Config> choose_config(const QuantizedMatmulSpec& spec, const GpuInfo& gpu) {
  // All tilings that leave k whole give the same bits.
  const ForcedConfig& forced = spec.product.forced();
  const std::vector<Fp8Config> configs =
      fp8_candidates(Product::as_given(spec.product), spec.rounds_out, gpu,
                     spec.product.batch_invariant() ? forced.with("cluster_k=1") : forced);
  return configs.empty() ? std::nullopt : std::optional(configs.front());
}

/// Rounding in the epilogue takes the widest tile, which must not lose more than the rounding
/// kernel would take.
bool gains_by_rounding_out(const QuantizedMatmulSpec& spec, const GpuInfo& gpu) {
  constexpr double kLaunchNanoseconds = 1500;
  constexpr double kElementsPerNanosecond = 1000;
  QuantizedMatmulSpec plain = spec;
  plain.rounds_out = false;
  const std::optional<Fp8Config> fused = choose_config(spec, gpu);
  const std::optional<Fp8Config> apart = choose_config(plain, gpu);
  const auto elements = static_cast<double>(spec.product.m * spec.product.n);
  return fused && apart &&
         fused->nanoseconds <=
             apart->nanoseconds + kLaunchNanoseconds + elements / kElementsPerNanosecond;
}

}  // namespace

bool takes_fp8_tensor_cores(const CudaDevice& device, const QuantizedMatmulSpec& spec) {
  const MatmulSpec& product = spec.product;
  const std::optional<std::string_view> route = product.forced().text("route");
  return spec.a_is_rounded || spec.rounds_out ||
         (product.round_activations && fp8_can_serve(spec, device.gpu()) &&
          (route ? route == "fp8" : product.m > kMostUnroundedRows || product.batch_invariant()));
}

bool fp8_serves_rounded_rows(const CudaDevice& device, const QuantizedMatmulSpec& spec) {
  const MatmulSpec& product = spec.product;
  if (!fp8_can_serve(spec, device.gpu()) ||
      (spec.a_is_rounded && !holds_rounded_rows(product.a, product.m, product.k))) {
    return false;
  }
  return !spec.rounds_out || (product.m > kMostUnroundedRows && spec.up &&
                              holds_rounded_rows(product.out, product.m, product.n) &&
                              gains_by_rounding_out(spec, device.gpu()));
}

KernelPtr prepare_fp8_matmul(CudaDevice& device, const QuantizedMatmulSpec& spec) {
  const std::optional<Fp8Config> config = choose_config(spec, device.gpu());
  if (!config) {
    fail_unsupported("linear: the FP8 kernel has no tiling with the forced config");
  }
  return std::make_shared<Fp8Matmul>(device, spec, *config);
}

}  // namespace treadle::backend::cuda
