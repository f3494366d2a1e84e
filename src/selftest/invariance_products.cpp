// batch_invariant in matrix products and experts.
#include <algorithm>
#include <cmath>

#include "selftest/gguf_data.h"
#include "selftest/invariance.h"
#include "treadle/experimental.h"

namespace treadle::selftest::invariance {
namespace {

constexpr std::int64_t kRows = 200;
using Pieces = std::vector<Piece>;

enum class Form { linear, matmul, gated, normalized, epilogue };

struct Problem {
  Form form = Form::linear;
  DType x = DType::bf16;
  DType weight = DType::bf16;
  std::int64_t n = 264;
  std::int64_t k = 1160;
  /// An f32 result shows every difference, but a 16-bit one has epilogues of its own.
  DType out = DType::f32;
  Layout x_layout{};
  std::optional<WeightKind> quantized{};
  bool rounds = false;
};

float deviation_for(std::int64_t k) {
  return 1 / std::sqrt(static_cast<float>(k));
}

QuantizedWeight quantized_weight(Context& context, const WeightKind& kind, const Dims& shape) {
  const float deviation = deviation_for(shape[1]);
  return (kind.format >= WeightFormat::q4_0
              ? random_gguf_weight(context, kind.format, shape, deviation)
              : random_weight(context, kind, shape, deviation))
      .weight;
}

template <typename Weight>
void compare_products(Context& context, const Problem& problem, const Pieces& pieces,
                      bool batch_invariant, const Weight& weight, const Weight& up) {
  const Array x = Array::random(context, problem.x, {kRows, problem.k}, problem.x_layout);
  const Array norm = Array::random(context, problem.x, {problem.k});
  const Array bias = Array::random(context, problem.x, {problem.n});
  const std::vector<float> old = context.random.values(kRows * problem.n);
  compare_pieces(context, kRows, pieces, [&](const Piece& piece) {
    Array out = Array::output(context, problem.out, {piece.count, problem.n});
    MatmulOptions options{.out = out.tensor(),
                          .tf32 = true,
                          .constant_weights = true,
                          .round_activations = problem.rounds,
                          .batch_invariant = batch_invariant};
    if (problem.form == Form::epilogue) {
      out.assign(piece.of(old, problem.n));
      options.bias = bias.tensor();
      options.activation = Activation::gelu;
      options.alpha = 0.7F;
      options.beta = 1.1F;
    }
    if (problem.form == Form::gated) {
      options.activation = Activation::silu;
      gated_linear(piece.of(x), weight, up, context.stream, options);
    } else if (problem.form == Form::normalized) {
      experimental::normalized_linear(piece.of(x), {norm.tensor()}, weight, context.stream,
                                      options);
    } else {
      linear(piece.of(x), weight, context.stream, options);
    }
    return out.fetch();
  });
}

Body product_case(const Problem& problem, const Pieces& pieces) {
  return [=](Context& context, bool batch_invariant) {
    const auto compare = [&](const auto& make_weight) {
      const auto weight = make_weight();
      const auto up = problem.form == Form::gated ? make_weight() : weight;
      context.stream.synchronize();
      compare_products(context, problem, pieces, batch_invariant, weight, up);
    };
    if (problem.quantized) {
      compare(
          [&] { return quantized_weight(context, *problem.quantized, {problem.n, problem.k}); });
      return;
    }
    compare([&] {
      return Array::random(context, problem.weight, {problem.n, problem.k},
                           problem.form == Form::matmul ? kTransposed : Layout(),
                           deviation_for(problem.k))
          .tensor();
    });
  };
}

void add_dense_cases(Suite& suite, const Pieces& pieces) {
  using enum DType;
  add_with_control(suite, "linear/bf16", product_case({}, pieces));
  const std::pair<const char*, Problem> problems[] = {
      {"linear/f16", {.x = f16, .weight = f16}},
      {"linear/f32", {.x = f32, .weight = f32}},
      {"linear/f32_bf16", {.x = f32, .k = 1152, .rounds = true}},
      {"linear/deep", {.n = 24, .k = 9000}},
      {"linear/wide", {.n = 6000, .k = 328}},
      {"linear/one_column", {.n = 1}},
      {"linear/unaligned", {.n = 77, .k = 333}},
      {"linear/columns_first", {.x_layout = kTransposed}},
      {"linear/epilogue", {.form = Form::epilogue, .out = bf16}},
      {"linear/normalized", {.form = Form::normalized}},
      {"matmul", {.form = Form::matmul}},
      {"gated_linear", {.form = Form::gated, .out = bf16}}};
  for (const auto& [name, problem] : problems) {
    add(suite, name, product_case(problem, pieces));
  }
  const Pieces on_cuda{{0, 5, "family=portable"},
                       {0, kRows, "family=portable"},
                       {3, 40, "route=tiled"},
                       {3, 40, "box_rows=64,tile_k=64"}};
  const Pieces on_cpu{{0, kRows, "row_block=7,column_block=48"}, {3, 40, "row_block=40"}};
  add(suite, "linear/routes",
      product_case({}, suite.device_kind == DeviceKind::cuda ? on_cuda : on_cpu));
  if (suite.device_kind == DeviceKind::cuda) {
    add(suite, "linear/tilings",
        product_case({.form = Form::epilogue, .out = bf16},
                     {{0, kRows, "swap_ab=0,tile_m=128,tile_n=256"},
                      {0, kRows, "swap_ab=1,tile_m=104,tile_n=128,ping_pong=1"},
                      {0, kRows, "family=portable"}}));
  }
}

void add_quantized_cases(Suite& suite, const Pieces& pieces) {
  using enum WeightFormat;
  const WeightKind usual{int4, 128, GroupShift::zero_point};
  const auto with = [](const WeightKind& kind, Form form = Form::linear) {
    return Problem{.form = form, .n = 136, .k = 2304, .quantized = kind};
  };
  const bool is_cpu = suite.device_kind == DeviceKind::cpu;
  add_with_control(suite, "quantized/normalized",
                   product_case(with(usual, Form::normalized), pieces));
  add(suite, "quantized/gated", product_case(with(usual, Form::gated), pieces));
  add(suite, "quantized/epilogue", product_case(with(usual, Form::epilogue), pieces));
  for (const Form form : {Form::gated, Form::epilogue}) {
    Problem problem = with({fp8, kWholeRow, GroupShift::none, DType::f32}, form);
    problem.out = DType::bf16;
    problem.rounds = true;
    add(suite, form == Form::gated ? "quantized/fp8/gated" : "quantized/fp8/epilogue",
        product_case(problem, pieces));
  }
  for (const WeightKind& kind :
       {WeightKind{int4, 32, GroupShift::offset, DType::f16, true}, WeightKind{int8, kWholeRow},
        WeightKind{fp8_block, 128, GroupShift::none, DType::f32}, WeightKind{mxfp4, 32},
        WeightKind{q4_k}, WeightKind{q6_k}}) {
    Problem problem = with(kind);
    if (is_cpu || kind.format == fp8_block) {
      add(suite, fmt::format("quantized/{}/exact", to_string(kind.format)),
          product_case(problem, pieces));
    }
    problem.rounds = true;
    add(suite, fmt::format("quantized/{}", to_string(kind.format)), product_case(problem, pieces));
  }
}

/// Routes the tokens too.
Body experts_case(const std::optional<WeightKind>& kind) {
  return [=](Context& context, bool batch_invariant) {
    constexpr std::int64_t kExperts = 16;
    constexpr std::int64_t kHidden = 512;
    constexpr std::int64_t kWidth = 128;
    const auto weights = [&](bool is_stacked, std::int64_t n, std::int64_t k) -> ExpertWeights {
      if (!kind) {
        return Array::random(context, DType::bf16, is_stacked ? Dims{kExperts, n, k} : Dims{n, k},
                             {}, deviation_for(k))
            .tensor();
      }
      std::vector<QuantizedWeight> matrices(is_stacked ? kExperts : 1);
      for (QuantizedWeight& matrix : matrices) {
        matrix = quantized_weight(context, *kind, {n, k});
      }
      return is_stacked ? QuantizedWeight::stack(matrices, context.stream) : matrices.front();
    };
    const ExpertWeights gate = weights(true, kWidth, kHidden);
    const ExpertWeights up = weights(true, kWidth, kHidden);
    const ExpertWeights down = weights(true, kHidden, kWidth);
    ExpertsOptions options{.shared_gate = weights(false, kWidth, kHidden),
                           .shared_up = weights(false, kWidth, kHidden),
                           .shared_down = weights(false, kHidden, kWidth),
                           .round_activations = true,
                           .batch_invariant = batch_invariant};
    const Array x = Array::random(context, DType::bf16, {kRows, kHidden});
    const Array logits = Array::random(context, DType::f32, {kRows, kExperts});
    const Piece pieces[] = {{199, 1}, {5, 20}};
    compare_pieces(context, kRows, pieces, [&](const Piece& piece) {
      const Array out = Array::output(context, DType::f32, {piece.count, kHidden});
      options.out = out.tensor();
      const Routing routing = route(piece.of(logits), 3, context.stream);
      experts(piece.of(x), gate, up, down, routing.ids, routing.weights, context.stream, options);
      return out.fetch();
    });
  };
}

void grouped_case(Context& context, bool batch_invariant) {
  constexpr std::int64_t kColumns = 136;
  constexpr std::int64_t kDepth = 520;
  const Array x = Array::random(context, DType::f16, {kRows, kDepth});
  const Array weight = Array::random(context, DType::f16, {4, kColumns, kDepth});
  const Piece pieces[] = {{0, 1}, {2, 6}, {100, 70}};
  compare_pieces(context, kRows, pieces, [&](const Piece& piece) {
    std::vector<std::int64_t> starts{0, 4, 5, 160, kRows};
    for (std::int64_t& start : starts) {
      start = std::clamp<std::int64_t>(start - piece.first, 0, piece.count);
    }
    const Array out = Array::output(context, DType::f32, {piece.count, kColumns});
    grouped_linear(piece.of(x), weight.tensor(), Array::indices(context, starts).tensor(),
                   context.stream, {.out = out.tensor(), .batch_invariant = batch_invariant});
    return out.fetch();
  });
}

}  // namespace

void add_product_cases(Suite& suite) {
  const Pieces pieces{{0, 1}, {199, 1}, {8, 2}, {21, 5}, {40, 33}, {101, 70}};
  add_dense_cases(suite, pieces);
  add_quantized_cases(suite, pieces);
  add_with_control(suite, "experts/bf16", experts_case({}));
  add(suite, "experts/int4",
      experts_case(WeightKind{WeightFormat::int4, 128, GroupShift::zero_point}));
  add(suite, "experts/fp8_block",
      experts_case(WeightKind{WeightFormat::fp8_block, 128, GroupShift::none, DType::f32}));
  add(suite, "grouped_linear", grouped_case);
}

}  // namespace treadle::selftest::invariance
