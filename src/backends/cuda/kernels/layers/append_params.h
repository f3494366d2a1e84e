#pragma once

#include "layers/heads_view.h"
#include "pool_scale.h"

namespace treadle::backend::cuda {

constexpr int kAppendThreads = 128;

struct AppendParams {
  StridedHeads q;
  StridedHeads q_out;
  StridedHeads k;
  StridedHeads v;
  StridedHeads k_pages;
  StridedHeads v_pages;
  PoolScaleView k_scale;
  PoolScaleView v_scale;
  const int32_t* slots;  ///< Null if there are no keys.
  const int32_t* positions;
  const float* frequencies;
  const void* q_norm;
  const void* k_norm;
  FaultWord* faults;
  int64_t tokens;
  int64_t pool_slots;
  uint32_t page_size;
  uint32_t heads;  ///< Of q.
  uint32_t kv_heads;
  float rotary_scale;
  float epsilon;
};

}  // namespace treadle::backend::cuda
