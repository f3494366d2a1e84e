// Copies a relative bias into the form that a prefill kernel reads fastest. Each entry becomes a
// pair of floats, its own and the next one's, and the ends are repeated. A block of scores then
// needs one load for two columns, and no clamp but that of its first.
#include "attention/params.h"
#include "common.cuh"
#include "config.h"

namespace treadle::backend::cuda {

extern "C" __global__ void __launch_bounds__(BiasPairsParams::kThreads)
    attention_bias_pairs(const __grid_constant__ BiasPairsParams params) {
  const int64_t pair = int64_t{blockIdx.x} * BiasPairsParams::kThreads + threadIdx.x;
  const int64_t place = pair / params.interleaved_heads;
  const int64_t head =
      place / params.entries * params.interleaved_heads + pair % params.interleaved_heads;
  const auto value_at = [&](int64_t entry) {
    const int64_t column =
        min(max(entry - BiasPairsParams::kPadding, int64_t{0}), int64_t{2} * params.radius);
    return params.factor * to_float(static_cast<const Config::BiasElement*>(
                               params.table)[head * params.table_stride + column]);
  };
  allow_next_kernel();
  wait_for_previous_kernel();
  if (head < params.heads) {
    const int64_t entry = place % params.entries;
    reinterpret_cast<float2*>(params.pairs)[pair] = {value_at(entry), value_at(entry + 1)};
  }
}

}  // namespace treadle::backend::cuda
