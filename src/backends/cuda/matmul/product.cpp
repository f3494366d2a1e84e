#include "backends/cuda/matmul/product.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace treadle::backend::cuda {
namespace {

/// Up to this many rows, a product is best served with them on the side of `a`, even though the
/// output is then written with a stride.
constexpr std::int64_t kFewRows = 32;

BatchAxes fastest_first(const Dims& axes, std::int64_t padding) {
  BatchAxes result;
  result.fill(padding);
  std::reverse_copy(axes.begin(), axes.end(), result.begin());
  return result;
}

Matrix matrix_of(const MatrixLayout& layout, std::int64_t rows, std::int64_t columns) {
  return {.dtype = layout.dtype,
          .rows = rows,
          .columns = columns,
          .row_stride = layout.row_stride,
          .column_stride = layout.column_stride,
          .batch_strides = fastest_first(layout.batch_strides, 0),
          .alignment = layout.alignment};
}

bool is_better_transposed(const Product& product) {
  if (product.up || product.norm_weight) {
    return false;
  }
  if (std::min(product.m(), product.n()) <= kFewRows) {
    return product.n() < product.m();
  }
  return !product.out.runs_along_rows();
}

}  // namespace

Matrix Matrix::transposed() const {
  Matrix result = *this;
  std::swap(result.rows, result.columns);
  std::swap(result.row_stride, result.column_stride);
  return result;
}

bool Matrix::has_aligned_rows(std::int64_t bytes) const {
  const std::int64_t unit = std::min<std::int64_t>(bytes, 16);
  const auto aligned = [&](std::int64_t stride) { return stride * size_of(dtype) % unit == 0; };
  return column_stride == 1 && alignment >= unit && aligned(row_stride) &&
         std::all_of(batch_strides.begin(), batch_strides.end(), aligned);
}

bool Matrix::runs_along_rows() const {
  return row_stride == 0 || (column_stride != 0 && std::abs(column_stride) <= std::abs(row_stride));
}

Product Product::as_given(const MatmulSpec& spec) {
  Product product;
  product.batch_axes = spec.batch.size();
  product.batch_shape = fastest_first(spec.batch, 1);
  product.a = matrix_of(spec.a, spec.m, spec.k);
  product.b = matrix_of(spec.b, spec.k, spec.n).transposed();
  product.out = matrix_of(spec.out, spec.m, spec.n);
  if (spec.up) {
    product.up = matrix_of(*spec.up, spec.k, spec.n).transposed();
  }
  if (spec.bias) {
    product.bias = matrix_of(*spec.bias, spec.m, spec.n);
  }
  product.norm_weight = spec.norm_weight;
  product.activation = spec.activation;
  product.alpha = spec.alpha;
  product.beta = spec.beta;
  product.norm_epsilon = spec.norm_epsilon;
  product.tf32 = spec.tf32 && !spec.batch_invariant();
  product.batch_invariant = spec.batch_invariant();
  product.constant_weights = spec.constant_weights;
  return product;
}

Product Product::of(const MatmulSpec& spec) {
  Product product = as_given(spec);
  if (is_better_transposed(product)) {
    product.transposed = true;
    product.constant_weights = false;
    std::swap(product.a, product.b);
    product.out = product.out.transposed();
    if (product.bias) {
      product.bias = product.bias->transposed();
    }
  }
  return product;
}

std::int64_t Product::batches() const {
  std::int64_t count = 1;
  for (const std::int64_t size : batch_shape) {
    count *= size;
  }
  return count;
}

}  // namespace treadle::backend::cuda
