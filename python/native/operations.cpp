// Each operation reads its arguments by name into the library's structs, gives the shapes of its
// outputs, and runs. Where the operands are wrong any shape will do: the library names the fault.
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "calls.h"
#include "core/fail.h"
#include "experts.h"
#include "treadle/attention.h"
#include "treadle/experimental.h"
#include "treadle/layers.h"
#include "treadle/matmul.h"
#include "treadle/recurrent.h"

namespace treadle::python {
namespace {

/// 0 if there is no such axis.
std::int64_t size_of_axis(const Tensor& tensor, int axis) {
  return axis < tensor.rank() ? tensor.shape()[axis] : 0;
}

Dims without_axis(const Dims& shape, int removed) {
  Dims rest;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (axis != removed) {
      rest.push_back(shape[axis]);
    }
  }
  return rest;
}

/// numpy.matmul's. A weight's last two axes are swapped.
Dims product_shape(const Dims& a, const Dims& b, bool b_is_weight) {
  const int depth_axis = b.size() - (b_is_weight || b.size() == 1 ? 1 : 2);
  if (a.empty() || b.empty() || a[a.size() - 1] != b[depth_axis]) {
    return {};
  }
  Dims shape;
  for (int from_end = std::max(a.size(), b.size()); from_end > 2; --from_end) {
    const std::int64_t left = from_end <= a.size() ? a[a.size() - from_end] : 1;
    const std::int64_t right = from_end <= b.size() ? b[b.size() - from_end] : 1;
    shape.push_back(left == 1 ? right : left);
  }
  if (a.size() > 1) {
    shape.push_back(a[a.size() - 2]);
  }
  if (b.size() > 1) {
    shape.push_back(b[b.size() - (b_is_weight ? 2 : 1)]);
  }
  return shape;
}

MatmulOptions matmul_options(Call& call, const Dims& shape, DType dtype) {
  MatmulOptions options;
  call.read("bias", options.bias);
  call.read("activation", options.activation);
  call.read("alpha", options.alpha);
  call.read("beta", options.beta);
  call.read("tf32", options.tf32);
  call.read("constant_weights", options.constant_weights);
  call.read("round_activations", options.round_activations);
  call.read("batch_invariant", options.batch_invariant);
  if (options.beta != 0 && !call.has("out")) {
    fail_invalid("{}: beta is {}, which needs out", call.function(), options.beta);
  }
  call.out(options.out, shape, dtype);
  return options;
}

MatmulOptions matmul_options(Call& call, const Tensor& a, const Tensor& b, bool b_is_weight) {
  return matmul_options(call, product_shape(a.shape(), b.shape(), b_is_weight),
                        a.dtype() == b.dtype() ? a.dtype() : DType::f32);
}

MatmulOptions matmul_options(Call& call, const Tensor& x, const QuantizedWeight& weight) {
  return matmul_options(call, product_shape(x.shape(), weight.shape(), true), x.dtype());
}

// These two have overloads, so their names alone cannot be passed on.
constexpr auto kLinear = [](auto&... arguments) { linear(arguments...); };
constexpr auto kGatedLinear = [](auto&... arguments) { gated_linear(arguments...); };

nb::object call_quantized_linear(Call& call) {
  const Tensor x = call.input("x");
  const QuantizedWeight& weight = call.quantized("weight");
  return call.run_or_plan<QuantizedLinearPlan>(kLinear, matmul_options(call, x, weight), x, weight);
}

nb::object call_quantized_gated_linear(Call& call) {
  const Tensor x = call.input("x");
  const QuantizedWeight& gate = call.quantized("gate");
  const QuantizedWeight& up = call.quantized("up");
  const MatmulOptions options = matmul_options(call, x, gate);
  return call.run_or_plan<QuantizedGatedLinearPlan>(kGatedLinear, options, x, gate, up);
}

nb::object call_round_rows(Call& call) {
  const Tensor x = call.input("x");
  Tensor storage;
  call.out(storage, x.shape(), x.dtype());
  return call.run([&](Stream& stream) { experimental::round_rows(x, stream, storage); });
}

nb::object call_rounded_linear(Call& call) {
  const experimental::RoundedRows x{call.input("x")};
  const QuantizedWeight& weight = call.quantized("weight");
  const MatmulOptions options = matmul_options(call, x.storage, weight);
  return call.run([&](Stream& stream) { experimental::linear(x, weight, stream, options); });
}

nb::object call_matmul(Call& call) {
  const Tensor a = call.input("a");
  const Tensor b = call.input("b");
  return call.run_or_plan<MatmulPlan>(matmul, matmul_options(call, a, b, false), a, b);
}

nb::object call_linear(Call& call) {
  if (is_quantized(call.take("weight"))) {
    return call_quantized_linear(call);
  }
  const Tensor x = call.input("x");
  const Tensor weight = call.input("weight");
  const MatmulOptions options = matmul_options(call, x, weight, true);
  return call.run([&](Stream& stream) { linear(x, weight, stream, options); });
}

nb::object call_gated_linear(Call& call) {
  // A plan has one type, so a dense one takes dense weights only.
  if (!call.is_planned() && is_quantized(call.take("gate"))) {
    return call_quantized_gated_linear(call);
  }
  const Tensor x = call.input("x");
  const Tensor gate = call.input("gate");
  const Tensor up = call.input("up");
  const MatmulOptions options = matmul_options(call, x, gate, true);
  return call.run_or_plan<GatedLinearPlan>(kGatedLinear, options, x, gate, up);
}

template <typename Options>
void attention_outputs(Call& call, Options& options, const Dims& shape, DType dtype) {
  call.out(options.out, shape, dtype);
  call.extra("lse", call.flag("return_lse"), options.lse, without_axis(shape, shape.size() - 1),
             DType::f32);
}

/// What the options of all forms of attention share.
template <typename Options>
void read_scores(Call& call, Options& options) {
  call.read("scale", options.scale);
  call.read("sinks", options.sinks);
  call.read("alibi_slopes", options.alibi_slopes);
  call.read("relative_bias", options.relative_bias);
  call.read("batch_invariant", options.batch_invariant);
}

template <typename Options>
void read_rotation(Call& call, Options& options) {
  call.read("rotary_dim", options.rotary_dim);
  call.read("interleaved", options.interleaved);
}

void read_scale(Call& call, const char* name, PoolScale& scale) {
  if (!call.has(name)) {
    return;
  }
  // NumPy's scalars have a shape too, but no DLPack.
  if (nb::hasattr(call.take(name), "__dlpack__")) {
    scale = call.input(name);
  } else {
    scale = converted<float>({call.function(), name}, call.take(name));
  }
}

/// What AttentionOptions and PagedAttentionOptions share.
template <typename Options>
void read_attention_options(Call& call, Options& options, const Tensor& q, const Tensor& v) {
  read_scores(call, options);
  call.read("causal", options.causal);
  call.read("window", options.window);
  call.read("softcap", options.softcap);
  call.read("q_starts", options.q_starts);
  call.read("max_q_len", options.max_q_len);
  call.read("max_kv_len", options.max_kv_len);
  Dims shape = q.shape();
  if (q.rank() > 0 && v.rank() > 0) {
    shape[q.rank() - 1] = v.size(-1);
  }
  attention_outputs(call, options, shape, q.dtype());
}

nb::object call_attention(Call& call) {
  const Tensor q = call.input("q");
  const Tensor k = call.input("k");
  const Tensor v = call.input("v");
  AttentionOptions options;
  call.read("mask", options.mask);
  call.read("kv_starts", options.kv_starts);
  read_attention_options(call, options, q, v);
  return call.run_or_plan<AttentionPlan>(attention, options, q, k, v);
}

nb::object call_paged_attention(Call& call) {
  const Tensor q = call.input("q");
  PagedKv kv;
  kv.page_table = call.input("page_table");
  kv.kv_lens = call.input("kv_lens");
  call.read("pool_index", kv.pool_index);
  for (const nb::handle pages : {call.take("k_pages"), call.take("v_pages")}) {
    const bool is_list = nb::isinstance<nb::list>(pages) || nb::isinstance<nb::tuple>(pages);
    if (is_list != static_cast<bool>(kv.pool_index)) {
      fail_invalid(
          "paged_attention: k_pages and v_pages are lists exactly when pool_index is given");
    }
  }
  std::vector<Tensor> k_pools;
  std::vector<Tensor> v_pools;
  if (kv.pool_index) {
    kv.k_pools = k_pools = call.inputs("k_pages");
    kv.v_pools = v_pools = call.inputs("v_pages");
  } else {
    kv.k_pages = call.input("k_pages");
    kv.v_pages = call.input("v_pages");
  }
  PagedAttentionOptions options;
  read_scale(call, "k_scale", options.k_scale);
  read_scale(call, "v_scale", options.v_scale);
  call.read("tree_mask", options.tree_mask);
  call.read("shared_prefixes", options.shared_prefixes);
  read_attention_options(call, options, q, v_pools.empty() ? kv.v_pages : v_pools[0]);
  return call.run_or_plan<PagedAttentionPlan>(paged_attention, options, q, kv);
}

nb::object call_encoder_attention(Call& call) {
  const Tensor qkv = call.input("qkv");
  EncoderAttentionOptions options;
  std::vector<float> frequencies;
  call.read("theta", options.theta);
  call.read("ntk_factor", options.ntk_factor);
  call.read("frequencies", frequencies);
  read_scores(call, options);
  read_rotation(call, options);
  call.read("starts", options.starts);
  call.read("max_len", options.max_len);
  if (frequencies.empty() ? !call.has("theta") : call.has("theta") || options.ntk_factor != 1) {
    fail_invalid("encoder_attention: give either theta, with ntk_factor, or frequencies");
  }
  options.frequencies = frequencies;
  attention_outputs(call, options, without_axis(qkv.shape(), 1), qkv.dtype());
  return call.run_or_plan<EncoderAttentionPlan>(encoder_attention, options, qkv);
}

nb::object call_merge_attention(Call& call) {
  const std::vector<Tensor> outs = call.inputs("outs");
  const std::vector<Tensor> lses = call.inputs("lses");
  MergeOptions options;
  attention_outputs(call, options, outs.at(0).shape(), outs.at(0).dtype());
  return call.run([&](Stream& stream) { merge_attention(outs, lses, stream, options); });
}

template <auto kNorm>
nb::object call_norm(Call& call) {
  const Tensor x = call.input("x");
  const Tensor weight = call.input("weight");
  NormOptions options;
  call.read("bias", options.bias);
  call.read("residual", options.residual);
  call.read("batch_invariant", options.batch_invariant);
  call.read("epsilon", options.epsilon);
  call.out(options.out, x.shape(), x.dtype());
  call.extra("sum", call.flag("return_sum"), options.sum, x.shape(), x.dtype());
  return call.run([&](Stream& stream) { kNorm(x, weight, stream, options); });
}

template <typename Table>
nb::object gather_from(Call& call, const Table& table, std::int64_t width, DType dtype) {
  const Tensor ids = call.input("ids");
  GatherOptions options;
  call.read("accumulate", options.accumulate);
  if (options.accumulate && !call.has("out")) {
    fail_invalid("gather: accumulate needs out");
  }
  call.out(options.out, {size_of_axis(ids, 0), width}, dtype);
  return call.run([&](Stream& stream) { gather(table, ids, stream, options); });
}

nb::object call_gather(Call& call) {
  if (is_quantized(call.take("table"))) {
    const QuantizedWeight& table = call.quantized("table");
    return gather_from(call, table, table.shape()[1], DType::f32);
  }
  const Tensor table = call.input("table");
  return gather_from(call, table, size_of_axis(table, 1), table.dtype());
}

nb::object call_append_kv(Call& call) {
  const Tensor k = call.input("k");
  const Tensor k_pages = call.target("k_pages");
  Tensor v;
  Tensor v_pages;
  call.read("v", v);
  call.write("v_pages", v_pages);
  const Tensor slots = call.input("slots");
  AppendOptions options;
  call.write("q", options.q);
  call.read("positions", options.positions);
  call.read("frequencies", options.frequencies);
  call.read("rotary_scale", options.rotary_scale);
  call.read("q_norm", options.q_norm);
  call.read("k_norm", options.k_norm);
  read_rotation(call, options);
  read_scale(call, "k_scale", options.k_scale);
  read_scale(call, "v_scale", options.v_scale);
  call.read("epsilon", options.epsilon);
  return call.run(
      [&](Stream& stream) { append_kv(k, v, k_pages, v_pages, slots, stream, options); });
}

nb::object call_rotate(Call& call) {
  const Tensor x = call.input("x");
  const Tensor positions = call.input("positions");
  const Tensor frequencies = call.input("frequencies");
  RotateOptions options;
  read_rotation(call, options);
  call.read("rotary_scale", options.rotary_scale);
  call.out(options.out, x.shape(), x.dtype());
  return call.run([&](Stream& stream) { rotate(x, positions, frequencies, stream, options); });
}

nb::object call_gated_delta_rule(Call& call) {
  const Tensor q = call.input("q");
  const Tensor k = call.input("k");
  const Tensor v = call.input("v");
  const Tensor log_decay = call.input("log_decay");
  const Tensor beta = call.input("beta");
  const Tensor state = call.target("state");
  DeltaRuleOptions options;
  call.read("starts", options.starts);
  call.read("slots", options.slots);
  call.read("batch_invariant", options.batch_invariant);
  call.out(options.out, v.shape(), v.dtype());
  return call.run(
      [&](Stream& stream) { gated_delta_rule(q, k, v, log_decay, beta, state, stream, options); });
}

nb::object call_causal_conv1d(Call& call) {
  const Tensor x = call.input("x");
  const Tensor weight = call.input("weight");
  const Tensor state = call.target("state");
  ConvolutionOptions options;
  call.read("starts", options.starts);
  call.read("slots", options.slots);
  call.read("bias", options.bias);
  call.read("activation", options.activation);
  call.out(options.out, x.shape(), x.dtype());
  return call.run([&](Stream& stream) { causal_conv1d(x, weight, state, stream, options); });
}

nb::object call_pool(Call& call) {
  const Tensor x = call.input("x");
  const Tensor starts = call.input("starts");
  PoolOptions options;
  call.read("pooling", options.pooling);
  call.read("normalize", options.normalize);
  call.read("batch_invariant", options.batch_invariant);
  const std::int64_t batch = std::max<std::int64_t>(size_of_axis(starts, 0) - 1, 0);
  call.out(options.out, {batch, size_of_axis(x, 1)}, DType::f32);
  return call.run([&](Stream& stream) { pool(x, starts, stream, options); });
}

nb::object call_sample(Call& call) {
  const Tensor logits = call.input("logits");
  SampleOptions options;
  call.read("temperature", options.temperature);
  call.read("top_k", options.top_k);
  call.read("top_p", options.top_p);
  call.read("min_p", options.min_p);
  call.read("seeds", options.seeds);
  call.read("steps", options.steps);
  call.read("history", options.history);
  call.read("history_starts", options.history_starts);
  call.read("prompt_lengths", options.prompt_lengths);
  call.read("latest", options.latest);
  call.read("repetition_penalty", options.repetition_penalty);
  call.read("presence_penalty", options.presence_penalty);
  call.read("frequency_penalty", options.frequency_penalty);
  call.read("bias_tokens", options.bias_tokens);
  call.read("bias_values", options.bias_values);
  call.read("bias_starts", options.bias_starts);
  call.read("batch_invariant", options.batch_invariant);
  std::uint32_t top = 0;
  call.read("return_top", top);
  const std::int64_t rows = size_of_axis(logits, 0);
  call.out(options.out, {rows}, DType::i32);
  call.extra("logprobs", call.flag("return_logprobs"), options.logprobs, {rows}, DType::f32);
  call.extra("top_tokens", top > 0, options.top_tokens, {rows, top}, DType::i32);
  call.extra("top_logprobs", top > 0, options.top_logprobs, {rows, top}, DType::f32);
  return call.run([&](Stream& stream) { sample(logits, stream, options); });
}

nb::object call_copy(Call& call) {
  const Tensor target = call.target("target");
  const Tensor source = call.input("source");
  return call.run([&](Stream& stream) { copy(source, target, stream); });
}

nb::object call_fill(Call& call) {
  const Tensor target = call.target("target");
  const auto value = converted<double>({"fill", "value"}, call.take("value"));
  return call.run([&](Stream& stream) { fill(target, value, stream); });
}

struct Operation {
  const char* name;
  nb::object (*function)(Call&);

  /// NotImplemented if torch must see the call.
  nb::object operator()(const nb::dict& arguments, Call::Mode mode) const {
    try {
      Call call(name, arguments, mode);
      return function(call);
    } catch (const NeedsTorch&) {
      return nb::not_implemented();
    }
  }
};

constexpr Operation kOperations[] = {
    {"linear", call_linear},
    {"matmul", call_matmul},
    {"gated_linear", call_gated_linear},
    {"round_rows", call_round_rows},
    {"rounded_linear", call_rounded_linear},
    {"attention", call_attention},
    {"paged_attention", call_paged_attention},
    {"encoder_attention", call_encoder_attention},
    {"merge_attention", call_merge_attention},
    {"rms_norm", call_norm<rms_norm>},
    {"layer_norm", call_norm<layer_norm>},
    {"gather", call_gather},
    {"append_kv", call_append_kv},
    {"rotate", call_rotate},
    {"gated_delta_rule", call_gated_delta_rule},
    {"causal_conv1d", call_causal_conv1d},
    {"pool", call_pool},
    {"sample", call_sample},
    {"route", call_route},
    {"experts", call_experts},
    {"grouped_linear", call_grouped_linear},
    {"copy", call_copy},
    {"fill", call_fill},
    {"quantized_linear", call_quantized_linear},
    {"quantized_gated_linear", call_quantized_gated_linear},
};

const Operation& operation_named(std::string_view name) {
  const Operation* found = std::ranges::find(kOperations, name, &Operation::name);
  if (found == std::end(kOperations)) {
    fail_invalid("there is no operation named {}", name);
  }
  return *found;
}

/// A plan, with the operation that knows its type.
struct OperationPlan {
  OperationPlan(std::string_view name, const nb::dict& arguments)
      : operation(operation_named(name)) {
    operation(arguments, {.watch = Watch::nothing, .plan = &plan});
  }

  const Operation& operation;
  std::shared_ptr<const Plan> plan;
};

}  // namespace

void bind_operations(nb::module_& module) {
  for (const auto& [function, watch] :
       {std::pair("call", Watch::everything), std::pair("call_watching_tensors", Watch::tensors),
        std::pair("call_unwatched", Watch::nothing)}) {
    module.def(function, [watch = watch](std::string_view name, const nb::dict& arguments) {
      return operation_named(name)(arguments, {.watch = watch});
    });
  }
  nb::class_<OperationPlan>(module, "Plan")
      .def(nb::init<std::string_view, const nb::dict&>())
      .def("run",
           [](OperationPlan& self, const nb::dict& arguments) {
             return self.operation(arguments, {.watch = Watch::tensors, .plan = &self.plan});
           })
      .def("workspace_bytes",
           [](const OperationPlan& self) { return self.plan->workspace_bytes(); })
      .def("launches", [](const OperationPlan& self) { return to_tuples(self.plan->launches()); });
}

}  // namespace treadle::python
