// Routing, experts, the grouped product, and their plans.
#include "c_api/kernels/plan.h"

using namespace treadle;
using namespace treadle::c_api;

struct treadle_expert_weights {
  ExpertWeights value;
};

namespace {

const ExpertWeights& weights_of(const treadle_expert_weights* weights, const char* name) {
  return given(weights, name)->value;
}

ExpertWeights optional_weights(const treadle_expert_weights* weights) {
  return weights != nullptr ? weights->value : ExpertWeights();
}

RouteOptions route_options(const treadle_tensor* ids, const treadle_tensor* weights,
                           const treadle_route_options* given) {
  static_assert(static_cast<int>(Scoring::sigmoid) == TREADLE_SCORING_SIGMOID);
  const auto options = read_options<treadle_route_options>(given, TREADLE_ROUTE_OPTIONS);
  return {.ids = required(ids, "ids"),
          .weights = required(weights, "weights"),
          .scoring = static_cast<Scoring>(options.scoring),
          .renormalize = options.renormalize != 0,
          .scale = options.scale,
          .selection_bias = optional(options.selection_bias),
          .groups = options.groups,
          .top_groups = options.top_groups};
}

ExpertsOptions experts_options(const treadle_tensor* out, const treadle_experts_options* given) {
  const auto options = read_options<treadle_experts_options>(given, TREADLE_EXPERTS_OPTIONS);
  return {.out = required(out, "out"),
          .accumulate = options.accumulate != 0,
          .activation = static_cast<Activation>(options.activation),
          .gate_bias = optional(options.gate_bias),
          .up_bias = optional(options.up_bias),
          .down_bias = optional(options.down_bias),
          .limit = options.limit,
          .swish_beta = options.swish_beta,
          .up_offset = options.up_offset,
          .shared_gate = optional_weights(options.shared_gate),
          .shared_up = optional_weights(options.shared_up),
          .shared_down = optional_weights(options.shared_down),
          .shared_logits = optional(options.shared_logits),
          .round_activations = options.round_activations != 0,
          .constant_weights = options.constant_weights != 0,
          .batch_invariant = options.batch_invariant != 0};
}

GroupedLinearOptions grouped_options(const treadle_tensor* out,
                                     const treadle_grouped_linear_options* given) {
  const auto options =
      read_options<treadle_grouped_linear_options>(given, TREADLE_GROUPED_LINEAR_OPTIONS);
  return {.out = required(out, "out"),
          .bias = optional(options.bias),
          .round_activations = options.round_activations != 0,
          .constant_weights = options.constant_weights != 0,
          .batch_invariant = options.batch_invariant != 0};
}

}  // namespace

treadle_status treadle_route(const treadle_tensor* logits, int64_t top_k, const treadle_tensor* ids,
                             const treadle_tensor* weights, treadle_stream* stream,
                             const treadle_route_options* options) {
  return guarded([&] {
    route(required(logits, "logits"), top_k, stream_of(stream),
          route_options(ids, weights, options));
  });
}

treadle_status treadle_quantized_weight_stack(const treadle_quantized_weight* const* matrices,
                                              size_t count, treadle_stream* stream,
                                              treadle_quantized_weight** weight) {
  return create(weight, [&] {
    std::vector<QuantizedWeight> weights;
    for (const treadle_quantized_weight* matrix : given_array(matrices, count, "matrices")) {
      weights.push_back(given(matrix, "each of matrices")->value);
    }
    return QuantizedWeight::stack(weights, stream_of(stream));
  });
}

treadle_status treadle_expert_weights_create(const treadle_tensor* stacked,
                                             treadle_expert_weights** weights) {
  return create(weights, [&] { return ExpertWeights(required(stacked, "stacked")); });
}

treadle_status treadle_expert_weights_from_quantized(const treadle_quantized_weight* stacked,
                                                     treadle_expert_weights** weights) {
  return create(weights, [&] { return ExpertWeights(given(stacked, "stacked")->value); });
}

treadle_status treadle_expert_weights_from_list(const treadle_tensor* const* matrices, size_t count,
                                                treadle_expert_weights** weights) {
  return create(weights, [&] {
    std::vector<Tensor> tensors;
    for (const treadle_tensor* matrix : given_array(matrices, count, "matrices")) {
      tensors.push_back(required(matrix, "each of matrices"));
    }
    return ExpertWeights(std::move(tensors));
  });
}

void treadle_expert_weights_free(treadle_expert_weights* weights) {
  delete weights;
}

treadle_status treadle_experts(const treadle_tensor* x, const treadle_expert_weights* gate,
                               const treadle_expert_weights* up, const treadle_expert_weights* down,
                               const treadle_tensor* ids, const treadle_tensor* weights,
                               const treadle_tensor* out, treadle_stream* stream,
                               const treadle_experts_options* options) {
  return guarded([&] {
    experts(required(x, "x"), weights_of(gate, "gate"), weights_of(up, "up"),
            weights_of(down, "down"), required(ids, "ids"), required(weights, "weights"),
            stream_of(stream), experts_options(out, options));
  });
}

treadle_status treadle_grouped_linear(const treadle_tensor* x, const treadle_expert_weights* weight,
                                      const treadle_tensor* starts, const treadle_tensor* out,
                                      treadle_stream* stream,
                                      const treadle_grouped_linear_options* options) {
  return guarded([&] {
    grouped_linear(required(x, "x"), weights_of(weight, "weight"), required(starts, "starts"),
                   stream_of(stream), grouped_options(out, options));
  });
}

treadle_status treadle_route_plan_create(const treadle_tensor* logits, int64_t top_k,
                                         const treadle_tensor* ids, const treadle_tensor* weights,
                                         const treadle_route_options* options,
                                         treadle_plan** plan) {
  return create(plan, [&] {
    return RoutePlan(required(logits, "logits"), top_k, route_options(ids, weights, options));
  });
}

treadle_status treadle_route_plan_run(const treadle_plan* plan, const treadle_tensor* logits,
                                      int64_t top_k, const treadle_tensor* ids,
                                      const treadle_tensor* weights, treadle_stream* stream,
                                      const treadle_route_options* options,
                                      const treadle_tensor* workspace) {
  return guarded([&] {
    plan_of<RoutePlan>(plan, "route")
        .run(required(logits, "logits"), top_k, stream_of(stream),
             route_options(ids, weights, options), workspace_for(*plan, workspace));
  });
}

treadle_status treadle_experts_plan_create(
    const treadle_tensor* x, const treadle_expert_weights* gate, const treadle_expert_weights* up,
    const treadle_expert_weights* down, const treadle_tensor* ids, const treadle_tensor* weights,
    const treadle_tensor* out, const treadle_experts_options* options, treadle_plan** plan) {
  return create(plan, [&] {
    return ExpertsPlan(required(x, "x"), weights_of(gate, "gate"), weights_of(up, "up"),
                       weights_of(down, "down"), required(ids, "ids"), required(weights, "weights"),
                       experts_options(out, options));
  });
}

treadle_status treadle_experts_plan_run(
    const treadle_plan* plan, const treadle_tensor* x, const treadle_expert_weights* gate,
    const treadle_expert_weights* up, const treadle_expert_weights* down, const treadle_tensor* ids,
    const treadle_tensor* weights, const treadle_tensor* out, treadle_stream* stream,
    const treadle_experts_options* options, const treadle_tensor* workspace) {
  return guarded([&] {
    plan_of<ExpertsPlan>(plan, "experts")
        .run(required(x, "x"), weights_of(gate, "gate"), weights_of(up, "up"),
             weights_of(down, "down"), required(ids, "ids"), required(weights, "weights"),
             stream_of(stream), experts_options(out, options), workspace_for(*plan, workspace));
  });
}

treadle_status treadle_grouped_linear_plan_create(
    const treadle_tensor* x, const treadle_expert_weights* weight, const treadle_tensor* starts,
    const treadle_tensor* out, const treadle_grouped_linear_options* options, treadle_plan** plan) {
  return create(plan, [&] {
    return GroupedLinearPlan(required(x, "x"), weights_of(weight, "weight"),
                             required(starts, "starts"), grouped_options(out, options));
  });
}

treadle_status treadle_grouped_linear_plan_run(const treadle_plan* plan, const treadle_tensor* x,
                                               const treadle_expert_weights* weight,
                                               const treadle_tensor* starts,
                                               const treadle_tensor* out, treadle_stream* stream,
                                               const treadle_grouped_linear_options* options,
                                               const treadle_tensor* workspace) {
  return guarded([&] {
    plan_of<GroupedLinearPlan>(plan, "grouped_linear")
        .run(required(x, "x"), weights_of(weight, "weight"), required(starts, "starts"),
             stream_of(stream), grouped_options(out, options), workspace_for(*plan, workspace));
  });
}
