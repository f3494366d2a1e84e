// Runs one matrix product on random data, and checks it against the reference.
#pragma once

#include <optional>

#include "selftest/array.h"
#include "selftest/quantized_data.h"

namespace treadle::selftest {

struct MatmulProblem {
  enum class Form { matmul, linear, gated };
  enum class Bias { none, column, row };

  Dims a;
  Dims b;  ///< [..., K, N], but [N, K] in the linear and gated forms.
  Form form = Form::matmul;
  DType a_type = DType::bf16;
  DType b_type = DType::bf16;
  bool f32_out = false;
  Layout a_layout;
  Layout b_layout;
  Layout out_layout;
  Bias bias = Bias::none;
  DType bias_type = DType::bf16;
  std::int64_t bias_offset = 0;
  Activation activation = Activation::none;
  float alpha = 1.0F;
  float beta = 0.0F;
  bool tf32 = false;
  bool constant_weights = false;
  /// Widens the bound by what the device may do to `a`: see rounding_errors().
  bool round_activations = false;
  /// Gives `a` values that a CPU's rounding keeps, and holds the result to the unrounded bound.
  bool rounds_exactly = false;
  /// `a` is such that rounding it to FP8 changes nothing, which makes that bound far tighter.
  bool exact_in_fp8 = false;
  /// An RMS norm ahead of the linear or gated form.
  bool normalized = false;
  /// Operands from -2 to 2, whose sums are exact: one lost term shows however deep K is.
  bool whole_numbers = false;
  Call call = Call::planned;
  /// Quantised weights, in the linear and gated forms. b_type is then a_type.
  std::optional<WeightKind> b_kind;
  std::optional<WeightKind> up_kind;
  bool batch_invariant = false;
};

std::int64_t multiply_adds(const MatmulProblem& problem);

void check_matmul(Context& context, const MatmulProblem& problem);

}  // namespace treadle::selftest
