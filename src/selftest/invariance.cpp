// What the cases of batch_invariant share, and those of the operations beside products and
// attention.
#include "selftest/invariance.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "treadle/experimental.h"

namespace treadle::selftest {
namespace invariance {

void add(Suite& suite, const std::string& name, const Body& body) {
  suite.add("invariance/" + name, [body](Context& context) { body(context, true); }, Size::normal);
}

void add_with_control(Suite& suite, const std::string& name, const Body& body) {
  add(suite, name, body);
  const auto control = [body](Context& context) {
    try {
      body(context, false);
    } catch (const Failure& failure) {
      require(failure.message.find("other bits") != std::string::npos, failure.message);
      return;
    }
    throw Skip{"this device gives the same bits without the option"};
  };
  suite.add("invariance/without/" + name, control, Size::normal);
}

void expect_same_bits(std::string_view what, std::span<const float> actual,
                      std::span<const float> expected) {
  require(actual.size() == expected.size() && !actual.empty(), "the results have one size");
  require(std::ranges::all_of(expected, [](float value) { return std::isfinite(value); }),
          "the results are finite");
  std::size_t wrong = 0;
  std::size_t first = 0;
  for (std::size_t index = 0; index < actual.size(); ++index) {
    if (std::bit_cast<std::uint32_t>(actual[index]) !=
        std::bit_cast<std::uint32_t>(expected[index])) {
      first = wrong++ == 0 ? index : first;
    }
  }
  if (wrong > 0) {
    throw Failure{fmt::format("{}: {} of {} elements have other bits; element {} is {}, and was {}",
                              what, wrong, actual.size(), first, actual[first], expected[first])};
  }
}

std::string choices(const Context& context, const std::string& force) {
  return force + (force.empty() || context.force.empty() ? "" : ",") + context.force;
}

void compare_pieces(const Context& context, std::int64_t rows, std::span<const Piece> pieces,
                    const std::function<std::vector<float>(const Piece&)>& compute) {
  const std::vector<float> whole = compute({0, rows});
  for (const Piece& piece : pieces) {
    const experimental::ForceConfig forced(choices(context, piece.force));
    expect_same_bits(fmt::format("{} rows from {} {}", piece.count, piece.first, piece.force),
                     compute(piece), piece.of(whole, std::ssize(whole) / rows));
  }
}

namespace {

/// With `padding`, only some rows are aligned.
Body norm_case(bool subtracts_mean, std::int64_t width, std::int64_t padding) {
  return [=](Context& context, bool batch_invariant) {
    constexpr std::int64_t kRows = 600;
    const Array x = Array::random(context, DType::bf16, {kRows, width}, {.padding = padding});
    const Array weight = Array::random(context, DType::bf16, {width});
    std::vector<Piece> pieces{{0, 255}, {1, 256}, {300, 2}};
    for (std::int64_t row = 0; row < kRows; row += 3) {
      pieces.push_back({row, 1});
    }
    compare_pieces(context, kRows, pieces, [&](const Piece& piece) {
      const Array out = Array::output(context, DType::f32, {piece.count, width});
      (subtracts_mean ? layer_norm : rms_norm)(
          piece.of(x), weight.tensor(), context.stream,
          {.out = out.tensor(), .batch_invariant = batch_invariant});
      return out.fetch();
    });
  };
}

void pool_case(Context& context, bool batch_invariant) {
  constexpr std::int64_t kWidth = 136;
  const std::vector<std::int64_t> starts{0, 3, 4, 150, 183, 600};
  const Array x = Array::random(context, DType::f16, {starts.back(), kWidth}, {.padding = 1});
  const Piece pieces[] = {{0, 1}, {1, 1}, {2, 1}, {3, 2}, {4, 1}};
  compare_pieces(context, std::ssize(starts) - 1, pieces, [&](const Piece& piece) {
    const Piece tokens{starts[piece.first],
                       starts[piece.first + piece.count] - starts[piece.first]};
    std::vector<std::int64_t> own;
    for (std::int64_t index = 0; index <= piece.count; ++index) {
      own.push_back(starts[piece.first + index] - tokens.first);
    }
    const Array out = Array::output(context, DType::f32, {piece.count, kWidth});
    pool(tokens.of(x), Array::indices(context, own).tensor(), context.stream,
         {.out = out.tensor(), .normalize = true, .batch_invariant = batch_invariant});
    return out.fetch();
  });
}

/// Pieces of an even count list the likeliest tokens too, as if one of their rows wanted that.
void sample_case(Context& context, bool batch_invariant) {
  constexpr std::int64_t kRows = 71;
  const Array logits = Array::random(context, DType::f32, {kRows, 50'000}, {}, 3);
  const auto each_row = [&](DType dtype, float first, float step) {
    std::vector<float> values(kRows);
    for (std::int64_t row = 0; row < kRows; ++row) {
      values[row] = first + step * static_cast<float>(row);
    }
    return Array::input(context, dtype, {kRows}, values);
  };
  const Array temperature = each_row(DType::f32, 0, 0.02F);
  const Array top_p = each_row(DType::f32, 0.5F, 0.01F);
  const Array seeds = each_row(DType::i64, 5, 1);
  const Array steps = each_row(DType::i32, 0, 3);
  const Piece pieces[] = {{0, 1}, {70, 1}, {3, 2}, {9, 9}, {20, 40}};
  compare_pieces(context, kRows, pieces, [&](const Piece& piece) {
    const Array tokens = Array::output(context, DType::i32, {piece.count});
    const Array logprobs = Array::output(context, DType::f32, {piece.count});
    SampleOptions options{.out = tokens.tensor(),
                          .logprobs = logprobs.tensor(),
                          .temperature = piece.of(temperature),
                          .top_p = piece.of(top_p),
                          .seeds = piece.of(seeds),
                          .steps = piece.of(steps),
                          .batch_invariant = batch_invariant};
    if (piece.count % 2 == 0) {
      options.top_tokens = Tensor::empty({piece.count, 2}, DType::i32, context.stream);
      options.top_logprobs = Tensor::empty({piece.count, 2}, DType::f32, context.stream);
    }
    sample(piece.of(logits), context.stream, options);
    const std::vector<float> chosen = tokens.fetch();
    std::vector<float> both;
    for (const float logprob : logprobs.fetch()) {
      both.insert(both.end(), {chosen[both.size() / 2], logprob});
    }
    return both;
  });
}

/// It has no option, since it needs none.
void append_case(Context& context, bool /*batch_invariant*/) {
  constexpr std::int64_t kTokens = 300;
  const Array k = Array::random(context, DType::f32, {kTokens, 3, 64});
  const Array norm = Array::random(context, DType::f32, {64});
  const Array frequencies = Array::random(context, DType::f32, {32});
  std::vector<std::int64_t> counting(kTokens);
  std::iota(counting.begin(), counting.end(), 0);
  const Array places = Array::indices(context, counting);
  const Piece pieces[] = {{0, 1}, {299, 1}, {7, 33}};
  compare_pieces(context, kTokens, pieces, [&](const Piece& piece) {
    const Array pages = Array::output(context, DType::f32, {piece.count, 1, 3, 64});
    append_kv(piece.of(k), {}, pages.tensor(), {}, Piece{0, piece.count}.of(places), context.stream,
              {.positions = piece.of(places),
               .frequencies = frequencies.tensor(),
               .k_norm = norm.tensor()});
    return pages.fetch();
  });
}

/// A convolution and then the delta rule, over one sequence that comes in chunks.
void recurrent_case(Context& context, bool batch_invariant) {
  constexpr std::int64_t kTokens = 200;
  constexpr std::int64_t kHeads = 2;
  constexpr std::int64_t kDim = 64;
  constexpr std::int64_t kChannels = 3 * kHeads * kDim;
  const Array x = Array::random(context, DType::bf16, {kTokens, kChannels});
  const Array taps = Array::random(context, DType::bf16, {kChannels, 4});
  const Array log_decay =
      Array::input(context, DType::f32, {kTokens, kHeads}, std::vector(kTokens * kHeads, -0.05F));
  const Array beta = Array::random(context, DType::f32, {kTokens, kHeads}, {}, 0.3F);
  const auto in_chunks = [&](std::initializer_list<std::int64_t> counts) {
    const Array recent =
        Array::input(context, DType::bf16, {1, 3, kChannels}, std::vector(3 * kChannels, 0.0F));
    const Array state = Array::input(context, DType::f32, {1, kHeads, kDim, kDim},
                                     std::vector(kHeads * kDim * kDim, 0.0F));
    const Array out = Array::output(context, DType::bf16, {kTokens, kHeads, kDim});
    Piece piece;
    for (const std::int64_t count : counts) {
      piece = {piece.first + piece.count, count};
      const Tensor qkv = causal_conv1d(piece.of(x), taps.tensor(), recent.tensor(), context.stream,
                                       {.activation = Activation::silu})
                             .reshape({count, 3, kHeads, kDim});
      gated_delta_rule(qkv.select(1, 0), qkv.select(1, 1), qkv.select(1, 2), piece.of(log_decay),
                       piece.of(beta), state.tensor(), context.stream,
                       {.out = piece.of(out), .batch_invariant = batch_invariant});
    }
    std::vector<float> results = out.fetch();
    std::ranges::copy(state.fetch(), std::back_inserter(results));
    return results;
  };
  expect_same_bits("chunks", in_chunks({1, 70, 1, 1, 7, 120}), in_chunks({kTokens}));
}

void refusal_case(Context& context) {
  const Array x = Array::random(context, DType::f32, {2, 8});
  try {
    linear(x.tensor(), x.tensor(), context.stream, {.batch_invariant = true});
  } catch (const Error& error) {
    require(error.code() == ErrorCode::unsupported &&
                std::string_view(error.what()).find("batch_invariant") != std::string_view::npos,
            "the option is refused by name");
    return;
  }
  throw Failure{"the option was accepted"};
}

}  // namespace
}  // namespace invariance

void add_invariance_cases(Suite& suite) {
  using namespace invariance;
  if (suite.device_kind == DeviceKind::metal) {
    suite.add("invariance/refused", refusal_case);
    return;
  }
  add_product_cases(suite);
  invariance::add_attention_cases(suite);
  add(suite, "rms_norm", norm_case(false, 2048, 0));
  add(suite, "rms_norm/unaligned", norm_case(false, 2048, 1));
  add(suite, "layer_norm/unaligned", norm_case(true, 200, 3));
  add(suite, "pool", pool_case);
  add(suite, "sample", sample_case);
  add(suite, "append_kv", append_case);
  add(suite, "recurrent", recurrent_case);
}

}  // namespace treadle::selftest
