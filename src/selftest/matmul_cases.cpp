#include "selftest/matmul_cases.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "selftest/comparison.h"

namespace treadle::selftest::matmul_cases {
namespace {

std::string name_of(const Dims& shape) {
  std::string name;
  for (const std::int64_t size : shape) {
    name += fmt::format("{}{}", name.empty() ? "" : "x", size);
  }
  return name;
}

MatmulProblem with_shape(MatmulProblem problem, Shape shape) {
  problem.a = {shape.m, shape.k};
  problem.b = problem.form == Form::matmul ? Dims{shape.k, shape.n} : Dims{shape.n, shape.k};
  return problem;
}

void add_edges(Suite& suite) {
  const MatmulProblem linear{.form = Form::linear};
  for (const int m :
       {1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 257}) {
    add_shapes(suite, "edges/m", linear, {{m, 136, 72}});
  }
  for (const int n : {1, 7, 8, 16, 33, 64, 120, 127, 128, 129, 248, 256, 264}) {
    add_shapes(suite, "edges/n", linear, {{1, n, 128}, {6, n, 128}, {70, n, 128}});
  }
  for (const int k : {1, 7, 8, 16, 24, 56, 63, 64, 65, 120, 128, 136, 256, 264, 1032}) {
    add_shapes(suite, "edges/k", linear, {{1, 40, k}, {6, 40, k}, {70, 40, k}});
  }
  add_shapes(
      suite, "exact", {.form = Form::linear, .f32_out = true, .whole_numbers = true},
      {{1, 1, 100'003}, {1, 24, 14'336}, {4, 24, 14'336}, {32, 64, 16'392}, {130, 136, 4104}});
}

void add_types(Suite& suite) {
  for (const DType a_type : kFloatingTypes) {
    for (const DType b_type : kFloatingTypes) {
      const MatmulProblem problem{.form = Form::linear, .a_type = a_type, .b_type = b_type};
      add_shapes(suite, "types", problem, {kOneRow, kTiles});
      if (a_type == b_type || a_type == DType::f32) {
        add_shapes(suite, "types", problem, {kFewRows});
      }
    }
  }
  add_shapes(suite, "tf32",
             {.form = Form::linear, .a_type = DType::f32, .b_type = DType::f32, .tf32 = true},
             {kFewRows, kTiles});
}

/// bf16 dot products, and the weights that they must leave to the other kernels.
void add_cpu_rounded(Suite& suite) {
  MatmulProblem problem{.form = Form::linear, .a_type = DType::f32, .round_activations = true};
  add_shapes(suite, "rounded", problem, {{1, 40, 64}, {16, 70, 576}, {101, 130, 1056}});
  problem.rounds_exactly = true;
  add_shapes(suite, "rounded/exact", problem,
             {{7, 1, 32}, {17, 33, 288}, {33, 50, 40}, {300, 47, 544}, {49, 300, 2080}});
  problem.bias = Bias::column;
  problem.beta = 1.0F;
  for (const int padding : {1, 6}) {
    problem.b_layout = {.padding = padding};
    add_shapes(suite, fmt::format("rounded/padded_by_{}", padding), problem, {{20, 45, 320}});
  }
  add_shapes(suite, "rounded/gated",
             {.form = Form::gated, .activation = Activation::silu, .round_activations = true},
             {{40, 90, 320}});
}

/// That the results are right. The cases under invariance/ show that they are the same.
void add_invariant(Suite& suite) {
  MatmulProblem problem = full_epilogue(Activation::gelu, Bias::column);
  problem.batch_invariant = true;
  add_shapes(suite, "invariant", problem, {kOneRow, {33, 5003, 328}, {3, 40, 9000}, kTiles});
  add(suite, "invariant", {.a = {3, 5, 72}, .b = {3, 72, 40}, .batch_invariant = true});
  add_shapes(suite, "invariant/int4",
             {.form = Form::linear,
              .b_kind = WeightKind{WeightFormat::int4, 128, GroupShift::zero_point},
              .batch_invariant = true},
             {{1, 72, 2304}, {70, 72, 2304}});
}

void add_layouts(Suite& suite) {
  const std::initializer_list<Shape> shapes = {kOneRow, {264, 1, 520}, kFewRows, kTiles};
  add_shapes(suite, "layout/nn", {}, shapes);
  add_shapes(suite, "layout/tn", {.a_layout = kTransposed}, shapes);
  add_shapes(suite, "layout/tt", {.a_layout = kTransposed, .b_layout = kTransposed}, {kTiles});
  add_shapes(suite, "layout/out_transposed", {.out_layout = kTransposed}, {kFewRows, kTiles});
  add_shapes(suite, "layout/padded",
             {.form = Form::linear,
              .a_layout = {.padding = 8},
              .b_layout = {.padding = 24},
              .out_layout = {.padding = 8}},
             {kFewRows, kTiles, {70, 37, 45}});
  add_shapes(suite, "layout/reversed",
             {.a_layout = {.steps = {-1, 1}},
              .b_layout = {.steps = {-1, -1}},
              .out_layout = {.steps = {-1, 2}}},
             {kOneRow, kTiles});
  add_shapes(suite, "layout/repeated",
             {.a_layout = {.steps = {0, 1}}, .b_layout = {.steps = {1, 0}}}, {kTiles});
  for (std::int64_t rows = 1; rows <= 17; ++rows) {
    const Layout sliced{.steps = {2, 2}};
    const Layout shifted{.offset = 1};
    MatmulProblem problem{.a = {3, rows, 64}, .b = {3, 64, 37}, .bias = Bias::column};
    problem.a_layout = problem.b_layout = sliced;
    add(suite, "layout/step_2", problem);
    problem.a_layout = problem.b_layout = problem.out_layout = shifted;
    problem.bias_offset = 1;
    add(suite, "layout/offset_1", problem);
  }
}

void add_broadcasts(Suite& suite) {
  const std::initializer_list<std::array<Dims, 2>> operands = {
      {{{3}, {3}}},
      {{{3}, {2, 3, 4}}},
      {{{2, 4, 3}, {3}}},
      {{{2, 1, 4, 3}, {5, 3, 6}}},
      {{{3, 40, 64}, {64, 72}}},
      {{{40, 64}, {3, 64, 72}}},
      {{{3, 136, 72}, {3, 72, 136}}},
      {{{2, 1, 2, 1, 2, 1, 3, 8}, {2, 1, 2, 1, 2, 8, 8}}},
      {{{70'000, 1, 2}, {70'000, 2, 1}}},
      {{{0, 8}, {8, 8}}},
      {{{8, 8}, {8, 0}}},
      {{{0, 8, 8}, {8, 8}}},
      {{{3, 2, 0}, {3, 0, 3}}},
      {{{17, 8}, {8, 17}}}};
  for (const auto& [a, b] : operands) {
    add(suite, "shapes", {.a = a, .b = b, .call = Call::direct});
  }
  add(suite, "shapes/bias", {.a = {3, 2, 0}, .b = {3, 0, 3}, .bias = Bias::column});
  add(suite, "shapes/row_bias", {.a = {3, 20, 64}, .b = {64, 72}, .bias = Bias::row});
  for (const std::int64_t rows : {1, 5, 40}) {
    add(suite, "shapes/shared_keys",
        {.a = {2, 2, 12, rows, 256}, .b = {2, 2, 1, 256, 24}, .b_layout = kTransposed});
  }
}

void add_epilogues(Suite& suite) {
  const std::initializer_list<std::pair<const char*, Activation>> activations = {
      {"relu", Activation::relu},
      {"gelu", Activation::gelu},
      {"gelu_tanh", Activation::gelu_tanh},
      {"silu", Activation::silu},
      {"tanh", Activation::tanh}};
  for (const auto& [name, activation] : activations) {
    add_shapes(suite, fmt::format("epilogue/{}", name),
               {.form = Form::linear,
                .f32_out = true,
                .bias = Bias::column,
                .bias_type = DType::f32,
                .activation = activation,
                .alpha = 2.0F},
               {kOneRow, kTiles});
  }
  add_shapes(suite, "epilogue/all", full_epilogue(Activation::gelu, Bias::column),
             {kOneRow, kFewRows, kTiles, {9, 16, 0}});
  add_shapes(suite, "epilogue/row_bias", full_epilogue(Activation::none, Bias::row),
             {{264, 1, 520}, kFewRows, kTiles});
  add_shapes(suite, "epilogue/residual",
             {.form = Form::linear, .beta = 1.0F, .constant_weights = true},
             {kOneRow, kFewRows, kTiles, {32, 1024, 2048}});

  const std::initializer_list<Shape> shapes = {kOneRow, kFewRows, {32, 264, 136}, kTiles};
  MatmulProblem gated{.form = Form::gated, .activation = Activation::silu};
  add_shapes(suite, "gated", gated, shapes);
  add_shapes(suite, "gated", gated, {{67, 37, 45}, {3, 8, 0}});
  gated.normalized = gated.constant_weights = true;
  add_shapes(suite, "normalized/gated", gated, shapes);
  add_shapes(suite, "normalized/linear",
             {.form = Form::linear, .bias = Bias::column, .normalized = true}, shapes);
  gated.a_type = DType::f32;
  add_shapes(suite, "normalized/gated", gated, {kOneRow, kFewRows});
  add_shapes(suite, "gated/alpha",
             {.form = Form::gated,
              .a_type = DType::f16,
              .b_type = DType::f16,
              .activation = Activation::gelu,
              .alpha = 0.5F,
              .call = Call::direct},
             {kOneRow, kTiles});
}

void add_large(Suite& suite) {
  add_shapes(suite, "large", {.form = Form::linear},
             {{1, 4096, 2048},
              {8, 4104, 2056},
              {64, 2048, 2048},
              {1, 50'257, 128},
              {33, 50'257, 64},
              {512, 1024, 2048},
              {3000, 4104, 328}});
  add_shapes(suite, "large/nn", {.a_type = DType::f16, .b_type = DType::f16},
             {{1, 2048, 2048}, {2056, 2304, 200}});
  add_shapes(suite, "large/epilogue", full_epilogue(Activation::gelu, Bias::column),
             {{2100, 3080, 136}});
  add_shapes(suite, "large/gated", {.form = Form::gated, .activation = Activation::silu},
             {{1, 2048, 2048}, {1100, 4104, 200}});
  add(suite, "large/batch", {.a = {37, 300, 72}, .b = {37, 72, 520}, .b_layout = kTransposed});
}

void add_calls(Suite& suite) {
  add_shapes(suite, "graph", {.form = Form::linear, .call = Call::graph},
             {kOneRow, kFewRows, kDeep, kTiles});
  add_shapes(suite, "repeat", {.form = Form::linear, .call = Call::repeated},
             {kOneRow, kFewRows, kDeep, kTiles});
}

void add_forced(Suite& suite, const std::string& label, const std::string& force,
                std::initializer_list<Shape> shapes) {
  const std::string group = "forced/" + label;
  const Shape first = *shapes.begin();
  add_shapes(suite, group, {.form = Form::linear}, shapes, force);
  add_shapes(suite, group + "/nn", {.a_type = DType::f16, .b_type = DType::f16}, shapes, force);
  add_shapes(suite, group, {.form = Form::linear, .a_type = DType::f32, .b_type = DType::f32},
             {first}, force);
  add_shapes(suite, group + "/epilogue", full_epilogue(Activation::gelu, Bias::column), {first},
             force);
  add_shapes(suite, group + "/gated", {.form = Form::gated, .activation = Activation::silu},
             {first}, force);
  add(suite, group + "/batch",
      {.a = {3, first.m, first.k}, .b = {2, 3, first.k, first.n}, .b_layout = kTransposed}, force);
}

void add_routes(Suite& suite) {
  add_forced(suite, "dot", "route=dot", {{1, 1, 4104}, {1, 1, 1}, {1, 1, 70'001}});
  add_forced(suite, "gemv", "route=gemv", {kOneRow, {264, 1, 520}, {1, 37, 45}});
  add_forced(suite, "wide_gemv", "route=wide_gemv", {{5, 72, 264}, {2, 264, 1032}, {8, 37, 45}});
  add_forced(suite, "split_k", "route=split_k", {{24, 40, 520}, kDeep, {65, 33, 1001}});
  add_shapes(suite, "forced/splits_3", {.form = Form::linear}, {kDeep, {24, 40, 200}},
             "route=split_k,splits=3");
  if (suite.device_kind != DeviceKind::cuda) {
    add_forced(suite, "tiled", "route=tiled", {{72, 72, 72}, {1, 8, 8}, {129, 131, 67}});
    return;
  }
  for (const char* family : {"portable", "hopper"}) {
    add_forced(suite, family, fmt::format("route=tiled,family={}", family),
               {kTiles, {1, 8, 8}, {129, 131, 67}, {1500, 2056, 200}});
  }
}

Layout random_layout(Random& random, bool is_output) {
  Layout layout = random.chance(0.4) ? kTransposed : Layout{};
  layout.padding = random.pick({0, 0, 1, 8});
  layout.offset = random.pick({0, 0, 1, 2, 4});
  if (random.chance(0.3)) {
    layout.steps = {random.pick({1, 2, -1, is_output ? 1 : 0}), random.pick({1, 2, -1}),
                    random.pick({1, 1, 3, -1})};
  }
  return layout;
}

MatmulProblem random_problem(Random& random) {
  const auto size = [&] { return random.between(1, random.pick({1, 8, 40, 150, 150})); };
  MatmulProblem problem;
  for (std::int64_t axes = random.pick({0, 0, 1, 2, 3}); axes > 0; --axes) {
    const std::int64_t batch = random.between(1, 3);
    problem.a.push_back(random.chance(0.3) ? 1 : batch);
    if (!problem.b.empty() || random.chance(0.7)) {
      problem.b.push_back(random.chance(0.3) ? 1 : batch);
    }
  }
  const Shape shape{size(), size(), size() * random.pick({1, 1, 8})};
  problem.a.push_back(shape.m);
  problem.a.push_back(shape.k);
  problem.b.push_back(shape.k);
  problem.b.push_back(shape.n);
  problem.a_type = kFloatingTypes[random.between(0, 2)];
  problem.b_type = random.chance(0.8) ? problem.a_type : kFloatingTypes[random.between(0, 2)];
  problem.f32_out = random.chance(0.2);
  problem.a_layout = random_layout(random, false);
  problem.b_layout = random_layout(random, false);
  problem.out_layout = random_layout(random, true);
  problem.bias = random.pick({Bias::none, Bias::column, Bias::row});
  problem.bias_type = kFloatingTypes[random.between(0, 2)];
  problem.bias_offset = random.between(0, 1);
  problem.activation = random.pick({Activation::none, Activation::relu, Activation::gelu_tanh});
  problem.alpha = random.pick({1.0F, 1.0F, -0.3F});
  problem.beta = random.pick({0.0F, 0.0F, 1.5F});
  problem.call = random.pick({Call::planned, Call::direct, Call::graph});
  return problem;
}

void check_known_activation(Context& context, Activation activation, float x, float expected) {
  const Array a = Array::input(context, DType::f32, {1, 1}, std::array{x});
  const Array b = Array::input(context, DType::f32, {1, 1}, std::array{1.0F});
  const Array out = Array::output(context, DType::f32, {1, 1});
  context.trace([&] {
    matmul(a.tensor(), b.tensor(), context.stream, {.out = out.tensor(), .activation = activation});
  });
  expect_values("out", out, std::array{expected}, 2e-6);
}

void check_known_activations(Context& context) {
  check_known_activation(context, Activation::gelu, -2.7F, -0.009361F);
  check_known_activation(context, Activation::gelu_tanh, -2.7F, -0.008888F);
  check_known_activation(context, Activation::gelu_tanh, 12.0F, 12.0F);
  for (const Activation activation : {Activation::gelu, Activation::gelu_tanh, Activation::silu}) {
    check_known_activation(context, activation, 1e4F, 1e4F);
    check_known_activation(context, activation, -1e4F, 0.0F);
  }
  check_known_activation(context, Activation::tanh, -1e4F, -1.0F);
}

/// The halves of K sum to -3 and 5: the epilogue must come once, after both.
void check_split_epilogue(Context& context) {
  constexpr std::int64_t kSide = 16;
  constexpr std::int64_t kDepth = 1024;
  std::vector<float> rows(kSide * kDepth);
  for (std::int64_t row = 0; row < kSide; ++row) {
    rows[row * kDepth] = -3.0F;
    rows[row * kDepth + kDepth - 1] = 5.0F;
  }
  const Array a = Array::input(context, DType::bf16, {kSide, kDepth}, rows);
  const Array b =
      Array::input(context, DType::bf16, {kSide, kDepth}, std::vector(kSide * kDepth, 1.0F));
  const Array bias = Array::input(context, DType::bf16, {kSide}, std::vector(kSide, 1.0F));
  const Array out = Array::output(context, DType::bf16, {kSide, kSide});
  context.trace([&] {
    linear(a.tensor(), b.tensor(), context.stream,
           {.out = out.tensor(), .bias = bias.tensor(), .activation = Activation::relu});
  });
  expect_values("out", out, std::vector(kSide * kSide, 3.0F));
}

/// Times a diagonal matrix of twos, every f32 keeps all of its bits, however small it is. A NaN
/// reaches its whole row, and an infinity becomes NaN only where it meets a zero.
void check_f32_is_exact(Context& context, bool tf32) {
  constexpr std::int64_t kSide = 72;
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  std::vector<float> values = context.random.values(kSide * kSide);
  for (float& value : values) {
    value = tf32 ? std::round(value * 64) : value * context.random.pick({1.0F, 1e-30F, 1e36F});
  }
  values[3 * kSide + 5] = -kInfinity;
  values[9 * kSide + 70] = std::nanf("");
  std::vector<float> twos(kSide * kSide);
  std::vector<float> expected(kSide * kSide);
  for (std::int64_t index = 0; index < kSide * kSide; ++index) {
    const bool is_spoiled = index / kSide == 3 || index / kSide == 9;
    twos[index] = index / kSide == index % kSide ? 2.0F : 0.0F;
    expected[index] = is_spoiled ? std::nanf("") : 2 * values[index];
  }
  expected[3 * kSide + 5] = -kInfinity;
  const Array a = Array::input(context, DType::f32, {kSide, kSide}, values);
  const Array b = Array::input(context, DType::f32, {kSide, kSide}, twos);
  const Array out = Array::output(context, DType::f32, {kSide, kSide});
  context.trace(
      [&] { linear(a.tensor(), b.tensor(), context.stream, {.out = out.tensor(), .tf32 = tf32}); });
  expect_values("out", out, expected);
}

/// The matrix repeats a block of a prime number of rows, so an offset that wraps reads another row.
void check_huge_gemv(Context& context) {
  constexpr std::int64_t kBlockRows = 257;
  constexpr std::int64_t kBlocks = 2048;
  constexpr std::int64_t kDepth = 4096;
  context.need_memory(kBlocks * kBlockRows * kDepth * 2 + (std::int64_t{1} << 28));
  const Array block = Array::random(context, DType::bf16, {kBlockRows, kDepth});
  const Array x = Array::random(context, DType::bf16, {kDepth});
  const Tensor matrix = Tensor::empty({kBlocks, kBlockRows, kDepth}, DType::bf16, context.stream);
  copy(block.tensor(), matrix, context.stream);
  const Array out = Array::output(context, DType::f32, {kBlocks * kBlockRows});
  context.trace([&] {
    matmul(matrix.reshape({-1, kDepth}), x.tensor(), context.stream, {.out = out.tensor()});
  });
  Comparison comparison("out", out);
  for (std::int64_t row = 0; row < kBlockRows; ++row) {
    double sum = 0.0;
    double magnitudes = 0.0;
    for (std::int64_t index = 0; index < kDepth; ++index) {
      const double term = double{block.values()[row * kDepth + index]} * x.values()[index];
      sum += term;
      magnitudes += std::abs(term);
    }
    for (std::int64_t copy = 0; copy < kBlocks; ++copy) {
      comparison.near(copy * kBlockRows + row, sum, summation_error(kDepth) * magnitudes);
    }
  }
  comparison.finish();
}

}  // namespace

void add(Suite& suite, const std::string& group, const MatmulProblem& problem,
         const std::string& force) {
  suite.add(
      fmt::format("matmul/{}/{}_{}@{}_{}", group, to_string(problem.a_type), name_of(problem.a),
                  to_string(problem.b_type), name_of(problem.b)),
      [problem](Context& context) { check_matmul(context, problem); },
      size_for(multiply_adds(problem)), force);
}

void add_shapes(Suite& suite, const std::string& group, const MatmulProblem& problem,
                std::initializer_list<Shape> shapes, const std::string& force) {
  for (const Shape shape : shapes) {
    add(suite, group, with_shape(problem, shape), force);
  }
}

MatmulProblem full_epilogue(Activation activation, Bias bias) {
  return {
      .form = Form::linear, .bias = bias, .activation = activation, .alpha = -0.75F, .beta = 0.5F};
}

}  // namespace treadle::selftest::matmul_cases

namespace treadle::selftest {

void add_matmul_cases(Suite& suite) {
  using namespace matmul_cases;
  add_edges(suite);
  add_types(suite);
  add_layouts(suite);
  if (suite.device_kind != DeviceKind::metal) {
    add_invariant(suite);
  }
  add_broadcasts(suite);
  add_epilogues(suite);
  add_large(suite);
  add_calls(suite);
  add_routes(suite);
  if (suite.device_kind == DeviceKind::cuda) {
    add_cuda_cases(suite);
  } else if (suite.device_kind == DeviceKind::cpu) {
    add_cpu_rounded(suite);
  }
  // On a GPU each random case is one more kernel to compile.
  for (int seed = 0; seed < (suite.device_kind == DeviceKind::cpu ? 200 : 30); ++seed) {
    Random random(seed);
    add(suite, fmt::format("random/{}", seed), random_problem(random));
  }
  suite.add("matmul/known/activations", check_known_activations);
  for (const bool tf32 : {false, true}) {
    suite.add(tf32 ? "matmul/known/tf32" : "matmul/known/exact_f32",
              [tf32](Context& context) { check_f32_is_exact(context, tf32); });
  }
  suite.add("matmul/known/split_epilogue", check_split_epilogue, Size::small,
            "route=split_k,splits=2");
  suite.add("matmul/huge/gemv", check_huge_gemv, Size::huge);
}

}  // namespace treadle::selftest
