// One step of a warp that multiplies kFragments fragments by kTokens tokens, on sm_80 and later.
#pragma once

#include "quantized/weight_stage.cuh"

namespace treadle::backend::cuda {

constexpr int kFragments = kStageFragments;
constexpr int kTokens = Config::kTokens;
constexpr int kTokenTiles = (kTokens + kTileTokens - 1) / kTileTokens;

using WarpSums = float[kFragments][kTokenTiles][4];

/// One token leaves seven of the tensor cores' columns free. With a column for each group, a lane
/// applies the scales of only one or two. The token's sum is then that over a quad's lanes.
constexpr bool kSpreadsGroups = kTokens == 1 && kStepGroups > 1 && !kFoldsScales;

class WarpStep {
 public:
  __device__ __forceinline__ WarpStep(const uint8_t* stage, int step) {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      fragments_[fragment] = read_fragment(stage, fragment, step);
    }
  }

  /// `x` is [token][kPaddedStepBytes], in shared memory.
  __device__ __forceinline__ void multiply(const uint8_t* x, WarpSums& sums) const {
    bool has_large_scales = false;
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      has_large_scales |= fragments_[fragment].has_large_scales();
    }
    if constexpr (kSpreadsGroups) {
      multiply_spread_groups(x, sums);
    } else if (kHasLargeScales && __any_sync(kAllLanes, has_large_scales)) {
      multiply_groups<true>(x, sums);
    } else {
      multiply_groups<false>(x, sums);
    }
  }

 private:
  static __device__ __forceinline__ unsigned lane_address(const uint8_t* x) {
    const int lane = threadIdx.x % kWarpSize;
    return shared_address(x) + min(lane % 8, kTokens - 1) * kPaddedStepBytes + lane / 8 * 16;
  }

  __device__ __forceinline__ void multiply_spread_groups(const uint8_t* x, WarpSums& sums) const {
    const int column = threadIdx.x % kWarpSize / 4;
    WarpSums products = {};
    float x_sums[kTokenTiles][4] = {};
    unsigned b[kTokenTiles][4];
#pragma unroll
    for (int slice = 0; slice < kStepSlices; ++slice) {
      if (slice % 2 == 0) {
        load_matrices(b[0], lane_address(x) + slice * 32);
      }
      if (column != slice / kGroupSlices * (8 / kStepGroups)) {
        b[0][slice % 2 * 2] = b[0][slice % 2 * 2 + 1] = 0;
      }
      multiply_slice<false>(slice, b, products, x_sums);
    }
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      fragments_[fragment].add_spread_groups(products[fragment][0], {x_sums[0][0], x_sums[0][1]},
                                             sums[fragment][0]);
    }
  }

  template <bool kLargeScales>
  __device__ __forceinline__ void multiply_groups(const uint8_t* x, WarpSums& sums) const {
    const unsigned x_address = lane_address(x);
    unsigned b[kTokenTiles][4];
#pragma unroll
    for (int group = 0; group < kStepGroups; ++group) {
      WarpSums products = {};
      float x_sums[kTokenTiles][4] = {};
#pragma unroll
      for (int slice = group * kGroupSlices; slice < (group + 1) * kGroupSlices; ++slice) {
        if (slice % 2 == 0) {
#pragma unroll
          for (int tile = 0; tile < kTokenTiles; ++tile) {
            load_matrices(b[tile], x_address + tile * kTileTokens * kPaddedStepBytes + slice * 32);
          }
        }
        multiply_slice<kLargeScales>(slice, b, kFoldsScales ? sums : products, x_sums);
      }
      if constexpr (!kFoldsScales) {
#pragma unroll
        for (int i = 0; i < kFragments * kTokenTiles; ++i) {
          const int fragment = i / kTokenTiles;
          const int tile = i % kTokenTiles;
          fragments_[fragment].add_group(group, products[fragment][tile],
                                         {x_sums[tile][0], x_sums[tile][1]}, sums[fragment][tile]);
        }
      }
    }
  }

  /// `b` has two slices.
  template <bool kLargeScales>
  __device__ __forceinline__ void multiply_slice(int slice, const unsigned (&b)[kTokenTiles][4],
                                                 WarpSums& products,
                                                 float (&x_sums)[kTokenTiles][4]) const {
    const int first = slice % 2 * 2;
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      unsigned a[4];
      fragments_[fragment].template decode<kLargeScales>(slice, a);
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        mma<Element>(products[fragment][tile], a, b[tile][first], b[tile][first + 1]);
      }
    }
    if constexpr (Config::kHasOffsets) {
      constexpr unsigned kUnits = power_of_two_pair(unit_exponent());
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        mma<Element>(x_sums[tile], {kUnits, kUnits, kUnits, kUnits}, b[tile][first],
                     b[tile][first + 1]);
      }
    }
  }

  FragmentStep fragments_[kFragments];
};

}  // namespace treadle::backend::cuda
