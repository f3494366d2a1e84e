#include "backends/cuda/matmul/arguments.h"

#include <algorithm>

#include "core/integers.h"

namespace treadle::backend::cuda {

int output_vector(const Product& product, bool partial) {
  for (const int count : {4, 2}) {
    if (product.n() % count == 0 &&
        (partial || product.out.has_aligned_rows(count * size_of(product.out.dtype)))) {
      return count;
    }
  }
  return 1;
}

Constants epilogue_constants(const Product& product, bool partial, int out_vector) {
  const bool has_bias = product.bias && !partial;
  Constants constants;
  constants.set("Out", partial ? DType::f32 : product.out.dtype)
      .set("Bias", has_bias ? product.bias->dtype : DType::f32)
      .set("kBatched", product.batch_axes > 0)
      .set("kGated", product.up.has_value())
      .set("kHasBias", has_bias)
      .set("kHasBeta", product.beta != 0.0F && !partial)
      .set("kActivation", static_cast<int>(partial ? Activation::none : product.activation))
      .set("kPartial", partial)
      .set("kOutVector", out_vector)
      .set_invariant(product.batch_invariant);
  return constants;
}

MatrixParams matrix_params(const Matrix& matrix) {
  MatrixParams params{};
  params.row_stride = matrix.row_stride;
  params.column_stride = matrix.column_stride;
  std::copy(matrix.batch_strides.begin(), matrix.batch_strides.end(), params.batch_strides);
  return params;
}

MatmulParams product_params(const Product& product) {
  MatmulParams params{};
  params.m = product.m();
  params.n = product.n();
  params.k = product.k();
  params.splits = 1;
  params.alpha = product.alpha;
  params.beta = product.beta;
  params.norm_epsilon = product.norm_epsilon;
  params.a = matrix_params(product.a);
  params.b = matrix_params(product.b);
  params.up = matrix_params(product.up.value_or(Matrix{}));
  params.out = matrix_params(product.out);
  params.bias = matrix_params(product.bias.value_or(Matrix{}));
  params.batch_axes = product.batch_axes;
  std::copy(product.batch_shape.begin(), product.batch_shape.end(), params.batch_shape);
  return params;
}

Dim3 grid_of(std::int64_t blocks) {
  const std::int64_t rows = ceil_div(blocks, std::int64_t{1} << 30);
  return {ceil_div(blocks, rows), rows};
}

}  // namespace treadle::backend::cuda
