// Many rows of x against a quantised weight, on sm_80 and later. A block takes kTokens rows of x,
// which are aligned to 16 bytes, and each of its kWarps warps multiplies them by kFragments
// fragments of its own. Steps go through a ring of kStages.
#include "quantized/warp_step.cuh"

namespace treadle::backend::cuda {

constexpr int kWarps = Config::kWarps;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kStages = Config::kStages;
constexpr QuantizedPortableLayout kLayout{weight_stage(), kTokens, kWarps, kStages};
constexpr int kWeightsOffset = kLayout.weights_offset(0);
constexpr int kStageBytes = kLayout.stage_bytes();

/// With zeros outside x.
__device__ __forceinline__ void copy_tokens(const QuantizedParams& params, const Rows& rows,
                                            int step, uint8_t* stage) {
  constexpr int kRowChunks = kStepDepth / 8;
  const MatrixParams& x = params.product.a;
  const int chunk = threadIdx.x % kRowChunks;
  const int64_t column = int64_t{step} * kStepDepth + chunk * 8;
  const int column_bytes = 2 * clamp_extent(params.depth - column, 8);
#pragma unroll
  for (int first = 0; first < kTokens; first += kThreads / kRowChunks) {
    const int token = first + threadIdx.x / kRowChunks;
    const int bytes = token < rows.count ? column_bytes : 0;
    const int64_t index = bytes > 0 ? (rows.first_of_x + token) * x.row_stride + column : 0;
    copy_async(shared_address(stage) + token * kPaddedStepBytes + chunk * 16,
               static_cast<const Element*>(x.data) + index, bytes);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    quantized_portable(const __grid_constant__ MappedQuantizedParams maps) {
  const QuantizedParams& params = maps.quantized;
  extern __shared__ __align__(16) uint8_t shared[];
  allow_next_kernel();
  wait_for_previous_kernel();
  const int64_t item = static_cast<int64_t>(blockIdx.y) * gridDim.x + blockIdx.x;
  if (item >= params.product.work_items) {
    return;
  }
  int64_t row_tile;
  int64_t column_tile;
  Work<int64_t>(params.product, item).locate(params.product, row_tile, column_tile);
  const int warp = threadIdx.x / kWarpSize;
  const int warp_tile = static_cast<int>(column_tile) * kWarps + warp;
  const Rows rows = rows_of<kTokens>(params.groups, params.rows, row_tile);
  if (rows.count == 0) {
    return;
  }
  const auto tokens_of = [&](int step) { return shared + step % kStages * kStageBytes; };
  const auto weights_of = [&](int step) {
    return tokens_of(step) + kWeightsOffset + warp * weight_stage().bytes();
  };
  const auto fill_stage = [&](int step) {
    if (step < params.steps) {
      copy_tokens(params, rows, step, tokens_of(step));
      copy_weights(params, rows.expert, warp_tile, step, shared_address(weights_of(step)));
    }
    commit_copies();
  };

  for (int step = 0; step < kStages - 1; ++step) {
    fill_stage(step);
  }
  WarpSums sums = {};
#pragma unroll 1
  for (int step = 0; step < params.steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    const WarpStep weights(weights_of(step), step);
    fill_stage(step + kStages - 1);
    weights.multiply(tokens_of(step), sums);
  }
#pragma unroll
  for (int index = 0; index < kFragments; ++index) {
    const int fragment = warp_tile * kFragments + index;
    store_fragment<kTokenTiles>(params.product, params.groups, rows, fragment,
                                terms_of(params, rows.expert, fragment), sums[index][0]);
  }
}

}  // namespace treadle::backend::cuda
