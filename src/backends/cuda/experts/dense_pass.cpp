#include "backends/cuda/experts/dense_pass.h"

#include <fmt/format.h>

#include <algorithm>

#include "backends/cuda/matmul/arguments.h"
#include "backends/cuda/matmul/choosers.h"
#include "backends/cuda/matmul/gpcs.h"
#include "core/fail.h"
#include "core/integers.h"

namespace treadle::backend::cuda {
namespace {

/// `family` names a file of kernels/experts/.
struct DenseConfig {
  std::string_view family = "general";
  int tokens = 8;
  int tile_rows = 128;  ///< Of the weights.
  int threads = 256;
  int stages = 0;
  int resident_blocks = 1;
  int shared_bytes = 0;
  bool shares = false;

  int stage_bytes() const { return (tile_rows + tokens) * kDenseRowBytes; }
};

bool all_operands(const Product& product, bool (*test)(const Matrix&)) {
  return test(product.a) && test(product.b) && (!product.up || test(*product.up));
}

bool fits_tensor_cores(const Product& product) {
  return product.a.dtype == product.b.dtype && product.a.dtype != DType::f32 &&
         all_operands(product, [](const Matrix& matrix) { return matrix.has_aligned_rows(); });
}

/// One row of an x that is not aligned may be, and would then go to another kernel by itself.
void require_rows_alike(const Product& product) {
  Product aligned = product;
  aligned.a = {.dtype = product.a.dtype, .column_stride = 1};
  if (fits_tensor_cores(aligned) && !fits_tensor_cores(product)) {
    fail_unsupported(
        "grouped product: on CUDA, batch_invariant needs the rows of x to start at multiples of 16 "
        "bytes, as the weights' do");
  }
}

/// A tensor map has 32-bit coordinates, and no stride that is 0 or negative.
bool is_mappable(const Product& product, const Grouping& grouping) {
  const auto has_map = [](const Matrix& matrix) {
    return (matrix.row_stride > 0 || matrix.rows == 1) &&
           std::max(matrix.rows, matrix.columns) < 1 << 30;
  };
  const std::int64_t least_expert_stride =
      std::min(product.b.batch_strides[0], product.up.value_or(product.b).batch_strides[0]);
  return all_operands(product, has_map) && (least_expert_stride > 0 || grouping.experts == 1);
}

DenseConfig choose_config(const MatmulChoice& choice, const Grouping& grouping) {
  constexpr int kBarriersBytes = 2 * kMaxStages * 8;
  DenseConfig config{.tokens = static_cast<int>(round_up(grouping.tile_rows, 8))};
  if (choice.product.batch_invariant) {
    require_rows_alike(choice.product);
  }
  if (!fits_tensor_cores(choice.product) || choice.forced.text("family") == "general") {
    return config;
  }
  const bool is_hopper =
      takes_hopper(choice.gpu, choice.forced) && is_mappable(choice.product, grouping);
  if (is_hopper) {
    config.family = "hopper";
    config.tile_rows = choice.one_of("tile_n", config.tokens > 32 ? 256 : 128, {128, 256});
    // With several tiles for each expert, L2's rate is the limit.
    config.shares =
        config.tile_rows == 256 && choice.one_of("shares", grouping.streams ? 0 : 1, {0, 1}) == 1;
    config.threads = config.tile_rows + 128;
    config.resident_blocks = config.tile_rows == 128 ? 2 : 1;
  } else {
    config.family = "portable";
    config.threads = config.tile_rows;
    config.resident_blocks = 2;
  }
  const int most_bytes = shared_bytes_for(choice.gpu, 1) - kBarriersBytes;
  const int own_bytes = shared_bytes_for(choice.gpu, config.resident_blocks) - kBarriersBytes;
  config.stages = choice.within("stages", own_bytes / config.stage_bytes(), 2,
                                std::min(most_bytes / config.stage_bytes(), kMaxStages));
  config.shared_bytes = config.stages * config.stage_bytes() + kBarriersBytes;
  return config;
}

}  // namespace

DensePass::DensePass(CudaDevice& device, const Product& product, const ForcedConfig& forced,
                     const Grouping& grouping)
    : params_(product_params(product)), matrices_(product.weight_matrices()) {
  const DenseConfig config = choose_config({product, device.gpu(), forced}, grouping);
  params_.row_tiles = grouping.row_tiles;
  const int sharers = config.shares ? 2 : 1;
  params_.column_tiles = ceil_div(product.n() * matrices_, sharers * config.tile_rows);
  params_.work_items = params_.row_tiles * params_.column_tiles;
  params_.band_tiles =
      static_cast<int>(std::min<std::int64_t>(Grouping::kBandTiles, grouping.row_tiles));

  Constants constants = epilogue_constants(product, false, output_vector(product, false));
  grouping.describe(constants);
  constants.set("A", product.a.dtype)
      .set("B", product.b.dtype)
      .set("kAlongK", product.b.runs_along_rows())
      .set("kTokens", config.tokens)
      .set("kTileRows", config.tile_rows)
      .set("kStages", config.stages)
      .set("kShares", config.shares)
      .set("kStreams", grouping.streams)
      .set("kResidentBlocks", config.resident_blocks);
  function_ = &device.compile(fmt::format("experts/{}.cu", config.family),
                              fmt::format("experts_{}", config.family), constants);
  config_ = fmt::format("family={},tile_m={},tile_n={},stages={},shares={:d}", config.family,
                        config.tokens, config.tile_rows, config.stages, config.shares);
  shape_ = {.grid = grid_of(params_.work_items),
            .block = {config.threads},
            .shared_bytes = config.shared_bytes};
  if (config.family == "hopper") {
    shape_.grid = {sharers * std::min<std::int64_t>(params_.work_items,
                                                    config.resident_blocks *
                                                        resident_clusters(device.gpu(), sharers))};
    shape_.cluster = {sharers};
    const std::int64_t box_tokens = config.shares
                                        ? config.tokens - config.tokens / 16 * 8
                                        : std::min<std::int64_t>(grouping.tile_rows, product.m());
    prepare_tensor_maps(product, grouping, config.tile_rows, static_cast<int>(box_tokens));
  }
}

void DensePass::prepare_tensor_maps(const Product& product, const Grouping& grouping, int tile_rows,
                                    int box_tokens) {
  // An axis of size 1 still needs a stride.
  const auto stride_or_row = [&](std::int64_t stride) {
    return stride > 0 ? stride : round_up(product.k(), 8);
  };
  // TMA is slow to fill rows with zeros, and sums of tokens that do not exist are never stored.
  x_map_ = TensorMapLayout{.dtype = product.a.dtype,
                           .shape = {product.k(), product.m()},
                           .strides = {1, stride_or_row(product.a.row_stride)},
                           .box = {kDenseDepth, box_tokens}};
  for (int index = 0; index < matrices_; ++index) {
    const Matrix weight = index == 0 ? product.b : product.up.value_or(product.b);
    weight_maps_.at(index) = {
        .dtype = weight.dtype,
        .rank = 3,
        .shape = {product.k(), product.n(), grouping.experts},
        .strides = {1, stride_or_row(weight.row_stride), stride_or_row(weight.batch_strides[0])},
        .box = {kDenseDepth, tile_rows / matrices_, 1}};
  }
}

Launch DensePass::describe() const {
  return {function_->name(), "tiled", shape_.grid.to_array(), config_};
}

void DensePass::launch(Launcher& launcher, const MatmulParams& given,
                       const GroupParams& groups) const {
  DenseGroupsParams params{.product = params_, .groups = groups};
  params.product.a.data = given.a.data;
  params.product.b.data = given.b.data;
  params.product.up.data = given.up.data;
  params.product.out.data = given.out.data;
  if (x_map_) {
    params.x = encode_tensor_map(*x_map_, given.a.data);
    params.x_box_bytes = x_map_->box[1] * kDenseRowBytes;
    params.weights[0] = encode_tensor_map(weight_maps_[0], given.b.data);
    if (matrices_ == 2) {
      params.weights[1] = encode_tensor_map(weight_maps_[1], given.up.data);
    }
  }
  launcher.launch(*function_, shape_, params);
}

}  // namespace treadle::backend::cuda
