#include "selftest/matmul_check.h"

#include <algorithm>
#include <cmath>

#include "selftest/activation_rounding.h"
#include "selftest/comparison.h"
#include "selftest/estimate.h"
#include "treadle/experimental.h"

namespace treadle::selftest {
namespace {

using Form = MatmulProblem::Form;
using Bias = MatmulProblem::Bias;

/// The reference computes every element, or as many as these allow, whichever is more.
constexpr double kReferenceMultiplyAdds = 3e6;
constexpr double kReferenceElements = 8192;
constexpr float kNormEpsilon = 1e-3F;

struct Sizes {
  Dims batch;
  Dims out;
  std::int64_t m = 1;
  std::int64_t n = 1;
  std::int64_t k = 0;
};

/// The size of a batch axis, counted back from the matrix axes; 1 if the operand lacks it.
std::int64_t batch_size(const Dims& shape, int from_last) {
  const int axis = shape.size() - 3 - from_last;
  return axis >= 0 ? shape[axis] : 1;
}

Sizes sizes_of(const MatmulProblem& problem) {
  const int a_rank = problem.a.size();
  const int b_rank = problem.b.size();
  Sizes sizes{.k = problem.a[a_rank - 1]};
  for (int from_last = std::max(a_rank, b_rank) - 3; from_last >= 0; --from_last) {
    const std::int64_t a_size = batch_size(problem.a, from_last);
    sizes.batch.push_back(a_size == 1 ? batch_size(problem.b, from_last) : a_size);
  }
  sizes.out = sizes.batch;
  if (a_rank > 1) {
    sizes.m = problem.a[a_rank - 2];
    sizes.out.push_back(sizes.m);
  }
  if (b_rank > 1) {
    sizes.n = problem.b[b_rank - (problem.form == Form::matmul ? 1 : 2)];
    sizes.out.push_back(sizes.n);
  }
  return sizes;
}

/// Which of an operand's matrices serves the result's matrix number `index`.
std::int64_t matrix_of(const Dims& shape, const Dims& batch, std::int64_t index) {
  std::int64_t matrix = 0;
  std::int64_t matrices = 1;
  for (int from_last = 0; from_last < batch.size(); ++from_last) {
    const std::int64_t size = batch[batch.size() - 1 - from_last];
    const std::int64_t own_size = batch_size(shape, from_last);
    matrix += own_size == 1 ? 0 : index % size * matrices;
    matrices *= own_size;
    index /= size;
  }
  return matrix;
}

/// b or up, which is one or the other.
struct Weights {
  Array dense;
  RandomWeight quantized;

  double operator[](std::int64_t index) const {
    return dense ? dense.values()[index] : quantized.values[index];
  }
};

/// A row of a, and how far round_activations may move each element.
struct LeftRow {
  std::vector<double> values;
  std::vector<double> errors;
};

class MatmulFixture {
 public:
  MatmulFixture(Context& context, const MatmulProblem& problem)
      : context_(context), problem_(problem), sizes_(sizes_of(problem)) {
    a_ = Array::input(context, problem.a_type, problem.a, a_values(), problem.a_layout);
    b_ = make_weights(problem.b_kind);
    if (problem.form == Form::gated) {
      up_ = make_weights(problem.up_kind);
    }
    if (problem.bias != Bias::none) {
      const Dims shape = problem.bias == Bias::row ? Dims{sizes_.m, 1} : Dims{sizes_.n};
      bias_ = Array::random(context, problem.bias_type, shape, {.offset = problem.bias_offset});
    }
    if (problem.normalized) {
      norm_weight_ = Array::random(context, problem.b_type, {sizes_.k});
    }
    const bool f32_out = problem.f32_out || problem.a_type != problem.b_type;
    out_ = Array::output(context, f32_out ? DType::f32 : problem.a_type, sizes_.out,
                         problem.out_layout);
    fill_out_if_read();
    options_ = {.out = out_.tensor(),
                .bias = bias_.tensor(),
                .activation = problem.activation,
                .alpha = problem.alpha,
                .beta = problem.beta,
                .tf32 = problem.tf32,
                .constant_weights = problem.constant_weights,
                .round_activations = problem.round_activations,
                .batch_invariant = problem.batch_invariant};
    if (problem.constant_weights) {
      context.stream.synchronize();
    }
  }

  void run() {
    if (problem_.call == Call::graph) {
      const Graph graph = Graph::record(context_.device, [&](Stream& stream) { call(stream); });
      context_.trace([&] { graph.replay(context_.stream); });
      check();
      a_.assign(a_values());
      out_.clear();
      fill_out_if_read();
      graph.replay(context_.stream);
    } else if (problem_.call == Call::direct || problem_.normalized) {
      context_.trace([&] { call(context_.stream); });
    } else {
      call_planned();
    }
    check();
  }

 private:
  std::vector<float> operand_values(const Dims& shape, float deviation) {
    std::vector<float> values =
        context_.random.values(count_of(shape), problem_.whole_numbers ? 1.0F : deviation);
    if (problem_.whole_numbers) {
      std::ranges::transform(values, values.begin(), [](float x) { return std::round(x); });
    }
    return values;
  }

  std::vector<float> a_values() {
    if (problem_.rounds_exactly) {
      return scaled_bytes();
    }
    std::vector<float> values = operand_values(problem_.a, problem_.normalized ? 3 : 1);
    if (problem_.exact_in_fp8) {
      make_exact_in_fp8(values, sizes_.k, context_.random);
    }
    return values;
  }

  /// Each 32 of a row are a power of two times integers, the largest of which is 127 or -127. Some
  /// hold nothing else, which tests sums in 16 bits for overflow.
  std::vector<float> scaled_bytes() {
    Random& random = context_.random;
    std::vector<float> values;
    while (std::ssize(values) < count_of(problem_.a)) {
      const std::int64_t count =
          std::min<std::int64_t>(32, sizes_.k - std::ssize(values) % sizes_.k);
      const float scale = random.pick({0x1p-8F, -0x1p-7F, 0x1p-6F, 0.0F});
      const std::int64_t least = random.chance(0.2) ? 127 : -127;
      const std::int64_t peak = random.between(0, count - 1);
      for (std::int64_t index = 0; index < count; ++index) {
        values.push_back(scale *
                         static_cast<float>(index == peak ? 127 : random.between(least, 127)));
      }
    }
    return values;
  }

  /// Scaled so that results lie where the activations bend.
  Weights make_weights(const std::optional<WeightKind>& kind) {
    const float deviation = 2.0F / std::sqrt(static_cast<float>(sizes_.k + 1));
    if (kind) {
      return {.quantized = random_weight(context_, *kind, problem_.b, deviation)};
    }
    return {.dense = Array::input(context_, problem_.b_type, problem_.b,
                                  operand_values(problem_.b, deviation), problem_.b_layout)};
  }

  void fill_out_if_read() {
    if (problem_.beta != 0.0F) {
      out_.assign(context_.random.values(count_of(sizes_.out)));
    }
  }

  void call(Stream& stream) const {
    if (problem_.form == Form::matmul) {
      matmul(a_.tensor(), b_.dense.tensor(), stream, options_);
    } else if (problem_.b_kind) {
      call_linear(b_.quantized.weight, up_.quantized.weight, stream);
    } else {
      call_linear(b_.dense.tensor(), up_.dense.tensor(), stream);
    }
  }

  template <typename Weight>
  void call_linear(const Weight& b, const Weight& up, Stream& stream) const {
    const Tensor& a = a_.tensor();
    const experimental::InputNorm norm{norm_weight_.tensor(), kNormEpsilon};
    if (problem_.form == Form::linear && problem_.normalized) {
      experimental::normalized_linear(a, norm, b, stream, options_);
    } else if (problem_.form == Form::linear) {
      linear(a, b, stream, options_);
    } else if (problem_.normalized) {
      experimental::normalized_gated_linear(a, norm, b, up, stream, options_);
    } else {
      gated_linear(a, b, up, stream, options_);
    }
  }

  void call_planned() {
    const Tensor& b = b_.dense.tensor();
    if (problem_.up_kind) {
      call_with_plan<QuantizedGatedLinearPlan>(b_.quantized.weight, up_.quantized.weight);
    } else if (problem_.b_kind) {
      call_with_plan<QuantizedLinearPlan>(b_.quantized.weight);
    } else if (problem_.form == Form::gated) {
      call_with_plan<GatedLinearPlan>(b, up_.dense.tensor());
    } else {
      call_with_plan<MatmulPlan>(problem_.form == Form::linear ? b.transpose() : b);
    }
  }

  template <typename ProductPlan, typename... Weight>
  void call_with_plan(const Weight&... weights) {
    const ProductPlan plan(a_.tensor(), weights..., options_);
    const auto call = [&](const Buffer& workspace) {
      plan.run(a_.tensor(), weights..., context_.stream, options_, workspace);
    };
    run_planned(context_, problem_.call, plan.workspace_bytes(), call, {&out_});
  }

  /// The relative error that each term may have from the rounding of its operands.
  double operand_error() const {
    const double tf32_error = problem_.tf32 ? 0x1p-9 : 0.0;
    const double norm_error = 2 * unit_roundoff(problem_.a_type);
    return tf32_error + (problem_.normalized ? norm_error : 0.0);
  }

  /// Row `row` of a, after the norm if there is one.
  LeftRow left_row(std::int64_t row) const {
    const float* first = a_.values().data() + row * sizes_.k;
    std::vector<double> values(first, first + sizes_.k);
    if (problem_.normalized) {
      double squares = 0.0;
      for (const double value : values) {
        squares += value * value;
      }
      const double scale = 1 / std::sqrt(squares / static_cast<double>(sizes_.k) + kNormEpsilon);
      for (std::int64_t index = 0; index < sizes_.k; ++index) {
        values[index] *= scale * norm_weight_.values()[index];
      }
    }
    std::vector<double> errors(values.size());
    if (problem_.round_activations && !problem_.rounds_exactly) {
      errors = rounding_errors(values, problem_, context_.device.info().kind);
    }
    return {std::move(values), std::move(errors)};
  }

  /// alpha times the product of a row of a with a column of b or up.
  Estimate product(const LeftRow& left, const Weights& weights, std::int64_t matrix,
                   std::int64_t column) const {
    const bool is_row_major = problem_.form == Form::matmul;
    const std::int64_t first =
        matrix * sizes_.k * sizes_.n + column * (is_row_major ? 1 : sizes_.k);
    const std::int64_t step = is_row_major ? sizes_.n : 1;
    double sum = 0.0;
    double magnitudes = 0.0;
    double squares = 0.0;
    double rounding_squares = 0.0;
    for (std::int64_t index = 0; index < sizes_.k; ++index) {
      const double weight = weights[first + index * step];
      const double term = left.values[index] * weight;
      const double rounding = left.errors[index] * weight;
      rounding_squares += rounding * rounding;
      sum += term;
      magnitudes += std::abs(term);
      squares += term * term;
    }
    double error = problem_.whole_numbers ? 0.0 : summation_error(sizes_.k) * magnitudes;
    error += operand_error() * (kSpread * std::sqrt(squares) + std::abs(sum));
    error += kSpread * std::sqrt(rounding_squares);
    return {problem_.alpha * sum, std::abs(problem_.alpha) * error};
  }

  Estimate reference(const LeftRow& left, std::int64_t matrix, std::int64_t row,
                     std::int64_t column, std::int64_t index) const {
    Estimate sum = product(left, b_, matrix, column);
    if (problem_.form == Form::gated) {
      const Estimate gate = activate(problem_.activation, sum);
      const Estimate up = product(left, up_, matrix, column);
      const double value = gate.value * up.value;
      return {value, std::abs(gate.value) * up.error +
                         (std::abs(up.value) + up.error) * gate.error +
                         4 * kF32Roundoff * std::abs(value)};
    }
    const double old = problem_.beta == 0.0F ? 0.0 : double{problem_.beta} * out_.values()[index];
    const double bias = bias_ ? bias_.values()[problem_.bias == Bias::row ? row : column] : 0.0;
    sum.error += 4 * kF32Roundoff * (std::abs(sum.value) + std::abs(old) + std::abs(bias));
    sum.value += old + bias;
    return activate(problem_.activation, sum);
  }

  void check() {
    Comparison comparison("out", out_);
    const double wanted =
        std::max(kReferenceElements, kReferenceMultiplyAdds / static_cast<double>(sizes_.k + 8));
    const auto gap = static_cast<std::int64_t>(static_cast<double>(count_of(sizes_.out)) / wanted);
    for (std::int64_t batch = 0; batch < count_of(sizes_.batch); ++batch) {
      const std::int64_t a_matrix = matrix_of(problem_.a, sizes_.batch, batch);
      const std::int64_t b_matrix = matrix_of(problem_.b, sizes_.batch, batch);
      for (std::int64_t row = 0; row < sizes_.m; ++row) {
        const LeftRow left = left_row(a_matrix * sizes_.m + row);
        // The last row is always checked in full, and some of the last column.
        const std::int64_t skip = row == sizes_.m - 1 ? 0 : 2 * gap;
        std::int64_t column = sizes_.n - 1 - (row % 8 == 0 ? 0 : context_.random.between(0, skip));
        for (; column >= 0; column -= 1 + context_.random.between(0, skip)) {
          const std::int64_t index = (batch * sizes_.m + row) * sizes_.n + column;
          const Estimate expected = reference(left, b_matrix, row, column, index);
          comparison.near(index, expected.value, expected.error);
        }
      }
    }
    comparison.finish();
  }

  Context& context_;
  const MatmulProblem& problem_;
  const Sizes sizes_;
  Array a_;
  Weights b_;
  Weights up_;
  Array bias_;
  Array norm_weight_;
  Array out_;
  MatmulOptions options_;
};

}  // namespace

std::int64_t multiply_adds(const MatmulProblem& problem) {
  const Sizes sizes = sizes_of(problem);
  // Few rows cost about as much as a tile of them.
  return count_of(sizes.batch) * std::max<std::int64_t>(sizes.m, 8) *
         std::max<std::int64_t>(sizes.n, 8) * sizes.k;
}

void check_matmul(Context& context, const MatmulProblem& problem) {
  MatmulFixture(context, problem).run();
}

}  // namespace treadle::selftest
