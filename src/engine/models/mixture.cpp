// A mixture of experts as a layer's feed-forward network.
#include "engine/models/feed_forward.h"
#include "treadle/experimental.h"
#include "treadle/layers.h"

namespace treadle::engine {
namespace {

using enum ExpertsDescription::Role;

ExpertWeights load_shared(const LinearDescription& linear, Weights& weights) {
  return std::visit([](const auto& matrix) { return ExpertWeights(matrix); },
                    weights.load_matrix(linear.parts.front(), linear.columns));
}

Tensor load_biases(const LinearDescription& experts, Weights& weights) {
  return weights.load_stacked(experts.parts, ".bias", {}).reshape({std::ssize(experts.parts), -1});
}

/// The router, the experts, and any shared one.
class Mixture final : public FeedForward {
 public:
  Mixture(const ExpertsDescription& experts, const std::optional<FeedForwardDescription>& shared,
          Weights& weights)
      : top_k_(experts.top_k),
        router_(experts.router, weights),
        routing_(experts.routing),
        gate_(weights.load_experts(experts.matrices(kGate))),
        up_(weights.load_experts(experts.matrices(kUp))),
        down_(weights.load_experts(experts.matrices(kDown))),
        options_(experts.options) {
    const auto load_vector = [&](const std::string& name) {
      return name.empty() ? Tensor() : weights.load_values(weights.read(name, {experts.count}));
    };
    routing_.selection_bias = load_vector(experts.selection_bias);
    expert_scales_ = load_vector(experts.expert_scales);
    if (experts.bias) {
      options_.gate_bias = load_biases(experts.matrices(kGate), weights);
      options_.up_bias = load_biases(experts.matrices(kUp), weights);
      options_.down_bias = load_biases(experts.matrices(kDown), weights);
    }
    if (shared) {
      options_.shared_gate = load_shared(*shared->gate, weights);
      options_.shared_up = load_shared(shared->up, weights);
      options_.shared_down = load_shared(shared->down, weights);
    }
    if (experts.shared_gate) {
      shared_gate_.emplace(*experts.shared_gate, weights);
    }
    options_.round_activations = weights.rounds_activations(experts.matrices(kUp).parts[0].name);
    options_.constant_weights = true;
    options_.batch_invariant = weights.batch_invariant();
  }

  ScratchWidths scratch_widths() const override {
    return {.f32 = ScratchWidths::of(router_.rows(), top_k_, top_k_, 1),
            .i32 = ScratchWidths::of(top_k_)};
  }

  std::int64_t workspace_bytes(const BackboneState& state) const override {
    const Arrays arrays = arrays_for(state, state.residual.size(0));
    return ExpertsPlan(state.normalized, gate_, up_, down_, arrays.ids, arrays.weights,
                       options_for(arrays, state.residual, true))
        .workspace_bytes();
  }

  void run(const FeedForwardCall& call) const override {
    const Tensor x = call.x.resolve(call.stream);
    run_experts(call, x, choose_experts(call, {x}));
  }

  /// The router's results.
  struct Arrays {
    Tensor ids;
    Tensor weights;
    Tensor logits;
    Tensor scales;
    Tensor shared_logits;
  };

  Arrays choose_experts(const FeedForwardCall& call, const LinearInput& x) const {
    Stream& stream = call.stream;
    Arrays arrays = arrays_for(call.state, call.tokens());
    router_.run(x, arrays.logits, stream);
    if (shared_gate_) {
      shared_gate_->run(x, arrays.shared_logits, stream);
    }
    RouteOptions options = routing_;
    options.ids = arrays.ids;
    options.weights = arrays.weights;
    route(arrays.logits, top_k_, stream, options);
    if (expert_scales_) {
      gather(expert_scales_.expand_dims(1), arrays.ids.reshape({-1}), stream,
             {.out = arrays.scales.reshape({-1, 1})});
      experimental::elementwise(arrays.weights, arrays.weights, stream, {.factor = arrays.scales});
    }
    return arrays;
  }

  void run_experts(const FeedForwardCall& call, const Tensor& x, const Arrays& arrays) const {
    const ExpertsOptions options = options_for(arrays, call.out, call.adds);
    const Buffer& workspace = call.state.experts_workspace;
    if (!workspace) {
      experts(x, gate_, up_, down_, arrays.ids, arrays.weights, call.stream, options);
      return;
    }
    // A kernel for fewer tokens may need more than the one for the most.
    const ExpertsPlan plan(x, gate_, up_, down_, arrays.ids, arrays.weights, options);
    plan.run(x, gate_, up_, down_, arrays.ids, arrays.weights, call.stream, options,
             plan.workspace_bytes() <= workspace.bytes() ? workspace : Buffer());
  }

 private:
  Arrays arrays_for(const BackboneState& state, std::int64_t tokens) const {
    Scratch wide(state.spare_f32, tokens);
    return {.ids = Scratch(state.spare_i32, tokens).take(top_k_),
            .weights = wide.take(top_k_),
            .logits = wide.take(router_.rows()),
            .scales = wide.take(top_k_),
            .shared_logits = shared_gate_ ? wide.take(1) : Tensor()};
  }

  ExpertsOptions options_for(const Arrays& arrays, const Tensor& out, bool adds) const {
    ExpertsOptions options = options_;
    options.out = out;
    options.accumulate = adds;
    options.shared_logits = arrays.shared_logits;
    return options;
  }

  std::int64_t top_k_;
  Linear router_;
  std::optional<Linear> shared_gate_;
  RouteOptions routing_;
  Tensor expert_scales_;
  ExpertWeights gate_;
  ExpertWeights up_;
  ExpertWeights down_;
  ExpertsOptions options_;
};

/// See ExpertsDescription::OwnNorms. Its layer has a result norm, so it never adds to `out`.
class MixtureBesideDense final : public FeedForward {
 public:
  MixtureBesideDense(const LayerDescription& layer, Weights& weights)
      : dense_(load_dense_network(*layer.feed_forward, weights)),
        mixture_(*layer.experts, std::nullopt, weights),
        router_norm_(layer.experts->own_norms->router, weights),
        input_norm_(layer.experts->own_norms->input, weights),
        result_norm_(layer.experts->own_norms->result, weights),
        dense_result_norm_(layer.experts->own_norms->dense_result, weights) {}

  ScratchWidths scratch_widths() const override {
    ScratchWidths widths = mixture_.scratch_widths();
    widths.spare = ScratchWidths::of(result_norm_.weight.size(0));
    widths.cover(dense_->scratch_widths());
    return widths;
  }

  std::int64_t workspace_bytes(const BackboneState& state) const override {
    return mixture_.workspace_bytes(state);
  }

  void run(const FeedForwardCall& call) const override {
    Stream& stream = call.stream;
    dense_->run(call);
    dense_result_norm_.run(call.out, call.out, stream);

    const Tensor result = Scratch(call.state.spare, call.tokens()).take(call.out.size(1));
    const FeedForwardCall own{call.x, result, false, call.state, stream};
    const auto arrays = mixture_.choose_experts(own, {call.x.rows, &router_norm_, call.x.scratch});
    mixture_.run_experts(own, input_norm_.run(call.x.rows, call.x.scratch, stream), arrays);
    experimental::elementwise(result_norm_.run(result, result, stream), call.out, stream,
                              {.shift = call.out});
  }

 private:
  std::shared_ptr<const FeedForward> dense_;
  Mixture mixture_;
  Norm router_norm_;
  Norm input_norm_;
  Norm result_norm_;
  Norm dense_result_norm_;
};

}  // namespace

std::shared_ptr<const FeedForward> load_mixture(const LayerDescription& layer, Weights& weights) {
  if (layer.experts->own_norms) {
    return std::make_shared<MixtureBesideDense>(layer, weights);
  }
  return std::make_shared<Mixture>(*layer.experts, layer.feed_forward, weights);
}

}  // namespace treadle::engine
