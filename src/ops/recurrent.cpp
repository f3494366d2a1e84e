#include "treadle/recurrent.h"

#include "backends/recurrent_specs.h"
#include "ops/checks.h"

namespace treadle {
namespace {

using backend::KernelPtr;
using ops::Call;
using ops::Checked;
using ops::effective_stride;
using ops::kOptional;

constexpr int kMaxStateDim = 256;

/// The slots with which both specs begin.
template <typename Options>
void describe_batch(Call& call, const Options& options, const Tensor& out, const Tensor& state) {
  call.input("starts", options.starts, kOptional);
  call.input("slots", options.slots, kOptional);
  call.output("out", out);
  call.output("state", state);
}

template <typename Options>
backend::StatefulBatch checked_batch(const char* operation, const Options& options,
                                     std::int64_t tokens, const Tensor& state) {
  ops::check_fits_int32(operation, "tokens", tokens);
  const std::int64_t batch =
      options.starts ? Checked(operation, "starts", options.starts).starts() : 1;
  if (options.slots) {
    Checked(operation, "slots", options.slots).dtype(DType::i32).vector(batch);
  } else if (state.size(0) < batch) {
    Checked(operation, "state", state)
        .refuse(fmt::format("have a slot for each of {} sequences, as no slots are given", batch));
  }
  return {.tokens = tokens,
          .batch = batch,
          .slots = state.size(0),
          .has_starts = static_cast<bool>(options.starts),
          .has_slots = static_cast<bool>(options.slots)};
}

/// A floating matrix with any strides.
backend::MatrixLayout checked_matrix(const char* operation, const char* name, const Tensor& matrix,
                                     const Dims& shape) {
  Checked(operation, name, matrix).floating().shape(shape);
  return {.dtype = matrix.dtype(),
          .row_stride = effective_stride(matrix, 0),
          .column_stride = effective_stride(matrix, 1),
          .alignment = runtime::alignment_of(matrix)};
}

}  // namespace

Tensor gated_delta_rule(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& log_decay,
                        const Tensor& beta, const Tensor& state, Stream& stream,
                        const DeltaRuleOptions& options) {
  constexpr const char* kOperation = "gated_delta_rule";
  Checked(kOperation, "q", q).floating().rank(3, "[tokens, key_heads, d]");
  Checked(kOperation, "v", v).dtype(q.dtype()).rank(3, "[tokens, value_heads, dv]");
  Tensor out = options.out ? options.out : Tensor::empty(v.shape(), v.dtype(), stream);
  Call call(kOperation);
  describe_batch(call, options, out, state);
  call.input("q", q);
  call.input("k", k);
  call.input("v", v);
  call.input("log_decay", log_decay);
  call.input("beta", beta);
  call.batch_invariant(options.batch_invariant);
  call.run(stream, [&](backend::Device& device) -> KernelPtr {
    const std::int64_t tokens = q.size(0);
    const std::int64_t key_heads = q.size(1);
    const std::int64_t value_heads = v.size(1);
    const bool heads_divide =
        key_heads == value_heads || (key_heads > 0 && value_heads % key_heads == 0);
    if (v.size(0) != tokens || !heads_divide) {
      fail_invalid(
          "{}: expected v to have q's tokens, and a multiple of its heads, but q is {} and v is {}",
          kOperation, to_string(q), to_string(v));
    }
    ops::check_fits_int32(kOperation, "heads", std::max(key_heads, value_heads));
    auto spec = ops::SpecFactory::make<backend::DeltaRuleSpec>(options.batch_invariant);
    spec.dtype = q.dtype();
    spec.key_heads = static_cast<int>(key_heads);
    spec.value_heads = static_cast<int>(value_heads);
    spec.key_dim = ops::checked_head_dim(kOperation, q.size(2), kMaxStateDim);
    spec.value_dim = ops::checked_head_dim(kOperation, v.size(2), kMaxStateDim);
    spec.q = Checked(kOperation, "q", q).heads();
    spec.k = Checked(kOperation, "k", k).dtype(q.dtype()).shape(q.shape()).heads();
    spec.v = Checked(kOperation, "v", v).heads();
    spec.out = Checked(kOperation, "out", out).dtype(v.dtype()).shape(v.shape()).heads();
    spec.log_decay = checked_matrix(kOperation, "log_decay", log_decay, {tokens, value_heads});
    spec.beta = checked_matrix(kOperation, "beta", beta, {tokens, value_heads});
    const Checked checked_state(kOperation, "state", state);
    checked_state.dtype(DType::f32).rank(4, "[slots, value_heads, d, dv]");
    spec.state =
        checked_state.shape({state.size(0), value_heads, spec.key_dim, spec.value_dim}).heads();
    std::swap(spec.state.token_stride, spec.state.head_stride);
    spec.sequences = checked_batch(kOperation, options, tokens, state);
    return out.element_count() == 0 || spec.sequences.batch == 0 ? nullptr : device.prepare(spec);
  });
  return out;
}

Tensor causal_conv1d(const Tensor& x, const Tensor& weight, const Tensor& state, Stream& stream,
                     const ConvolutionOptions& options) {
  using backend::ConvolutionSpec;
  constexpr const char* kOperation = "causal_conv1d";
  Checked(kOperation, "x", x).floating().rank(2, "[tokens, channels]");
  Tensor out = options.out ? options.out : Tensor::empty(x.shape(), x.dtype(), stream);
  Call call(kOperation);
  describe_batch(call, options, out, state);
  call.input("x", x);
  call.input("weight", weight);
  call.input("bias", options.bias, kOptional);
  call.option(static_cast<int>(options.activation));
  call.run(stream, [&](backend::Device& device) -> KernelPtr {
    if (options.activation < Activation::none || options.activation > Activation::tanh) {
      fail_invalid("{}: there is no activation number {}", kOperation,
                   static_cast<int>(options.activation));
    }
    Checked(kOperation, "weight", weight).rank(2, "[channels, taps]");
    const std::int64_t taps = weight.size(1);
    if (taps < 1 || taps > ConvolutionSpec::kMaxTaps) {
      fail(taps < 1 ? ErrorCode::invalid_argument : ErrorCode::unsupported,
           "{}: expected weight to be [channels, taps] with 1 to {} taps, got {}", kOperation,
           ConvolutionSpec::kMaxTaps, to_string(weight));
    }
    auto spec = ops::SpecFactory::make<ConvolutionSpec>();
    spec.channels = x.size(1);
    spec.taps = static_cast<int>(taps);
    spec.x = Checked(kOperation, "x", x).rows();
    spec.out = Checked(kOperation, "out", out).dtype(x.dtype()).shape(x.shape()).rows();
    spec.weight = checked_matrix(kOperation, "weight", weight, {spec.channels, taps});
    if (options.bias) {
      spec.bias = Checked(kOperation, "bias", options.bias).floating().vector(spec.channels);
    }
    const Checked checked_state(kOperation, "state", state);
    checked_state.rank(3, "[slots, taps - 1, channels]");
    checked_state.shape({state.size(0), taps - 1, spec.channels}).contiguous_last_axis();
    if (state.dtype() != DType::f32 && state.dtype() != x.dtype()) {
      checked_state.refuse("have x's type, or be f32");
    }
    spec.state = {state.dtype(), effective_stride(state, 1), runtime::alignment_of(state)};
    spec.slot_stride = effective_stride(state, 0);
    spec.activation = options.activation;
    spec.sequences = checked_batch(kOperation, options, x.size(0), state);
    return out.element_count() == 0 || spec.sequences.batch == 0 ? nullptr : device.prepare(spec);
  });
  return out;
}

}  // namespace treadle
