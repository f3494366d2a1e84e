// A relative bias in the Hopper kernel, for scores that are not capped.
//
// Near the diagonal a block's bias is loaded into the accumulators, and the product of queries and
// keys is added to it. That takes no arithmetic and no further registers, so all the loads are in
// flight at once. Farther away the bias is the same along a row, and is left to the softmax as a
// shift.
#pragma once

#include "attention/hopper_shared.cuh"

namespace treadle::backend::cuda {

class BiasSeeds {
 public:
  __device__ __forceinline__ void begin_tile(const AttentionProblem& problem, const Tile& tile) {
    first_position_ = warp_uniform(tile.first_token + tile.sequence.kv_len - tile.sequence.q_len);
    middle_ = static_cast<const float2*>(problem.relative_bias) +
              warp_uniform(tile.first_head) * problem.relative_bias_stride +
              int64_t{BiasPairsParams::kPadding + problem.relative_radius} * kTileHeads;
    side_ = 0;
  }

  /// Returns whether `scores` now hold the block's bias, which is the same for a whole warpgroup.
  /// `first_row` is the warp's, within the tile.
  __device__ __forceinline__ bool seed(float (&scores)[kKeys / 2], const AttentionProblem& problem,
                                       unsigned first_row, int first_key) {
    const int radius = problem.relative_radius;
    const int distance = first_key - first_position_;
    const auto distance_from = [&](unsigned row) {
      return distance - static_cast<int>(row / kTileHeads);
    };
    const bool is_before = distance_from(first_row / 64 * 64) + kKeys - 1 <= -radius;
    const int side = is_before ? -1 : distance_from(first_row | 63) >= radius;
    const unsigned rows[2] = {first_row + lane_index() / 4, first_row + 8 + lane_index() / 4};
    if (side == 0) {
      shifts_ = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int first =
            first_pair<kKeys>(distance_from(rows[half]) + lane_index() % 4 * 2, radius);
        load_half(scores, half, pair_of(rows[half], first));
      }
    } else if (side != side_) {
      shifts_ = {pair_of(rows[0], side * radius)->x, pair_of(rows[1], side * radius)->x};
    }
    side_ = side;
    return side == 0;
  }

  /// Of the last block that seed() was asked about, in the units of scale_and_cap()'s result.
  __device__ __forceinline__ RowShifts shifts(const AttentionProblem& problem) const {
    const float unit = kScaleFirst ? problem.scale : 1.0F;
    return {shifts_.rows[0] * unit, shifts_.rows[1] * unit};
  }

 private:
  __device__ __forceinline__ const float2* pair_of(unsigned row, int distance) const {
    return middle_ + (int64_t{distance} * kTileHeads + row % kTileHeads);
  }

  static __device__ __forceinline__ void load_half(float (&scores)[kKeys / 2], int half,
                                                   const float2* pairs) {
#pragma unroll
    for (int i = 2 * half; i < kKeys / 2; i += 4) {
      const float2 pair = pairs[column_of(i) * kTileHeads];
      scores[i] = pair.x;
      scores[i + 1] = pair.y;
    }
  }

  /// The first head's pair for a distance of 0. The tile's heads are interleaved.
  const float2* middle_;
  int first_position_;
  /// Of the last block: -1 if it was far before the warpgroup's rows, 1 if far after, or else 0.
  int side_;
  RowShifts shifts_;
};

}  // namespace treadle::backend::cuda
