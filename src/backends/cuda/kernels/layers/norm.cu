// RMS norm or, with kSubtractMean, layer norm of x (+ residual), in f32.
//
// The threads along x share a row: one warp if kWarpPerRow, with several rows along y, or else the
// whole block. Each holds kItems vectors of kVector elements, and together those are a chunk. If
// kOneChunk, the row is read once and stays in registers; if not, each pass reads it again. Only
// the last pass writes, and a thread writes only what it has read, so outputs may be in place.
#include "config.h"
#include "layers/block_reduce.cuh"
#include "layers/norm_params.h"
#include "vectors.cuh"

namespace treadle::backend::cuda {

constexpr int kVector = Config::kVector;
constexpr int kItems = Config::kItems;

template <typename Element>
using Vector = Packed<Element, kVector>;

template <typename Element>
__device__ __forceinline__ Vector<Element> load_vector(const void* base, int64_t first) {
  if constexpr (Config::kAligned) {
    return Vector<Element>::load(base, first);
  } else {
    return Vector<Element>::from(
        [&](int index) { return Packed<Element, 1>::load(base, first + index)[0]; });
  }
}

template <typename Element, typename ValueAt>
__device__ __forceinline__ void store_vector(void* base, int64_t first, const ValueAt& value_at) {
  if constexpr (Config::kAligned) {
    Vector<Element>::from(value_at).store(base, first);
  } else {
#pragma unroll
    for (int index = 0; index < kVector; ++index) {
      static_cast<Element*>(base)[first + index] = from_float<Element>(value_at(index));
    }
  }
}

/// Calls visit(item, column) for this thread's vectors of the chunk that starts at `start`.
template <typename Visit>
__device__ __forceinline__ void for_each_item(const NormParams& params, int64_t start,
                                              const Visit& visit) {
#pragma unroll
  for (int item = 0; item < kItems; ++item) {
    const int64_t column = start + (item * blockDim.x + threadIdx.x) * kVector;
    if (column < params.width) {
      visit(item, column);
    }
  }
}

template <typename Visit>
__device__ __forceinline__ void for_each_chunk(const NormParams& params, const Visit& visit) {
  if constexpr (Config::kOneChunk) {
    visit(0);
  } else {
    for (int64_t start = 0; start < params.width; start += kItems * kVector * blockDim.x) {
      visit(start);
    }
  }
}

/// One thread's part of a chunk.
struct Chunk {
  Vector<Config::X> x[kItems];
  Vector<Config::Residual> residual[kItems];
  Vector<Config::Weight> weight[kItems];
  Vector<Config::Bias> bias[kItems];

  __device__ __forceinline__ void load(const NormParams& params, int64_t row, int64_t start) {
    for_each_item(params, start, [&](int item, int64_t column) {
      x[item] = load_vector<Config::X>(params.x, row * params.x_stride + column);
      if constexpr (Config::kHasResidual) {
        residual[item] =
            load_vector<Config::Residual>(params.residual, row * params.residual_stride + column);
      }
      weight[item] = load_vector<Config::Weight>(params.weight, column);
      if constexpr (Config::kHasBias) {
        bias[item] = load_vector<Config::Bias>(params.bias, column);
      }
    });
  }

  __device__ __forceinline__ float value(int item, int index) const {
    return Config::kHasResidual ? x[item][index] + residual[item][index] : x[item][index];
  }
};

/// The mean of term(value) over the row.
template <typename Term>
__device__ __forceinline__ float row_mean(const NormParams& params, int64_t row, Chunk& chunk,
                                          const Term& term) {
  float total = 0.0F;
  for_each_chunk(params, [&](int64_t start) {
    if constexpr (!Config::kOneChunk) {
      chunk.load(params, row, start);
    }
    for_each_item(params, start, [&](int item, int64_t) {
      float of_vector = 0.0F;
#pragma unroll
      for (int index = 0; index < kVector; ++index) {
        of_vector += term(chunk.value(item, index));
      }
      total += of_vector;
    });
  });
  total = Config::kWarpPerRow ? warp_sum(total) : block_sum(total);
  return total / static_cast<float>(params.width);
}

__device__ __forceinline__ void normalize_row(const NormParams& params, int64_t row) {
  Chunk chunk;
  if constexpr (Config::kOneChunk) {
    chunk.load(params, row, 0);
  }
  float mean = 0.0F;
  if constexpr (Config::kSubtractMean) {
    mean = row_mean(params, row, chunk, [](float value) { return value; });
  }
  const float variance =
      row_mean(params, row, chunk, [&](float value) { return (value - mean) * (value - mean); });
  const float scale = rsqrtf(variance + params.epsilon);

  for_each_chunk(params, [&](int64_t start) {
    if constexpr (!Config::kOneChunk) {
      chunk.load(params, row, start);
    }
    for_each_item(params, start, [&](int item, int64_t column) {
      store_vector<Config::Out>(params.out, row * params.out_stride + column, [&](int index) {
        const float scaled = (chunk.value(item, index) - mean) * scale * chunk.weight[item][index];
        return Config::kHasBias ? scaled + chunk.bias[item][index] : scaled;
      });
      if constexpr (Config::kHasSum) {
        store_vector<Config::Sum>(params.sum, row * params.sum_stride + column,
                                  [&](int index) { return chunk.value(item, index); });
      }
    });
  });
}

extern "C" __global__ void __launch_bounds__(kNormMaxThreads)
    normalize_rows(const __grid_constant__ NormParams params) {
  allow_next_kernel();
  if (blockIdx.x == 0) {
    // In a decode step, the weights are all that has to come from DRAM.
    for_each_item(params, 0, [&](int, int64_t column) {
      prefetch_element<Config::Weight>(params.weight, column);
    });
  }
  wait_for_previous_kernel();

  const int64_t block = int64_t{blockIdx.y} * gridDim.x + blockIdx.x;
  if (const int64_t row = block * blockDim.y + threadIdx.y; row < params.rows) {
    normalize_row(params, row);
  }
}

}  // namespace treadle::backend::cuda
