#include <fmt/format.h>

#include "backends/cuda/kernels/layers/norm_params.h"
#include "backends/cuda/layers/launch_list.h"
#include "backends/cuda/layers/layers.h"
#include "backends/cuda/layers/vector_width.h"
#include "core/integers.h"

namespace treadle::backend::cuda {
namespace {

constexpr int kWarpThreads = 32;
constexpr int kMaxItems = 4;
constexpr int kRowsOfWarps = 4;
constexpr std::int64_t kMaxGridWidth = 1 << 30;

/// It depends on the width alone, so every number of rows shares one kernel.
struct NormConfig {
  int vector = 1;
  int threads = kWarpThreads;  ///< For one row.
  int items = 1;
  bool one_chunk = true;
  bool aligned = true;  ///< Whether a vector is one access.
};

NormConfig choose_config(const NormSpec& spec) {
  NormConfig config;
  config.vector = VectorWidth(spec.width)
                      .fit(spec.x)
                      .fit(spec.weight)
                      .fit(spec.out)
                      .fit(spec.bias)
                      .fit(spec.residual)
                      .fit(spec.sum)
                      .elements();
  if (spec.batch_invariant()) {
    // The vectors set the order of the sum, so they may not follow the rows' alignment.
    const int vector = VectorWidth(spec.width).fit(spec.x.dtype, 16).elements();
    config.aligned = vector <= config.vector;
    config.vector = vector;
  }
  const std::int64_t vectors = spec.width / config.vector;
  if (vectors > kWarpThreads * kMaxItems) {
    config.threads = static_cast<int>(
        std::min<std::int64_t>(round_up(ceil_div(vectors, 2), kWarpThreads), kNormMaxThreads));
  }
  const std::int64_t items = ceil_div(vectors, config.threads);
  config.one_chunk = items <= kMaxItems;
  config.items = config.one_chunk ? static_cast<int>(items) : kMaxItems;
  return config;
}

void bind(NormParams& params, const Arguments& arguments, const Launcher& /*launcher*/) {
  params.x = arguments[NormSpec::kX].address();
  params.residual = arguments[NormSpec::kResidual].address();
  params.weight = arguments[NormSpec::kWeight].address();
  params.bias = arguments[NormSpec::kBias].address();
  params.out = arguments[NormSpec::kOut].address();
  params.sum = arguments[NormSpec::kSum].address();
}

}  // namespace

KernelPtr prepare_norm(CudaDevice& device, const NormSpec& spec) {
  const NormConfig config = choose_config(spec);
  const bool warp_per_row = config.threads == kWarpThreads;
  const RowsLayout residual = spec.residual.value_or(RowsLayout{});
  const RowsLayout sum = spec.sum.value_or(RowsLayout{});
  Constants constants;
  constants.set("X", spec.x.dtype)
      .set("Residual", residual.dtype)
      .set("Weight", spec.weight.dtype)
      .set("Bias", spec.bias.value_or(VectorLayout{}).dtype)
      .set("Out", spec.out.dtype)
      .set("Sum", sum.dtype)
      .set("kHasResidual", spec.residual.has_value())
      .set("kHasBias", spec.bias.has_value())
      .set("kHasSum", spec.sum.has_value())
      .set("kSubtractMean", spec.subtract_mean)
      .set("kVector", config.vector)
      .set("kItems", config.items)
      .set("kOneChunk", config.one_chunk)
      .set("kWarpPerRow", warp_per_row)
      .set("kAligned", config.aligned)
      .set_invariant(spec.batch_invariant());

  const int block_rows = warp_per_row ? kRowsOfWarps : 1;
  const std::int64_t blocks = ceil_div(spec.rows, block_rows);
  auto kernel = std::make_shared<LaunchList<NormParams>>(
      fmt::format("vector={},threads={},items={}", config.vector, config.threads, config.items),
      bind);
  kernel->add(device.compile("layers/norm.cu", "normalize_rows", constants),
              {.grid = {std::min(blocks, kMaxGridWidth), ceil_div(blocks, kMaxGridWidth)},
               .block = {config.threads, block_rows}},
              {.x_stride = spec.x.row_stride,
               .residual_stride = residual.row_stride,
               .out_stride = spec.out.row_stride,
               .sum_stride = sum.row_stride,
               .rows = spec.rows,
               .width = spec.width,
               .epsilon = spec.epsilon});
  return kernel;
}

}  // namespace treadle::backend::cuda
