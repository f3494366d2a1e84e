// experts and grouped_linear.
#include "selftest/experts_check.h"

namespace treadle::selftest {
namespace {

using std::int64_t;
using Load = ExpertsProblem::Load;

void add(Suite& suite, const std::string& name, const ExpertsProblem& problem,
         std::string force = {}) {
  const int64_t multiply_adds =
      3 * problem.hidden * problem.width * (problem.tokens * problem.top_k + problem.experts);
  const std::string path = fmt::format("experts/{}_t{}", name, problem.tokens);
  const auto body = [problem](Context& context) { check_experts(context, problem); };
  suite.add(path, body, size_for(multiply_adds), std::move(force));
}

void add(Suite& suite, const std::string& name, const GroupedProblem& problem) {
  suite.add(
      "grouped_linear/" + name,
      [problem](Context& context) { check_grouped_linear(context, problem); },
      size_for(problem.rows * problem.n * problem.k));
}

/// Every format once, and the integers' optional parts.
std::vector<WeightKind> weight_kinds() {
  std::vector<WeightKind> kinds = {
      {WeightFormat::int4, 32, GroupShift::zero_point, DType::f16, true},
      {WeightFormat::int8, 64, GroupShift::offset, DType::bf16}};
  for (const FormatTraits& traits : kWeightFormats) {
    kinds.push_back(
        {traits.format, traits.is_integer() && traits.has_choices() ? traits.group_size : 0});
  }
  return kinds;
}

int64_t depth_for(const WeightKind& kind, int64_t k) {
  const FormatTraits& traits = traits_of(kind.format);
  return traits.partial_groups ? k : round_up(k, traits.block_size());
}

void add_dense_layers(Suite& suite) {
  for (const int64_t tokens : {1, 5, 70}) {
    for (const DType dtype : kFloatingTypes) {
      add(suite, std::string(to_string(dtype)),
          {.tokens = tokens, .hidden = 70, .width = 45, .dtype = dtype, .gate = {dtype}});
    }
    add(suite, "f32_out", {.tokens = tokens, .dtype = DType::bf16, .f32_out = true});
    add(suite, "mixed_types", {.tokens = tokens, .up = {DType::f16}, .down = {DType::f32}});
    if (suite.device_kind == DeviceKind::cpu) {
      add(suite, "listed", {.tokens = tokens, .gate = {.layout = {.offset = 1}, .listed = true}});
    }
    add(suite, "padded_rows", {.tokens = tokens, .rows_layout = {.padding = 3, .offset = 1}});
    // As gpt-oss stores them: transposed, with gate and up in alternate columns.
    add(suite, "gpt_oss",
        {.tokens = tokens,
         .gate = {.layout = {.swap_first = -2, .swap_second = -1, .steps = {2, 1}}},
         .down = {.layout = kTransposed},
         .biases = true,
         .clamped = true});
    add(suite, "shared", {.tokens = tokens, .shared_width = 100, .accumulate = true});
    add(suite, "gated_shared",
        {.tokens = tokens, .load = Load::skipping, .shared_width = 17, .shared_logits = true});
    add(suite, "rounded", {.tokens = tokens, .round_activations = true});
  }
  for (const Activation activation : {Activation::none, Activation::relu, Activation::gelu,
                                      Activation::gelu_tanh, Activation::tanh}) {
    add(suite, fmt::format("activation_{}", static_cast<int>(activation)),
        {.tokens = 3, .activation = activation, .biases = true});
  }
  add(suite, "smallest", {.experts = 1, .top_k = 1, .hidden = 1, .width = 1});
  add(suite, "wide", {.tokens = 20, .experts = 3, .hidden = 1100, .width = 600, .biases = true});
}

void add_loads(Suite& suite) {
  for (const int64_t tokens : {9, 450}) {
    const ExpertsProblem usual{.tokens = tokens, .experts = 4, .hidden = 24, .width = 20};
    for (const auto& [name, load] : {std::pair("one_expert", Load::one_expert),
                                     {"half_to_one", Load::half_to_one},
                                     {"skipping", Load::skipping}}) {
      ExpertsProblem problem = usual;
      problem.load = load;
      problem.shared_width = load == Load::half_to_one ? 8 : 0;
      add(suite, name, problem);
    }
    for (const auto& [name, call] : {std::pair("direct", Call::direct),
                                     {"graph", Call::graph},
                                     {"repeated", Call::repeated}}) {
      ExpertsProblem problem = usual;
      problem.call = call;
      add(suite, name, problem);
    }
    for (const int64_t id : {-2, 4, 1 << 30}) {
      ExpertsProblem problem = usual;
      problem.bad_id = id;
      add(suite, fmt::format("bad_id_{}", id), problem);
    }
  }
  // Several tiles for each expert, of many lengths.
  for (const Load load : {Load::even, Load::half_to_one}) {
    ExpertsProblem crowded{
        .tokens = 2100, .experts = 16, .hidden = 136, .width = 264, .dtype = DType::bf16};
    crowded.load = load;
    add(suite, load == Load::even ? "crowded" : "crowded/half_to_one", crowded);
  }
  add(suite, "crowded/widest_tiles",
      {.tokens = 2700,
       .experts = 16,
       .hidden = 520,
       .width = 136,
       .dtype = DType::f16,
       .biases = true});
  add(suite, "all_skipped", {.load = Load::skipping});
  add(suite, "nan_token", {.tokens = 40, .nan_token = true});
  add(suite, "idle_experts", {.tokens = 3, .experts = 300, .top_k = 8, .hidden = 16, .width = 16});
  // More than 2^31 elements pass between the two products.
  const ExpertsProblem far{
      .tokens = 37'450, .top_k = 8, .hidden = 8, .width = 7168, .dtype = DType::bf16};
  suite.add(
      "experts/far_offsets",
      [far](Context& context) {
        context.need_memory(context.device.info().kind == DeviceKind::cpu ? 1 << 30
                                                                          : 10'000'000'000);
        check_experts(context, far);
      },
      Size::huge);
}

void add_quantized_layers(Suite& suite) {
  for (const WeightKind& kind : weight_kinds()) {
    for (const bool rounds : {false, true}) {
      for (const int64_t tokens : {1, 22}) {
        add(suite, fmt::format("{}{}", rounds ? "rounded_" : "", name_of(kind)),
            {.tokens = tokens,
             .experts = 3,
             .hidden = depth_for(kind, 140),
             .width = depth_for(kind, 70),
             .gate = {.quantized = kind},
             .biases = true,
             .round_activations = rounds});
      }
    }
  }
  for (const int64_t tokens : {2, 30}) {
    add(suite, "mixed_formats",
        {.tokens = tokens,
         .dtype = DType::bf16,
         .gate = {.quantized = WeightKind{WeightFormat::mxfp4}},
         .up = {.quantized = weight_kinds()[0]},
         .down = {},
         .shared_width = 40});
  }
}

/// 16-bit activations on each family of tensor cores, in tiles from one row to the most.
void add_cuda_families(Suite& suite) {
  const std::vector<WeightKind> kinds = weight_kinds();
  std::size_t number = 0;
  for (const std::string family : {"portable", "hopper"}) {
    for (const int64_t tokens : {1, 12, 100, 480}) {
      for (int variant = 0; variant < 8; ++variant) {
        const DType dtype = variant % 2 == 0 ? DType::bf16 : DType::f16;
        StackKind stack{dtype};
        if (variant >= 2) {
          stack.quantized = kinds[number++ % kinds.size()];
        }
        const auto depth = [&](int64_t k) {
          return stack.quantized ? depth_for(*stack.quantized, k) : k;
        };
        add(suite,
            fmt::format(
                "{}/{}", family,
                stack.quantized ? name_of(*stack.quantized) : std::string(to_string(dtype))),
            {.tokens = tokens,
             .experts = 7,
             .hidden = depth(520),
             .width = depth(200),
             .dtype = dtype,
             .gate = stack,
             .load = variant % 3 == 0 ? Load::even
                                      : (variant % 3 == 1 ? Load::half_to_one : Load::skipping),
             .biases = variant % 4 == 1,
             .clamped = variant % 4 == 1},
            "family=" + family);
      }
    }
  }
}

void add_grouped_products(Suite& suite) {
  const std::vector<int64_t> uneven = {0, 1, 1, 8, 20, 20, 75, 290};
  for (const DType dtype : kFloatingTypes) {
    add(suite, std::string(to_string(dtype)),
        GroupedProblem{.starts = uneven, .n = 70, .k = 45, .dtype = dtype, .weight = {dtype}});
  }
  for (const WeightKind& kind : weight_kinds()) {
    for (const bool rounds : {false, true}) {
      add(suite, fmt::format("{}{}", rounds ? "rounded_" : "", name_of(kind)),
          GroupedProblem{.starts = {0, 2, 2, 25},
                         .k = depth_for(kind, 140),
                         .weight = {.quantized = kind},
                         .round_activations = rounds});
    }
  }
  add(suite, "rows_in_no_group",
      GroupedProblem{.starts = {2, 5, 9}, .rows = 12, .rows_layout = {.padding = 1}, .bias = true});
  add(suite, "no_rows_in_any_group", GroupedProblem{.starts = {1, 1, 1}, .rows = 2});
  add(suite, "wide",
      GroupedProblem{.starts = {0, 3, 20}, .n = 1200, .dtype = DType::f16, .f32_out = true});
  add(suite, "transposed", GroupedProblem{.starts = uneven, .weight = {.layout = kTransposed}});
  if (suite.device_kind == DeviceKind::cpu) {
    add(suite, "listed", GroupedProblem{.starts = uneven, .weight = {.listed = true}});
  }
  add(suite, "direct", GroupedProblem{.starts = uneven, .call = Call::direct});
  add(suite, "graph", GroupedProblem{.starts = uneven, .call = Call::graph});
  add(suite, "repeated", GroupedProblem{.starts = {0, 3, 20}, .call = Call::repeated});
  add(suite, "starts_backwards", GroupedProblem{.starts = {0, 5, 3, 8}});
  add(suite, "starts_negative", GroupedProblem{.starts = {-1, 8}});
  add(suite, "starts_past_the_end", GroupedProblem{.starts = {0, 4, 1 << 30}, .rows = 8, .n = 600});
}

}  // namespace

void add_experts_cases(Suite& suite) {
  add_dense_layers(suite);
  add_loads(suite);
  add_quantized_layers(suite);
  add_grouped_products(suite);
  if (suite.device_kind == DeviceKind::cuda) {
    add_cuda_families(suite);
  }
}

}  // namespace treadle::selftest
