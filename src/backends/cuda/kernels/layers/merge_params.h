#pragma once

#include "layers/heads_view.h"

namespace treadle::backend::cuda {

constexpr int kMergeThreads = 128;
constexpr int kMergeMaxParts = 8;

/// Config::kPartTypes has one of these for each part, in two bits, the first part's lowest.
enum MergePartType { kMergeF32, kMergeF16, kMergeBf16 };

struct MergeParams {
  struct Part {
    StridedHeads values;
    StridedHeads lse;
  };

  Part parts[kMergeMaxParts];
  Part out;          ///< Its log-sum-exp may be null.
  uint64_t vectors;  ///< In all of the result.
  uint64_t vectors_per_head;
  uint64_t heads;
  uint64_t tokens;
};

}  // namespace treadle::backend::cuda
