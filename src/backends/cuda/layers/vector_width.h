#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "backends/cuda/kernels/layers/heads_view.h"
#include "backends/specs.h"

namespace treadle::backend::cuda {

/// Finds how many elements the kernels' `Packed` vectors may have, for all tensors of a call: at
/// most 16 bytes of the narrowest type.
class VectorWidth {
 public:
  /// Vectors must divide `length`.
  explicit VectorWidth(std::int64_t length) { divide(length); }

  /// Vectors must divide `count`, a length or a stride.
  VectorWidth& divide(std::int64_t count) {
    while (count % allowed_ != 0) {
      allowed_ /= 2;
    }
    return *this;
  }

  VectorWidth& fit(DType dtype, int alignment) {
    const auto element_bytes = static_cast<int>(size_of(dtype));
    narrowest_bytes_ = std::min(narrowest_bytes_, element_bytes);
    return alignment >= kAccessBytes ? *this : divide(std::max(alignment / element_bytes, 1));
  }
  VectorWidth& fit(const VectorLayout& layout) { return fit(layout.dtype, layout.alignment); }
  VectorWidth& fit(const RowsLayout& layout) {
    return fit(layout.dtype, layout.alignment).divide(layout.row_stride);
  }
  VectorWidth& fit(DType dtype, const HeadsLayout& layout) {
    return fit(dtype, layout.alignment)
        .divide(layout.outer_stride)
        .divide(layout.token_stride)
        .divide(layout.head_stride);
  }
  template <typename Layout>
  VectorWidth& fit(const std::optional<Layout>& layout) {
    return layout ? fit(*layout) : *this;
  }

  int elements() const { return std::min(allowed_, kAccessBytes / narrowest_bytes_); }

 private:
  static constexpr int kAccessBytes = 16;

  int allowed_ = kAccessBytes;
  int narrowest_bytes_ = kAccessBytes;
};

/// Without its address.
inline StridedHeads view_of(const HeadsLayout& layout) {
  return {nullptr, layout.outer_stride, layout.token_stride, layout.head_stride};
}

}  // namespace treadle::backend::cuda
