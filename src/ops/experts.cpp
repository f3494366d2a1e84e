// experts and grouped_linear.
#include "ops/described_call.h"
#include "ops/expert_operand.h"

namespace treadle {
namespace {

using backend::ExpertsSpec;
using backend::GroupedLinearSpec;
using ops::Call;
using ops::Checked;
using ops::ExpertOperand;

constexpr const char* kExperts = "experts";
constexpr const char* kGroupedLinear = "grouped_linear";

backend::RowsLayout checked_out(const char* operation, const Tensor& out, const Tensor& x,
                                const Dims& shape) {
  const Checked checked(operation, "out", out);
  if (out.dtype() != DType::f32) {
    checked.dtype(x.dtype());
  }
  return checked.shape(shape).rows();
}

/// The three weights of the routed experts, or of the shared one.
struct Networks {
  ExpertOperand gate;
  ExpertOperand up;
  ExpertOperand down;

  int place(int first) { return down.place(up.place(gate.place(first))); }

  void describe(Call& call) const {
    gate.describe(call);
    up.describe(call);
    down.describe(call);
  }

  /// `shape` is the gate's, but for its last size.
  backend::ExpertNetworks check(Dims shape, std::int64_t hidden) const {
    const int last = shape.size() - 1;
    shape[last] = hidden;
    Dims turned = shape;
    std::swap(turned[last - 1], turned[last]);
    return {gate.matrices(shape), up.matrices(shape), down.matrices(turned)};
  }
};

class ExpertsCall {
 public:
  ExpertsCall(const Tensor& x, const ExpertWeights& gate, const ExpertWeights& up,
              const ExpertWeights& down, const Tensor& ids, const Tensor& weights,
              const Tensor& out, const ExpertsOptions& options)
      : x_(x),
        ids_(ids),
        weights_(weights),
        out_(out),
        options_(options),
        routed_{{kExperts, "gate", gate, "gate_bias", options.gate_bias},
                {kExperts, "up", up, "up_bias", options.up_bias},
                {kExperts, "down", down, "down_bias", options.down_bias}},
        shared_{{kExperts, "shared_gate", options.shared_gate},
                {kExperts, "shared_up", options.shared_up},
                {kExperts, "shared_down", options.shared_down}} {
    shared_.place(routed_.place(ExpertsSpec::kSharedLogits + 1));
  }

  void describe(Call& call) const {
    call.input("x", x_);
    call.input("ids", ids_);
    call.input("weights", weights_);
    call.output("out", out_);
    call.input("shared_logits", options_.shared_logits, ops::kOptional);
    routed_.describe(call);
    shared_.describe(call);
    call.option(options_.accumulate);
    call.option(static_cast<int>(options_.activation));
    call.real_option(options_.limit);
    call.real_option(options_.swish_beta);
    call.real_option(options_.up_offset);
    call.option(options_.round_activations);
    call.option(options_.constant_weights);
    call.batch_invariant(options_.batch_invariant);
  }

  backend::KernelPtr operator()(backend::Device& device) const {
    ExpertsSpec spec{ops::SpecFactory::make<backend::ExpertProductSpec>(options_.batch_invariant)};
    spec.x = Checked(kExperts, "x", x_).floating().rank(2, "[tokens, hidden]").rows();
    spec.tokens = x_.size(0);
    spec.hidden = x_.size(1);
    spec.out = checked_out(kExperts, out_, x_, x_.shape());
    const Dims shape = routed_.gate.shape(3, "[experts, width, hidden]");
    spec.experts = shape[0];
    spec.routed = routed_.check(shape, spec.hidden);
    check_routing(spec);
    check_shared_expert(spec);
    check_activation(spec);
    spec.accumulate = options_.accumulate;
    spec.round_activations = options_.round_activations;
    spec.constant_weights = options_.constant_weights;
    return spec.tokens == 0 ? nullptr : device.prepare(spec);
  }

 private:
  void check_routing(ExpertsSpec& spec) const {
    const Checked ids(kExperts, "ids", ids_);
    ids.dtype(DType::i32).rank(2, "[tokens, top_k]");
    spec.top_k = ids_.size(1);
    if (spec.top_k == 0) {
      ids.refuse("have at least one id for each token");
    }
    spec.ids = ids.shape({spec.tokens, spec.top_k}).rows();
    spec.weights =
        Checked(kExperts, "weights", weights_).dtype(DType::f32).shape(ids_.shape()).rows();
    ops::check_fits_int32(kExperts, "tokens times top_k", ids_.element_count());
  }

  void check_shared_expert(ExpertsSpec& spec) const {
    const Tensor& logits = options_.shared_logits;
    if (shared_.gate || shared_.up || shared_.down || logits) {
      spec.shared = shared_.check(shared_.gate.shape(2, "[width, hidden]"), spec.hidden);
    }
    if (logits) {
      Checked(kExperts, "shared_logits", logits)
          .dtype(DType::f32)
          .shape(logits.rank() == 2 ? Dims{spec.tokens, 1} : Dims{spec.tokens});
      spec.shared_logits_stride = ops::effective_stride(logits, 0);
    }
  }

  void check_activation(ExpertsSpec& spec) const {
    spec.activation = options_.activation;
    spec.limit = options_.limit;
    spec.swish_beta = options_.swish_beta;
    spec.up_offset = options_.up_offset;
    if (spec.activation < Activation::none || spec.activation > Activation::tanh) {
      fail_invalid("{}: there is no activation number {}", kExperts,
                   static_cast<int>(spec.activation));
    }
    ops::check_not_negative(kExperts, "limit", spec.limit);
    ops::check_finite(kExperts, "up_offset", spec.up_offset);
    if (!std::isnormal(spec.swish_beta) || spec.swish_beta < 0) {
      fail_invalid("{}: expected a finite swish_beta above 0, got {}", kExperts, spec.swish_beta);
    }
    if (spec.swish_beta != 1.0F && spec.activation != Activation::silu) {
      fail_invalid("{}: swish_beta is {}, but the activation is not silu", kExperts,
                   spec.swish_beta);
    }
  }

  const Tensor& x_;
  const Tensor& ids_;
  const Tensor& weights_;
  const Tensor& out_;
  const ExpertsOptions& options_;
  Networks routed_;
  Networks shared_;
};

class GroupedLinearCall {
 public:
  GroupedLinearCall(const Tensor& x, const ExpertWeights& weight, const Tensor& starts,
                    const Tensor& out, const GroupedLinearOptions& options)
      : x_(x),
        starts_(starts),
        out_(out),
        options_(options),
        weight_(kGroupedLinear, "weight", weight, "bias", options.bias) {
    weight_.place(GroupedLinearSpec::kOut + 1);
  }

  /// [groups, n, k], where k is x's.
  Dims weight_shape() const {
    Checked(kGroupedLinear, "x", x_).floating().rank(2, "[rows, k]");
    const Dims shape = weight_.shape(3, "[groups, n, k]");
    return {shape[0], shape[1], x_.size(1)};
  }

  void describe(Call& call) const {
    call.input("x", x_);
    call.input("starts", starts_);
    call.output("out", out_);
    weight_.describe(call);
    call.option(options_.round_activations);
    call.option(options_.constant_weights);
    call.batch_invariant(options_.batch_invariant);
  }

  backend::KernelPtr operator()(backend::Device& device) const {
    const Dims shape = weight_shape();
    GroupedLinearSpec spec{
        ops::SpecFactory::make<backend::ExpertProductSpec>(options_.batch_invariant)};
    spec.rows = x_.size(0);
    ops::check_fits_int32(kGroupedLinear, "the rows", spec.rows);
    spec.groups = shape[0];
    spec.x = Checked(kGroupedLinear, "x", x_).rows();
    spec.weight = weight_.matrices(shape);
    spec.out = checked_out(kGroupedLinear, out_, x_, {spec.rows, shape[1]});
    Checked(kGroupedLinear, "starts", starts_).dtype(DType::i32).vector(spec.groups + 1);
    spec.round_activations = options_.round_activations;
    spec.constant_weights = options_.constant_weights;
    return spec.rows == 0 ? nullptr : device.prepare(spec);
  }

 private:
  const Tensor& x_;
  const Tensor& starts_;
  const Tensor& out_;
  const GroupedLinearOptions& options_;
  ExpertOperand weight_;
};

}  // namespace

Tensor experts(const Tensor& x, const ExpertWeights& gate, const ExpertWeights& up,
               const ExpertWeights& down, const Tensor& ids, const Tensor& weights, Stream& stream,
               const ExpertsOptions& options) {
  Checked(kExperts, "x", x).floating();
  if (options.accumulate && !options.out) {
    fail_invalid("{}: with accumulate, out must be given", kExperts);
  }
  Tensor out = options.out ? options.out : Tensor::empty(x.shape(), x.dtype(), stream);
  ops::run_call(kExperts, ExpertsCall(x, gate, up, down, ids, weights, out, options), stream);
  return out;
}

ExpertsPlan::ExpertsPlan(const Tensor& x, const ExpertWeights& gate, const ExpertWeights& up,
                         const ExpertWeights& down, const Tensor& ids, const Tensor& weights,
                         const ExpertsOptions& options)
    : Plan(ops::plan_call(kExperts,
                          ExpertsCall(x, gate, up, down, ids, weights, options.out, options))) {}

void ExpertsPlan::run(const Tensor& x, const ExpertWeights& gate, const ExpertWeights& up,
                      const ExpertWeights& down, const Tensor& ids, const Tensor& weights,
                      Stream& stream, const ExpertsOptions& options,
                      const Buffer& workspace) const {
  ops::run_call(kExperts, ExpertsCall(x, gate, up, down, ids, weights, options.out, options),
                state(), stream, workspace);
}

Tensor grouped_linear(const Tensor& x, const ExpertWeights& weight, const Tensor& starts,
                      Stream& stream, const GroupedLinearOptions& options) {
  Tensor out = options.out;
  const GroupedLinearCall call(x, weight, starts, out, options);
  if (!out) {
    const std::int64_t n = call.weight_shape()[1];
    out = Tensor::empty({x.size(0), n}, x.dtype(), stream);
  }
  ops::run_call(kGroupedLinear, call, stream);
  return out;
}

GroupedLinearPlan::GroupedLinearPlan(const Tensor& x, const ExpertWeights& weight,
                                     const Tensor& starts, const GroupedLinearOptions& options)
    : Plan(ops::plan_call(kGroupedLinear,
                          GroupedLinearCall(x, weight, starts, options.out, options))) {}

void GroupedLinearPlan::run(const Tensor& x, const ExpertWeights& weight, const Tensor& starts,
                            Stream& stream, const GroupedLinearOptions& options,
                            const Buffer& workspace) const {
  ops::run_call(kGroupedLinear, GroupedLinearCall(x, weight, starts, options.out, options), state(),
                stream, workspace);
}

}  // namespace treadle
