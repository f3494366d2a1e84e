#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "backends/cuda/kernels/matmul/params.h"
#include "backends/specs.h"

namespace treadle::backend::cuda {

/// Batch sizes or strides, the fastest axis first.
using BatchAxes = std::array<std::int64_t, kMaxBatchAxes>;

/// Element [batch..., row, column]. Strides count elements, and are 0 for an axis of size 1.
struct Matrix {
  DType dtype = DType::f32;
  std::int64_t rows = 1;
  std::int64_t columns = 1;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  BatchAxes batch_strides{};
  int alignment = 16;

  Matrix transposed() const;
  /// Whether every row is contiguous, and starts at a multiple of `bytes` (or of 16, if less).
  bool has_aligned_rows(std::int64_t bytes = 16) const;
  /// Whether neighbours in a row lie at least as close together as neighbours in a column.
  bool runs_along_rows() const;
};

/// A MatmulSpec as the kernels see it: out[m, n] from a[m, k] and b[n, k].
struct Product {
  static Product as_given(const MatmulSpec& spec);
  /// Transposes the whole product where that puts a few rows on the side of `a`, or else makes the
  /// rows of `out` contiguous.
  static Product of(const MatmulSpec& spec);

  std::int64_t m() const { return a.rows; }
  std::int64_t n() const { return b.rows; }
  std::int64_t k() const { return a.columns; }
  std::int64_t batches() const;
  int weight_matrices() const { return up ? 2 : 1; }
  /// Whether both operands are f32, and may not be rounded.
  bool is_exact_f32() const { return a.dtype == DType::f32 && b.dtype == DType::f32 && !tf32; }

  int batch_axes = 0;
  BatchAxes batch_shape{1, 1, 1, 1, 1, 1};
  Matrix a;
  Matrix b;
  Matrix out;
  std::optional<Matrix> up;
  std::optional<Matrix> bias;
  std::optional<VectorLayout> norm_weight;
  Activation activation = Activation::none;
  float alpha = 1.0F;
  float beta = 0.0F;
  float norm_epsilon = 0.0F;
  bool tf32 = false;
  bool constant_weights = false;
  bool batch_invariant = false;
  bool transposed = false;  ///< `a` is then the spec's b, and `b` its a.
};

}  // namespace treadle::backend::cuda
