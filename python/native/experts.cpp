// The calls of treadle/experts.h, in the manner of operations.cpp.
#include "experts.h"

#include "core/fail.h"
#include "treadle/experts.h"

namespace treadle::python {
namespace {

/// An array, a QuantizedWeight, or a list of arrays. `n` receives the rows of one matrix.
ExpertWeights expert_weights(Call& call, const char* name, std::int64_t* n = nullptr) {
  const auto noting_rows = [n](auto weights, const Dims& shape) {
    if (n != nullptr && shape.size() >= 2) {
      *n = shape[shape.size() - 2];
    }
    return ExpertWeights(std::move(weights));
  };
  const nb::handle given = call.take(name);
  if (is_quantized(given)) {
    const QuantizedWeight& weight = call.quantized(name);
    return noting_rows(weight, weight.shape());
  }
  if (given && (nb::isinstance<nb::list>(given) || nb::isinstance<nb::tuple>(given))) {
    const std::vector<Tensor> matrices = call.inputs(name);
    return noting_rows(matrices, matrices.empty() ? Dims() : matrices.front().shape());
  }
  const Tensor stacked = call.input(name);
  return noting_rows(stacked, stacked.shape());
}

ExpertWeights optional_weights(Call& call, const char* name) {
  return call.has(name) ? expert_weights(call, name) : ExpertWeights();
}

}  // namespace

nb::object call_route(Call& call) {
  const Tensor logits = call.input("logits");
  const auto top_k = converted<std::int64_t>({"route", "top_k"}, call.take("top_k"));
  RouteOptions options;
  call.read("scoring", options.scoring);
  call.read("renormalize", options.renormalize);
  call.read("scale", options.scale);
  call.read("selection_bias", options.selection_bias);
  call.read("groups", options.groups);
  call.read("top_groups", options.top_groups);
  const bool fits = logits.rank() == 2 && top_k > 0 && top_k <= logits.size(1);
  const Dims shape = fits ? Dims{logits.size(0), top_k} : Dims();
  call.extra("ids", true, options.ids, shape, DType::i32);
  call.extra("weights", true, options.weights, shape, DType::f32);
  return call.run_or_plan<RoutePlan>(route, options, logits, top_k);
}

nb::object call_experts(Call& call) {
  const Tensor x = call.input("x");
  const ExpertWeights gate = expert_weights(call, "gate");
  const ExpertWeights up = expert_weights(call, "up");
  const ExpertWeights down = expert_weights(call, "down");
  const Tensor ids = call.input("ids");
  const Tensor weights = call.input("weights");
  ExpertsOptions options{.shared_gate = optional_weights(call, "shared_gate"),
                         .shared_up = optional_weights(call, "shared_up"),
                         .shared_down = optional_weights(call, "shared_down")};
  call.read("accumulate", options.accumulate);
  if (call.take("activation")) {
    options.activation = Activation::none;  // What None stands for.
    call.read("activation", options.activation);
  }
  call.read("gate_bias", options.gate_bias);
  call.read("up_bias", options.up_bias);
  call.read("down_bias", options.down_bias);
  call.read("limit", options.limit);
  call.read("swish_beta", options.swish_beta);
  call.read("up_offset", options.up_offset);
  call.read("shared_logits", options.shared_logits);
  call.read("round_activations", options.round_activations);
  call.read("batch_invariant", options.batch_invariant);
  call.read("constant_weights", options.constant_weights);
  if (options.accumulate && !call.has("out")) {
    fail_invalid("experts: accumulate needs out");
  }
  call.out(options.out, x.shape(), x.dtype());
  return call.run_or_plan<ExpertsPlan>(experts, options, x, gate, up, down, ids, weights);
}

nb::object call_grouped_linear(Call& call) {
  const Tensor x = call.input("x");
  std::int64_t n = 0;
  const ExpertWeights weight = expert_weights(call, "weight", &n);
  const Tensor starts = call.input("starts");
  GroupedLinearOptions options;
  call.read("bias", options.bias);
  call.read("round_activations", options.round_activations);
  call.read("batch_invariant", options.batch_invariant);
  call.read("constant_weights", options.constant_weights);
  call.out(options.out, x.rank() == 2 ? Dims{x.size(0), n} : Dims(), x.dtype());
  return call.run_or_plan<GroupedLinearPlan>(grouped_linear, options, x, weight, starts);
}

}  // namespace treadle::python
