// Merges kParts attention results: out = sum(exp(lse[i]) * values[i]) / sum(exp(lse[i])). A thread
// takes one vector of kVector elements, and loads it and its log-sum-exp from every part at once.
#include "config.h"
#include "layers/merge_params.h"
#include "vectors.cuh"

namespace treadle::backend::cuda {

constexpr int kVector = Config::kVector;
constexpr int kParts = Config::kParts;

/// `part` must be known when the kernel is compiled.
__device__ __forceinline__ Packed<float, kVector> load_part(int part, const void* base,
                                                            int64_t offset) {
  switch (Config::kPartTypes >> (2 * part) & 3) {
    case kMergeF16:
      return Packed<f16, kVector>::load(base, offset).as<float>();
    case kMergeBf16:
      return Packed<bf16, kVector>::load(base, offset).as<float>();
    default:
      return Packed<float, kVector>::load(base, offset);
  }
}

extern "C" __global__ void __launch_bounds__(kMergeThreads)
    merge(const __grid_constant__ MergeParams params) {
  const uint64_t vector = uint64_t{blockIdx.x} * kMergeThreads + threadIdx.x;
  const int64_t column = vector % params.vectors_per_head * kVector;
  const uint64_t row = vector / params.vectors_per_head;
  const int64_t head = row % params.heads;
  const int64_t token = row / params.heads % params.tokens;
  const int64_t sequence = row / params.heads / params.tokens;
  const auto offset_in = [&](const StridedHeads& view) {
    return view.offset(sequence, token, head);
  };
  allow_next_kernel();
  wait_for_previous_kernel();
  if (vector >= params.vectors) {
    return;
  }

  Packed<float, kVector> values[kParts];
  float lses[kParts];
  float largest = -infinity();
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const MergeParams::Part& source = params.parts[part];
    values[part] = load_part(part, source.values.data, offset_in(source.values) + column);
    lses[part] = static_cast<const float*>(source.lse.data)[offset_in(source.lse)];
    largest = fmaxf(largest, lses[part]);
  }

  float total = 0.0F;
  float sums[kVector] = {};
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    if (lses[part] != -infinity()) {
      const float weight = expf(lses[part] - largest);
      total += weight;
#pragma unroll
      for (int index = 0; index < kVector; ++index) {
        sums[index] += weight * values[part][index];
      }
    }
  }

  const float scale = total == 0.0F ? 0.0F : 1.0F / total;
  Packed<Config::Out, kVector>::from([&](int index) {
    return sums[index] * scale;
  }).store(params.out.values.data, offset_in(params.out.values) + column);
  if (column == 0 && params.out.lse.data != nullptr) {
    static_cast<float*>(params.out.lse.data)[offset_in(params.out.lse)] = largest + logf(total);
  }
}

}  // namespace treadle::backend::cuda
