#pragma once

#include "shared_types.h"

namespace treadle::backend::cuda {

/// A tensor [outer, token, head, :] in a kernel's parameters. Strides count elements.
struct StridedHeads {
  void* data;
  int64_t outer_stride;
  int64_t token_stride;
  int64_t head_stride;

  constexpr int64_t offset(int64_t outer, int64_t token, int64_t head) const {
    return outer * outer_stride + token * token_stride + head * head_stride;
  }
};

}  // namespace treadle::backend::cuda
