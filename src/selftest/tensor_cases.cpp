// Copy and fill.
#include <cmath>

#include "selftest/comparison.h"

namespace treadle::selftest {
namespace {

struct CopyProblem {
  Dims shape;
  DType from = DType::f32;
  DType to = DType::f32;
  Layout source;
  Layout target;
};

std::vector<float> values_for(Context& context, DType dtype, std::int64_t count) {
  std::vector<float> values = context.random.values(count, 100.0F);
  if (!is_floating(dtype)) {
    for (float& value : values) {
      value = dtype == DType::boolean ? static_cast<float>(value > 0) : std::round(value);
    }
  }
  return values;
}

void copy_and_check(Context& context, const Array& source, const Array& target) {
  context.trace([&] { copy(source.tensor(), target.tensor(), context.stream); });
  std::vector<float> expected(count_of(target.shape()));
  for (std::size_t index = 0; index < expected.size(); ++index) {
    expected[index] = rounded(source.values()[index % source.values().size()], target.dtype());
  }
  expect_values("target", target, expected);
}

void add_copy(Suite& suite, const std::string& name, const CopyProblem& problem) {
  suite.add(
      fmt::format("tensor/copy/{}/{}_to_{}", name, to_string(problem.from), to_string(problem.to)),
      [problem](Context& context) {
        const std::vector<float> values =
            values_for(context, problem.from, count_of(problem.shape));
        copy_and_check(context,
                       Array::input(context, problem.from, problem.shape, values, problem.source),
                       Array::output(context, problem.to, problem.shape, problem.target));
      },
      size_for(count_of(problem.shape) * 50));
}

/// Ties in both directions for both types, the edges of f16's range, and values that are not
/// finite.
void check_rounding(Context& context, DType to) {
  const std::vector<float> values = {1 + 0x1p-8F,
                                     1 + 0x3p-8F,
                                     1 + 0x1p-11F,
                                     1 + 0x3p-11F,
                                     65519.0F,
                                     65520.0F,
                                     -1e30F,
                                     0x1p-25F,
                                     0x3p-25F,
                                     kInfinity,
                                     -kInfinity,
                                     kNan,
                                     std::bit_cast<float>(0x7f800001U),
                                     3.4e38F};
  const Dims shape = {std::ssize(values)};
  copy_and_check(context, Array::input(context, DType::f32, shape, values),
                 Array::output(context, to, shape));
}

void check_fill(Context& context, DType dtype) {
  const float value = is_floating(dtype) ? -1.3F : (dtype == DType::boolean ? 1.0F : -7.0F);
  for (const Layout& layout : {Layout{}, Layout{.offset = 1}, Layout{.steps = {2, -1, 3}}}) {
    const Array target = Array::output(context, dtype, {3, 7, 67}, layout);
    context.trace([&] { fill(target.tensor(), value, context.stream); });
    expect_values("target", target, std::vector(count_of(target.shape()), rounded(value, dtype)));
  }
}

Layout random_layout(Random& random, int rank) {
  Layout layout{.swap_first = static_cast<int>(random.between(0, rank - 1)),
                .swap_second = static_cast<int>(random.between(0, rank - 1)),
                .padding = random.between(0, 1),
                .offset = random.between(0, 3)};
  for (int axis = 0; axis < std::min(rank, 3); ++axis) {
    layout.steps.push_back(random.pick({1, 1, 2, -1}));
  }
  return layout;
}

}  // namespace

void add_tensor_cases(Suite& suite) {
  for (const DType from : kFloatingTypes) {
    for (const DType to : kFloatingTypes) {
      add_copy(suite, "contiguous", {{4099}, from, to});
    }
    suite.add(fmt::format("tensor/copy/rounding/{}", to_string(from)),
              [from](Context& context) { check_rounding(context, from); });
  }
  for (const DType dtype : {DType::f32, DType::bf16, DType::i32, DType::i64, DType::boolean}) {
    add_copy(suite, "transposed", {{2, 67, 130}, dtype, dtype, kTransposed});
    suite.add(fmt::format("tensor/fill/{}", to_string(dtype)),
              [dtype](Context& context) { check_fill(context, dtype); });
  }
  add_copy(suite, "scalar", {});
  add_copy(suite, "empty", {{3, 0}});
  add_copy(suite, "unaligned", {{1027}, DType::f16, DType::f16, {.offset = 1}, {.offset = 2}});
  add_copy(suite, "padded_rows", {{33, 64}, DType::f16, DType::f16, {.padding = 8}});
  add_copy(suite, "odd_lines", {{2, 5, 1027}, DType::f16, DType::f16, {.padding = 2}});
  add_copy(suite, "odd_lines", {{9, 513}, DType::bf16, DType::f32, {}, {.padding = 3}});
  add_copy(suite, "half_vector_lines", {{9, 1028}, DType::bf16, DType::bf16, {.padding = 4}});
  add_copy(suite, "large", {{1100, 1024}, DType::f32, DType::bf16});
  add_copy(suite, "large/transposed", {{1100, 1024}, DType::bf16, DType::bf16, kTransposed});
  suite.add("tensor/copy/broadcast", [](Context& context) {
    copy_and_check(context, Array::random(context, DType::f32, {1, 45}),
                   Array::output(context, DType::f16, {3, 5, 45}));
  });
  for (int rank = 1; rank <= kMaxRank; ++rank) {
    Random random(rank);
    CopyProblem problem{.from = kFloatingTypes[random.between(0, 2)],
                        .to = kFloatingTypes[random.between(0, 2)],
                        .source = random_layout(random, rank),
                        .target = random_layout(random, rank)};
    for (int axis = 0; axis < rank; ++axis) {
      problem.shape.push_back(random.between(2, 2 + 12 / rank));
    }
    add_copy(suite, fmt::format("random/rank_{}", rank), problem);
  }
}

}  // namespace treadle::selftest
