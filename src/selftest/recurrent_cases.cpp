// The gated delta rule and the causal convolution, against their definitions in float64.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "selftest/comparison.h"

namespace treadle::selftest {
namespace {

using Indices = std::vector<std::int64_t>;
constexpr std::int64_t kSlots = 6;

/// How the tokens of a case divide. Empty lists are left out of the call.
struct Batch {
  std::string name;
  std::int64_t tokens = 0;
  Indices starts;
  Indices slots;

  bool has_bad_starts() const {
    return !std::ranges::is_sorted(starts) || (!starts.empty() && starts.back() > tokens);
  }

  template <typename Options>
  Options options(Context& context, const Array& out) const {
    return {.out = out.tensor(),
            .starts = starts.empty() ? Tensor() : Array::indices(context, starts).tensor(),
            .slots = slots.empty() ? Tensor() : Array::indices(context, slots).tensor()};
  }

  /// Judges the rows of `out` that no sound sequence has, which are `width` wide, and calls
  /// `visit(first, end, slot)` for each sound one.
  template <typename Visit>
  void judge(Comparison& out, std::int64_t width, const Visit& visit) const {
    const auto expect_nan = [&](std::int64_t first, std::int64_t end) {
      for (std::int64_t index = first * width; index < end * width; ++index) {
        out.near(index, kNan, 0.0);
      }
    };
    if (has_bad_starts()) {
      expect_nan(0, tokens);
      return;
    }
    const Indices bounds = starts.empty() ? Indices{0, tokens} : starts;
    for (std::int64_t index = 0; index < tokens * width; ++index) {
      if (index < bounds.front() * width || index >= bounds.back() * width) {
        out.unwritten(index);
      }
    }
    for (std::int64_t number = 0; number + 1 < std::ssize(bounds); ++number) {
      const std::int64_t slot = slots.empty() ? number : slots[number];
      if (slot < -1 || slot >= kSlots) {
        expect_nan(bounds[number], bounds[number + 1]);
      } else {
        visit(bounds[number], bounds[number + 1], slot);
      }
    }
  }

  void expect_report(Context& context) const {
    if (name.starts_with("fault")) {
      context.expect_fault(has_bad_starts() ? "starts" : "in slots, at sequence 1");
    }
  }
};

std::vector<Batch> small_batches() {
  return {{"one", 70},
          {"steps", 4, {0, 1, 2, 3, 4}},
          {"mixed", 80, {2, 3, 3, 38, 40, 77}, {5, 99, 0, 3, -1}},
          {"fault_slot", 12, {0, 2, 9, 12}, {1, kSlots, 0}},
          {"fault_starts_backwards", 12, {0, 9, 2, 12}},
          {"fault_starts_beyond_tensor", 12, {0, 2, 13}}};
}

struct DeltaProblem {
  DType dtype = DType::bf16;
  int key_heads = 1;
  int value_heads = 2;
  int key_dim = 32;
  int value_dim = 32;
  /// The largest of -log_decay.
  float forgetting = 0.2F;
  Layout layout;
};

std::vector<double> normalized(const Array& array, std::int64_t row, double scale) {
  const std::int64_t width = array.shape()[2];
  std::vector<double> head(array.values().begin() + row * width,
                           array.values().begin() + (row + 1) * width);
  scale /= std::sqrt(std::inner_product(head.begin(), head.end(), head.begin(), 1e-6));
  std::ranges::transform(head, head.begin(), [=](double value) { return value * scale; });
  return head;
}

Array uniform(Context& context, DType dtype, const Dims& shape, float limit, const Layout& layout) {
  std::vector<float> values(count_of(shape));
  for (float& value : values) {
    value = limit * static_cast<float>(context.random.between(0, 1000)) / 1000;
  }
  return Array::input(context, dtype, shape, values, layout);
}

/// The rule never lengthens a column of S, so errors do not build up: each result is right to a few
/// roundings of its column's length. A kernel may round the operands of its products to q's type.
void check_delta_rule(Context& context, const DeltaProblem& problem, const Batch& batch) {
  const std::int64_t heads = problem.value_heads;
  const std::int64_t depth = problem.key_dim;
  const std::int64_t width = problem.value_dim;
  const Dims key_shape = {batch.tokens, problem.key_heads, depth};
  const Array q = Array::random(context, problem.dtype, key_shape, problem.layout);
  const Array k = Array::random(context, problem.dtype, key_shape, problem.layout, 3.0F);
  const Array v =
      Array::random(context, problem.dtype, {batch.tokens, heads, width}, problem.layout);
  const Array log_decay =
      uniform(context, DType::f32, {batch.tokens, heads}, -problem.forgetting, {});
  const Array beta = uniform(context, problem.dtype, {batch.tokens, heads}, 1.0F, kTransposed);
  const Array state =
      Array::random(context, DType::f32, {kSlots, heads, depth, width}, problem.layout, 0.3F);
  const Array out = Array::output(context, problem.dtype, v.shape(), problem.layout);
  const auto options = batch.options<DeltaRuleOptions>(context, out);
  context.trace([&] {
    gated_delta_rule(q.tensor(), k.tensor(), v.tensor(), log_decay.tensor(), beta.tensor(),
                     state.tensor(), context.stream, options);
  });
  batch.expect_report(context);

  const double root = std::sqrt(static_cast<double>(depth));
  const double relative_error =
      kSpread * 2 * unit_roundoff(problem.dtype) + 4 * summation_error(depth);
  std::vector<double> states(state.values().begin(), state.values().end());
  std::vector<double> state_errors(states.size());
  Comparison outputs("out", out);
  batch.judge(outputs, heads * width, [&](std::int64_t first, std::int64_t end, std::int64_t slot) {
    for (std::int64_t head = 0; head < heads && first < end; ++head) {
      const std::int64_t offset = (slot * heads + head) * depth * width;
      std::vector<double> scratch(depth * width);
      double* const matrix = slot < 0 ? scratch.data() : &states[offset];
      double size = 0.0;  // Of a typical element of S.
      for (std::int64_t token = first; token < end; ++token) {
        const std::int64_t row = token * heads + head;
        const std::int64_t key_row = row / (heads / problem.key_heads);
        const std::vector<double> query = normalized(q, key_row, 1 / root);
        const std::vector<double> key = normalized(k, key_row, 1.0);
        const double decay = std::exp(double{log_decay.values()[row]});
        std::vector<double> results(width);
        for (std::int64_t column = 0; column < width; ++column) {
          double delta = v.values()[row * width + column];
          for (std::int64_t index = 0; index < depth; ++index) {
            delta -= key[index] * (matrix[index * width + column] *= decay);
          }
          delta *= beta.values()[row];
          for (std::int64_t index = 0; index < depth; ++index) {
            results[column] +=
                query[index] * (matrix[index * width + column] += key[index] * delta);
          }
        }
        const double squares = std::inner_product(matrix, matrix + depth * width, matrix, 0.0);
        size = std::max(std::sqrt(squares / static_cast<double>(depth * width)), 1 / root);
        for (std::int64_t column = 0; column < width; ++column) {
          outputs.near(row * width + column, results[column], relative_error * size / root);
        }
      }
      if (slot >= 0) {
        std::fill_n(&state_errors[offset], depth * width, 2 * relative_error * size);
      }
    }
  });
  outputs.finish();
  Comparison kept("state", state);
  for (std::int64_t index = 0; index < std::ssize(states); ++index) {
    kept.near(index, states[index], state_errors[index]);
  }
  kept.finish();
}

struct ConvolutionProblem {
  DType dtype = DType::bf16;
  DType state_dtype = dtype;
  std::int64_t channels = 72;
  int taps = 4;
  bool plain = false;  ///< Without a bias and SiLU.
  Layout layout;
};

void check_convolution(Context& context, const ConvolutionProblem& problem, const Batch& batch) {
  const std::int64_t width = problem.channels;
  const std::int64_t history = problem.taps - 1;
  const Array x = Array::random(context, problem.dtype, {batch.tokens, width}, problem.layout);
  const Array weight = Array::random(context, problem.state_dtype, {width, problem.taps},
                                     problem.plain ? kTransposed : Layout{});
  const Array bias = problem.plain ? Array() : Array::random(context, DType::f32, {width});
  const Array state =
      Array::random(context, problem.state_dtype, {kSlots, history, width}, problem.layout);
  const Array out = Array::output(context, problem.dtype, x.shape(), problem.layout);
  auto options = batch.options<ConvolutionOptions>(context, out);
  options.bias = bias.tensor();
  options.activation = problem.plain ? Activation::none : Activation::silu;
  context.trace(
      [&] { causal_conv1d(x.tensor(), weight.tensor(), state.tensor(), context.stream, options); });
  batch.expect_report(context);

  std::vector<float> states = state.values();
  Comparison outputs("out", out);
  batch.judge(outputs, width, [&](std::int64_t first, std::int64_t end, std::int64_t slot) {
    std::vector<float> inputs(history * width);
    if (slot >= 0) {
      std::copy_n(states.begin() + slot * history * width, history * width, inputs.begin());
    }
    inputs.insert(inputs.end(), x.values().begin() + first * width,
                  x.values().begin() + end * width);
    for (std::int64_t index = 0; index < (end - first) * width; ++index) {
      double sum = bias ? bias.values()[index % width] : 0.0;
      double magnitude = std::abs(sum);
      for (int tap = 0; tap < problem.taps; ++tap) {
        const double term = double{inputs[index + tap * width]} *
                            weight.values()[index % width * problem.taps + tap];
        sum += term;
        magnitude += std::abs(term);
      }
      outputs.near(first * width + index, problem.plain ? sum : sum / (1 + std::exp(-sum)),
                   16 * kF32Roundoff * magnitude);
    }
    if (slot >= 0) {
      std::copy(inputs.end() - history * width, inputs.end(),
                states.begin() + slot * history * width);
    }
  });
  outputs.finish();
  expect_values("state", state, states);
}

}  // namespace

void add_recurrent_cases(Suite& suite) {
  const auto add_delta = [&](const char* group, const DeltaProblem& problem, const Batch& batch,
                             const char* force = "") {
    suite.add(
        fmt::format("delta_rule/{}/{}/{}_d{}_{}", group, batch.name, to_string(problem.dtype),
                    problem.key_dim, problem.value_dim),
        [=](Context& context) { check_delta_rule(context, problem, batch); },
        size_for(3 * batch.tokens * problem.value_heads * problem.key_dim * problem.value_dim),
        force);
  };
  const auto add_convolution = [&](const ConvolutionProblem& problem, const Batch& batch) {
    suite.add(
        fmt::format("convolution/{}/{}_{}x{}", batch.name, to_string(problem.dtype),
                    problem.channels, problem.taps),
        [=](Context& context) { check_convolution(context, problem, batch); },
        size_for(batch.tokens * problem.channels * problem.taps));
  };
  constexpr Layout kUnaligned{.padding = 1, .offset = 1};
  const DeltaProblem usual{.key_heads = 2, .value_heads = 4, .key_dim = 128, .value_dim = 128};
  for (const Batch& batch : small_batches()) {
    add_delta("plain", {}, batch);
    add_delta("plain", usual, batch);
    add_delta("unaligned", {DType::f32, 3, 3, 21, 70, 0.2F, kUnaligned}, batch);
    add_convolution({}, batch);
    add_convolution({DType::f16, DType::f32, 301, 8, true, kUnaligned}, batch);
    add_convolution({DType::f32, DType::f32, 5, 1}, batch);
  }
  const Batch long_batch{"long", 1500, {0, 1, 1100, 1164, 1500}, {4, 2, 0, 1}};
  add_delta("plain", usual, long_batch);
  add_delta("plain", {.key_dim = 80, .value_dim = 192}, long_batch);
  if (suite.device_kind == DeviceKind::cuda) {
    add_delta("portable", usual, long_batch, "family=portable");
  }
  add_delta("no_decay", {.dtype = DType::f16, .key_dim = 64, .value_dim = 64, .forgetting = 0.0F},
            long_batch);
  add_delta("fast_decay", {.key_dim = 64, .value_dim = 64, .forgetting = 40.0F}, long_batch);
  add_delta("plain", {.key_dim = 256, .value_dim = 256}, small_batches()[2]);
  add_delta("plain", {.dtype = DType::f32, .key_dim = 1, .value_dim = 1}, small_batches()[2]);
  add_convolution({.channels = 2048}, long_batch);
}

}  // namespace treadle::selftest
