// Compiles and launches the kernels that config.h has chosen.
#include "backends/cuda/matmul/matmul.h"

#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <optional>

#include "backends/cuda/kernels/matmul/params.h"
#include "backends/cuda/launcher.h"
#include "backends/cuda/matmul/arguments.h"
#include "backends/cuda/matmul/config.h"
#include "backends/cuda/matmul/finish.h"
#include "backends/cuda/matmul/invariant.h"
#include "backends/cuda/matmul/realigned_kernel.h"
#include "backends/cuda/tensor_map.h"
#include "core/integers.h"

namespace treadle::backend::cuda {
namespace {

bool uses_tensor_maps(const MatmulConfig& config) {
  return config.kernel == MatmulKernel::hopper || config.kernel == MatmulKernel::hopper_wide;
}

/// For kernels/matmul/named_sums.cuh: a string literal.
std::string slab_sum_names(const MatmulConfig& config) {
  std::string names = "sum%0_0";
  for (int index = 1; index < (config.swap_ab ? config.tile_m : config.tile_n) / 2; ++index) {
    names += fmt::format(", sum%0_{}", index);
  }
  return '"' + names + '"';
}

Constants kernel_constants(const Product& product, const MatmulConfig& config) {
  const bool is_gemv =
      config.kernel == MatmulKernel::gemv_rows || config.kernel == MatmulKernel::gemv_columns;
  Constants constants = epilogue_constants(product, config.partial,
                                           is_gemv ? 1 : output_vector(product, config.partial));
  constants.set("A", product.a.dtype).set("B", product.b.dtype);
  const int columns = config.tile_n / product.weight_matrices();
  if (is_gemv) {
    constants.set("kThreads", config.threads)
        .set("kResidentBlocks", config.resident_blocks)
        .set("kVector", config.vector)
        .set("kUnroll", config.unroll);
  } else {
    constants.set("kTileM", config.tile_m)
        .set("kTileN", config.tile_n)
        .set("kTileK", config.tile_k)
        .set("kStages", config.stages)
        .set("kSharedBytes", config.shared_bytes)
        .set("kAAlongK", config.a.along_k)
        .set("kBAlongK", config.b.along_k);
  }
  switch (config.kernel) {
    case MatmulKernel::gemv_rows:
      constants.set("kWarpsK", config.warps_k)
          .set("kColumns", columns * config.warps_k * 32 / config.threads)
          .set("kOnePass", config.split_depth <= config.tile_k)
          .set("kConstantWeights", product.constant_weights)
          .set("kNorm", product.norm_weight.has_value())
          .set("Norm", product.norm_weight ? product.norm_weight->dtype : product.b.dtype);
      break;
    case MatmulKernel::gemv_columns:
      constants.set("kLanes", columns / config.vector);
      break;
    case MatmulKernel::general:
      break;
    case MatmulKernel::portable:
      constants.set("kWarpsM", config.warps_m)
          .set("kWarpsN", config.warps_n)
          .set("kACopied", config.a.aligned)
          .set("kBCopied", config.b.aligned)
          .set("kConstantWeights", product.constant_weights);
      break;
    case MatmulKernel::hopper:
      constants.set("kSwapAB", config.swap_ab)
          .set("kPingPong", config.ping_pong)
          .set("kExact", product.is_exact_f32())
          .set("kOutput", static_cast<int>(config.output))
          .set("kStoreBuffers", config.store_buffers)
          .set("kRowBias", product.bias && product.bias->row_stride != 0)
          .define("TREADLE_SLAB_SUMS", slab_sum_names(config))
          .define("TREADLE_ONLY_WGMMA", "");
      break;
    case MatmulKernel::hopper_wide:
      constants.set("kCluster", config.cluster_k)
          .set("kBoxRows", config.box_rows)
          .set("kConstantWeights", product.constant_weights)
          .set("kNorm", product.norm_weight.has_value())
          .set("kEarlyStart", config.early_start)
          .define("TREADLE_ONLY_WGMMA", fmt::format("TREADLE_WGMMA{}", config.tile_m));
      break;
  }
  return constants;
}

/// All but the addresses.
MatmulParams tiled_params(const Product& product, const MatmulConfig& config) {
  MatmulParams params = product_params(product);
  params.work_items = config.work_items;
  params.row_tiles = config.row_tiles;
  params.column_tiles = config.column_tiles;
  params.split_depth = config.split_depth;
  params.splits = config.splits;
  params.band_tiles = static_cast<int>(std::min<std::int64_t>(
      config.band_tiles, config.across ? config.column_tiles : config.row_tiles));
  params.across = config.across ? 1 : 0;
  params.prefetch = config.prefetch;
  return params;
}

/// The map of a matrix with contiguous rows, in boxes of `box_rows` rows of 128 bytes.
TensorMapLayout map_layout(const Product& product, const Matrix& matrix, int box_rows) {
  TensorMapLayout layout;
  layout.dtype = matrix.dtype;
  layout.rank = 4;
  layout.shape = {matrix.columns, matrix.rows, product.batch_shape[0], product.batch_shape[1]};
  layout.strides = {1, matrix.row_stride, matrix.batch_strides[0], matrix.batch_strides[1]};
  for (int axis = 1; axis < layout.rank; ++axis) {
    if (layout.strides[axis] == 0) {
      layout.shape[axis] = 1;
      layout.strides[axis] = round_up(matrix.columns, 8);
    }
  }
  layout.box = {static_cast<int>(kRowBytes / size_of(matrix.dtype)), box_rows, 1, 1};
  layout.round_to_tf32 = product.tf32;
  return layout;
}

/// What an operand's OperandMaps are encoded from.
class OperandLayouts {
 public:
  OperandLayouts() = default;
  OperandLayouts(const Product& product, const Matrix& operand, OperandAccess access, int box_rows)
      : whole_(access.along_k ? map_layout(product, operand, box_rows)
                              : map_layout(product, operand.transposed(), kPanelRows)) {
    if (access.along_k && operand.rows % box_rows != 0) {
      last_ = map_layout(product, operand, static_cast<int>(operand.rows % box_rows));
    }
  }

  void encode(const void* address, OperandMaps& maps) const {
    maps.whole = encode_tensor_map(whole_, address);
    if (last_) {
      maps.last = encode_tensor_map(*last_, address);
    }
  }

 private:
  TensorMapLayout whole_;
  std::optional<TensorMapLayout> last_;
};

class Matmul final : public Kernel {
 public:
  Matmul(CudaDevice& device, const Product& product, const MatmulConfig& config)
      : product_(product), config_(config), params_(tiled_params(product, config)) {
    const std::string_view name = to_string(config.kernel);
    function_ = &device.compile(fmt::format("matmul/{}.cu", name), fmt::format("matmul_{}", name),
                                kernel_constants(product, config));
    shape_.block = {config.threads};
    shape_.shared_bytes = config.shared_bytes;
    shape_.grid = grid_of(config.work_items);
    if (uses_tensor_maps(config)) {
      prepare_hopper(device.gpu());
    }
    if (config.partial) {
      finish_.emplace(device, product, config.splits);
    }
  }

  std::int64_t workspace_bytes() const override { return finish_ ? finish_->partials_bytes() : 0; }

  std::vector<Launch> launches() const override {
    const std::string route(to_string(config_.route));
    std::vector<Launch> result = {
        {function_->name(), route, shape_.grid.to_array(), describe(config_)}};
    if (finish_) {
      result.push_back(finish_->describe(route));
    }
    return result;
  }

  void run(Stream& stream, const Arguments& arguments) const override {
    Launcher& launcher = Launcher::of(stream);
    MatmulParams params = params_;
    params.a.data = arguments[product_.transposed ? MatmulSpec::kB : MatmulSpec::kA].address();
    params.b.data = arguments[product_.transposed ? MatmulSpec::kA : MatmulSpec::kB].address();
    params.up.data = arguments[MatmulSpec::kUp].address();
    params.out.data = arguments[MatmulSpec::kOut].address();
    params.bias.data = arguments[MatmulSpec::kBias].address();
    params.norm_weight = arguments[MatmulSpec::kNormWeight].address();
    params.partials = arguments.workspace.address<float>();
    if (uses_tensor_maps(config_)) {
      launcher.launch(*function_, shape_, with_tensor_maps(params));
    } else {
      launcher.launch(*function_, shape_, params);
    }
    if (finish_) {
      finish_->launch(launcher, params);
    }
  }

 private:
  void prepare_hopper(const GpuInfo& gpu) {
    const bool is_wide = config_.kernel == MatmulKernel::hopper_wide;
    shape_.cluster = is_wide ? Dim3{config_.cluster_k}
                             : Dim3{config_.cluster_m, config_.cluster_n, config_.cluster_k};
    shape_.grid = shape_.cluster;
    shape_.grid.x *= is_wide || config_.output == TileOutput::reduced ? config_.work_items
                                                                      : persistent_clusters(gpu);
    shape_.dependent = !config_.placed;
    const int weight_box_rows =
        is_wide ? config_.box_rows : config_.tile_n / product_.weight_matrices();
    a_maps_ = {product_, product_.a, config_.a, config_.tile_m};
    b_maps_ = {product_, product_.b, config_.b, weight_box_rows};
    if (product_.up) {
      up_maps_ = {product_, *product_.up, config_.b, weight_box_rows};
    }
    out_map_ = map_layout(product_, product_.out, kChunkRows);
    norm_map_.dtype = DType::bf16;
    norm_map_.shape = {product_.k(), 1};
    norm_map_.strides = {1, round_up(product_.k(), 8)};
    norm_map_.box = {config_.tile_k, 1};
    norm_map_.swizzle = Swizzle::none;
  }

  /// No more than it takes to finish in the fewest waves.
  std::int64_t persistent_clusters(const GpuInfo& gpu) const {
    const int resident =
        config_.cluster_blocks() > 1 ? function_->max_active_clusters(shape_) : gpu.multiprocessors;
    return ceil_div(config_.work_items, ceil_div(config_.work_items, std::max(1, resident)));
  }

  HopperMatmulParams with_tensor_maps(const MatmulParams& params) const {
    HopperMatmulParams maps{};
    maps.product = params;
    maps.streams_weights = config_.row_tiles == 1 ? 1 : 0;
    a_maps_.encode(params.a.data, maps.a);
    b_maps_.encode(params.b.data, maps.b);
    if (product_.up) {
      up_maps_.encode(params.up.data, maps.up);
    }
    if (config_.output == TileOutput::staged) {
      maps.out = encode_tensor_map(out_map_, params.out.data);
    }
    if (product_.norm_weight) {
      maps.norm_weight = encode_tensor_map(norm_map_, params.norm_weight);
    }
    return maps;
  }

  Product product_;
  MatmulConfig config_;
  MatmulParams params_;
  const Function* function_ = nullptr;
  LaunchShape shape_;
  OperandLayouts a_maps_;
  OperandLayouts b_maps_;
  OperandLayouts up_maps_;
  TensorMapLayout out_map_;
  TensorMapLayout norm_map_;
  std::optional<Finish> finish_;
};

}  // namespace

KernelPtr prepare_matmul(CudaDevice& device, const MatmulSpec& spec) {
  const Realignment realignment =
      choose_realignment(Product::of(spec), device.gpu(), spec.forced());
  const Product& product = realignment.product;
  const ForcedConfig& forced = product.batch_invariant
                                   ? invariant_dense_choices(product, device.gpu(), spec.forced())
                                   : spec.forced();
  KernelPtr kernel = std::make_shared<Matmul>(device, product,
                                              choose_matmul_config(product, device.gpu(), forced));
  return realignment.copies.empty() ? kernel : with_copies_first(device, realignment, kernel);
}

bool matmul_fuses_norm(const CudaDevice& device, const MatmulSpec& spec) {
  return should_fuse_norm(Product::of(spec), device.gpu(), spec.forced());
}

}  // namespace treadle::backend::cuda
