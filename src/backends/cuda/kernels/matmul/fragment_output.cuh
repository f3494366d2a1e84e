// The epilogue of kernels that have the weights on the tensor cores' M side.
//
// Their sums come in fragments of two strips of 8 weight rows, neighbours or in the gated form one
// of gate and one of up, by tiles of 8 tokens.
#pragma once

#include "matmul/groups.cuh"

namespace treadle::backend::cuda {

/// The strip of its matrix that is half `half` of a fragment.
__device__ __forceinline__ int strip_of(int fragment, int half) {
  return Config::kGated ? fragment : 2 * fragment + half;
}

constexpr int matrix_of(int half) {
  return Config::kGated ? half : 0;
}

/// What the sums of a lane's row of each strip are multiplied by, and then have added.
struct StripTerms {
  float factors[2] = {1.0F, 1.0F};
  float biases[2] = {};

  StripTerms() = default;
  /// With the expert's biases.
  __device__ __forceinline__ StripTerms(const MatmulParams& product, const GroupParams& groups,
                                        int expert, int fragment) {
    const auto load = [&]<typename Bias>(Bias, int half) {
      const MatrixParams& bias = groups.biases[matrix_of(half)];
      const int64_t index =
          expert * bias.row_stride + row(product, fragment, half) * bias.column_stride;
      biases[half] = to_float(static_cast<const Bias*>(bias.data)[index]);
    };
    if constexpr (Config::kHasExpertBias) {
      load(Config::ExpertBias{}, 0);
    }
    if constexpr (Config::kGated && Config::kHasUpBias) {
      load(Config::UpBias{}, 1);
    } else if constexpr (!Config::kGated && Config::kHasExpertBias) {
      load(Config::ExpertBias{}, 1);
    }
  }

  /// The lane's row of a strip, or the weight's last.
  static __device__ __forceinline__ int64_t row(const MatmulParams& product, int fragment,
                                                int half) {
    return min(int64_t{strip_of(fragment, half)} * 8 + threadIdx.x % kWarpSize / 4, product.n - 1);
  }
};

/// A lane has two tokens of one row of each strip. Lanes swap sums until each has a run of
/// neighbouring columns of `out` for one token. A whole warp makes each call.
class FragmentOutput {
 public:
  static constexpr int kRun = 4 / kWeightMatrices;

  static __device__ __forceinline__ int token_in_tile() {
    return threadIdx.x % 4 * 2 + threadIdx.x / 4 % 2;
  }

  static __device__ __forceinline__ int first_column(int fragment) {
    const int row = threadIdx.x % kWarpSize / 4;
    return Config::kGated ? fragment * 8 + (row & 6) : fragment * 16 + (row & 2) * 4 + (row & 4);
  }

  FragmentOutput() = default;

  /// Starts the loads that the results need.
  __device__ __forceinline__ FragmentOutput(const MatmulParams& product, const Rows& rows,
                                            int fragment, int token_tile) {
    const int token = token_tile * 8 + token_in_tile();
    const int64_t out_row = rows.first + token;
    batch_ = Config::kBatched ? out_row / product.m : 0;
    row_ = token < rows.count ? out_row - batch_ * product.m : product.m;
    column_ = first_column(fragment);
    addends_ = Epilogue<kRun>(product, batch_, 0).load(row_, column_);
  }

  __device__ __forceinline__ void store(const MatmulParams& product, const GroupParams& groups,
                                        const StripTerms& terms, const float* sums) const {
    Epilogue<kRun>::Sums runs;
    form_runs(groups, terms, sums, runs);
    Epilogue<kRun>(product, batch_, 0).store(row_, column_, runs, addends_);
  }

  static __device__ __forceinline__ void form_runs(const GroupParams& groups,
                                                   const StripTerms& terms, const float* sums,
                                                   Epilogue<kRun>::Sums& runs) {
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = sums[i] * terms.factors[i / 2];
      if constexpr (Config::kHasExpertBias || Config::kHasUpBias) {
        values[i] += terms.biases[i / 2];
      }
    }
    transpose(values[0], values[1], 4);
    transpose(values[2], values[3], 4);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (Config::kGated) {
        shape_gate(groups.gate, values[i], values[2 + i]);
      } else {
        transpose(values[i], values[2 + i], 8);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      runs[i / kRun][i % kRun] = values[i];
    }
  }

 private:
  /// The 2 x 2 matrix whose rows are in two lanes, `distance` apart.
  static __device__ __forceinline__ void transpose(float& first, float& second, int distance) {
    const bool is_upper = (threadIdx.x & distance) != 0;
    const float received = __shfl_xor_sync(kAllLanes, is_upper ? first : second, distance);
    first = is_upper ? received : first;
    second = is_upper ? second : received;
  }

  int64_t batch_;
  int64_t row_;  ///< Outside the matrix for a token that does not exist.
  int column_;
  Epilogue<kRun>::Addends addends_;
};

/// store_fragment() for the usual epilogue. It has no branch, so that the tiles' chains of shuffles
/// and activations overlap.
template <int kTiles, int kTogether>
__device__ __forceinline__ void store_whole_runs(const MatmulParams& product,
                                                 const GroupParams& groups, const Rows& rows,
                                                 int fragment, const StripTerms& terms,
                                                 const float* sums) {
  constexpr int kRun = FragmentOutput::kRun;
  using Run = Packed<Out, kRun>;
  const int token = FragmentOutput::token_in_tile();
  const int column = FragmentOutput::first_column(fragment);
  const int tokens_left = column < product.n ? rows.count - token : 0;
  const int64_t first_place = (rows.first + token) * product.out.row_stride + column;
  const auto place = [&](int tile) { return first_place + 8 * tile * product.out.row_stride; };
#pragma unroll
  for (int first = 0; first < kTiles; first += kTogether) {
    Run old[kTogether] = {};
    if constexpr (Config::kHasBeta) {
#pragma unroll
      for (int tile = first; tile < first + kTogether; ++tile) {
        old[tile - first].load_if(8 * tile < tokens_left, product.out.data, place(tile));
      }
    }
#pragma unroll
    for (int tile = first; tile < first + kTogether; ++tile) {
      Epilogue<kRun>::Sums runs;
      FragmentOutput::form_runs(groups, terms, sums + 4 * tile, runs);
      Run::from([&](int i) {
        return finish_element(product, runs[0][i], runs[kWeightMatrices - 1][i],
                              old[tile - first][i], 0.0F);
      }).store_if(8 * tile < tokens_left, product.out.data, place(tile));
    }
  }
}

/// Stores a fragment's sums, 4 for each tile of tokens, with several tiles' loads in flight.
template <int kTiles>
__device__ __forceinline__ void store_fragment(const MatmulParams& product,
                                               const GroupParams& groups, const Rows& rows,
                                               int fragment, const StripTerms& terms,
                                               const float* sums) {
  constexpr int kTogether = kTiles % 4 == 0 ? 4 : (kTiles % 2 == 0 ? 2 : 1);
  if constexpr (!Config::kBatched && !Config::kPartial && !Config::kHasBias &&
                Config::kOutVector >= FragmentOutput::kRun) {
    store_whole_runs<kTiles, kTogether>(product, groups, rows, fragment, terms, sums);
  } else {
#pragma unroll
    for (int first = 0; first < kTiles; first += kTogether) {
      FragmentOutput outputs[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        outputs[i] = {product, rows, fragment, first + i};
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        outputs[i].store(product, groups, terms, sums + 4 * (first + i));
      }
    }
  }
}

}  // namespace treadle::backend::cuda
