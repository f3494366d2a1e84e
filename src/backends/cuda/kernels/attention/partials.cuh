// Results over part of a row's keys, and their merging.
#pragma once

#include "attention/softmax.cuh"

namespace treadle::backend::cuda {

constexpr int kPartialWidth = partial_row_floats(kValueDim);

__device__ __forceinline__ float* prefix_partial(const AttentionProblem& problem, int slot,
                                                 int head) {
  return problem.prefix_partials + (int64_t{slot} * problem.heads + head) * kPartialWidth;
}

/// Four columns of a row's result over some of its keys, not yet normalised.
struct Partial {
  RowSoftmax softmax;
  float4 values;

  /// `row` is in the workspace if kGlobal, and then another block may have written it.
  template <bool kGlobal>
  static __device__ __forceinline__ Partial load(const float* row, int column) {
    const auto* values = reinterpret_cast<const float4*>(row + column);
    const auto* softmax = reinterpret_cast<const float2*>(row + kPaddedValueDim);
    const float2 pair = kGlobal ? __ldcg(softmax) : *softmax;
    return {{pair.x, pair.y}, kGlobal ? __ldcg(values) : *values};
  }

  __device__ __forceinline__ void store(float* row, int column) const {
    *reinterpret_cast<float4*>(row + column) = values;
    if (column == 0) {
      *reinterpret_cast<float2*>(row + kPaddedValueDim) = {softmax.reference, softmax.sum};
    }
  }

  /// This one's reference is at least the other's.
  __device__ __forceinline__ void add(const Partial& other) {
    const float factor = other.softmax.factor_to(softmax.reference);
    softmax.sum += other.softmax.sum * factor;
    values.x += other.values.x * factor;
    values.y += other.values.y * factor;
    values.z += other.values.z * factor;
    values.w += other.values.w * factor;
  }

  /// Of part(0) to part(kCount - 1), in that order.
  template <int kCount, typename Part>
  static __device__ __forceinline__ Partial merge(const Part& part) {
    Partial merged{RowSoftmax::of_no_keys(), {}};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      merged.softmax.reference = fmaxf(merged.softmax.reference, part(i).softmax.reference);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      merged.add(part(i));
    }
    return merged;
  }

  /// Once it covers all the keys: writes it to the output.
  __device__ __forceinline__ void finish(const AttentionProblem& problem, int sequence, int token,
                                         int head, int column) const {
    finish(problem, sequence, token, head, column, sink_of(problem, head));
  }

  __device__ __forceinline__ void finish(const AttentionProblem& problem, int sequence, int token,
                                         int head, int column, float sink) const {
    const float factor = softmax.normalizer(problem, head, sink);
    const float sums[4] = {values.x, values.y, values.z, values.w};
    struct alignas(Config::kAligned ? 4 * sizeof(Element) : sizeof(Element)) Four {
      Element elements[4];
    } four;
    Element* const target = row_address<Element>(problem.out, sequence, token, head) + column;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      four.elements[i] = from_float<Element>(sums[i] * factor);
      if (!Config::kAligned && column + i < kValueDim) {
        target[i] = four.elements[i];
      }
    }
    if constexpr (Config::kAligned) {
      *reinterpret_cast<Four*>(target) = four;
    }
    if (problem.lse.base != nullptr && column == 0) {
      *row_address<float>(problem.lse, sequence, token, head) = softmax.log_sum_exp(problem, head);
    }
  }
};

/// Merges `count` partial rows that lie `stride` floats apart, with kBatch loads in flight.
template <bool kGlobal, int kBatch>
__device__ __forceinline__ Partial merge_partials(const float* row, int stride, int count,
                                                  int column) {
  Partial merged{RowSoftmax::of_no_keys(), {}};
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
    Partial parts[kBatch + 1];
    parts[kBatch] = merged;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      parts[i] = {RowSoftmax::of_no_keys(), {}};
      if (first + i < count) {
        parts[i] = Partial::load<kGlobal>(row, column);
      }
      row += stride;
    }
    merged = Partial::merge<kBatch + 1>([&](int index) { return parts[index]; });
  }
  return merged;
}

/// Writes the result over all of a row's keys, given that over those that its sequence does not
/// share. `token` counts from the start of the tensor. The caller loads the sink along with what it
/// merges.
__device__ __forceinline__ void finish_row(const AttentionProblem& problem, int sequence, int token,
                                           int head, int column, float sink, Partial own) {
  if constexpr (Config::kSharedPrefixes) {
    const SharedPrefix prefix = problem.prefixes[sequence];
    const Partial parts[2] = {
        merge_partials<true, 16>(prefix_partial(problem, prefix.first_slot, head),
                                 problem.heads * kPartialWidth, prefix.splits, column),
        own};
    own = Partial::merge<2>([&](int index) { return parts[index]; });
  }
  own.finish(problem, sequence, token, head, column, sink);
}

/// Leaves one half of a warp's fragments as columns of a partial row, from `first_column` on.
template <int kValues>
__device__ __forceinline__ void store_partial(float* row, const float (&output)[kValues], int half,
                                              const RowSoftmax& softmax, int first_column = 0) {
  auto* const target = reinterpret_cast<float2*>(row);
#pragma unroll
  for (int i = 2 * half; i < kValues; i += 4) {
    if (first_column + column_of(i) < kPaddedValueDim) {
      target[(first_column + column_of(i)) / 2 + lane_index() % 4] = {output[i], output[i + 1]};
    }
  }
  if (first_column == 0 && lane_index() % 4 == 0) {
    target[kPaddedValueDim / 2] = {softmax.reference, softmax.sum};
  }
}

/// Where the splits of one sequence and row group lie in the workspace. The next sequence to be
/// split starts no sooner than in this one's last partition, so its places, from twice that
/// partition on, lie beyond these.
class SplitResults {
 public:
  __device__ __forceinline__ SplitResults(const DecodeAttentionParams& params, int first_partition,
                                          int group)
      : stride_(params.row_groups.value * params.partial_rows * kPartialWidth),
        first_(params.partials + int64_t{2 * first_partition} * stride_ +
               group * params.partial_rows * kPartialWidth) {}

  /// From one split to the next, in floats.
  __device__ __forceinline__ int stride() const { return stride_; }
  __device__ __forceinline__ float* row(int split, int row) const {
    return first_ + split * stride_ + row * kPartialWidth;
  }

 private:
  int stride_;
  float* first_;
};

/// A row's result over one run of keys, with kInvariant.
__device__ __forceinline__ float* slot_row(const DecodeAttentionParams& params, int slot, int group,
                                           int row) {
  return params.partials +
         ((int64_t{slot} * params.row_groups.value + group) * params.partial_rows + row) *
             kPartialWidth;
}

/// Whether this block is the last of `count` to have published its partial result.
__device__ __forceinline__ bool arrives_last(int32_t* arrivals, int count) {
  __syncthreads();
  return __syncthreads_or(threadIdx.x == 0 && count_arrival(arrivals, count));
}

}  // namespace treadle::backend::cuda
