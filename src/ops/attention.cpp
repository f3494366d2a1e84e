#include "treadle/attention.h"

#include <algorithm>
#include <cmath>

#include "ops/attention_spec.h"

namespace treadle {
namespace {

using ops::AttentionSpecBuilder;
using ops::AttentionTensors;
using ops::Call;
using ops::Checked;
using ops::describe_optional;
using ops::ScoreOptions;

/// For AttentionOptions and PagedAttentionOptions.
template <typename Options>
void describe_extents(Call& call, const Options& options) {
  call.option(options.causal);
  call.option(options.window.left);
  call.option(options.window.right);
  describe_optional(call, options.max_q_len);
  describe_optional(call, options.max_kv_len);
}

/// Whether `v` is a shorter view of the start of each of k's heads.
bool is_start_of(const Tensor& v, const Tensor& k) {
  if (!v || !k || v.rank() != k.rank() || v.rank() == 0 || v.size(-1) >= k.size(-1) ||
      v.data() != k.data()) {
    return false;
  }
  for (int axis = 0; axis + 1 < k.rank(); ++axis) {
    if (ops::effective_stride(v, axis) != ops::effective_stride(k, axis)) {
      return false;
    }
  }
  return true;
}

Tensor new_output_for(const char* operation, const Tensor& q, const char* name, const Tensor& v,
                      Stream& stream) {
  Checked(operation, "q", q).floating();
  Checked(operation, name, v).contiguous_last_axis();
  return Tensor::empty(ops::with_head_dim(q.shape(), v.size(-1)), q.dtype(), stream);
}

struct Unpaged {
  static constexpr char kOperation[] = "attention";
  const Tensor& q;
  const Tensor& k;
  const Tensor& v;
  const AttentionOptions& options;

  Tensor new_output(Stream& stream) const { return new_output_for(kOperation, q, "v", v, stream); }

  AttentionTensors tensors(const Tensor& out) const {
    return {.q = q,
            .out = out,
            .lse = options.lse,
            .scores = ScoreOptions::of(options, options.softcap),
            .q_starts = options.q_starts,
            .kv_starts = options.kv_starts,
            .mask = options.mask};
  }

  bool values_in_keys() const { return is_start_of(v, k); }

  void describe(Call& call, const Tensor& out) const {
    tensors(out).describe(call);
    call.input("k", k);
    call.input("v", v);
    describe_extents(call, options);
    call.option(values_in_keys());
    call.batch_invariant(options.batch_invariant);
  }

  backend::KernelPtr prepare(backend::Device& device, const Tensor& out) const {
    const bool packed = static_cast<bool>(options.q_starts);
    if (packed != static_cast<bool>(options.kv_starts)) {
      fail_invalid("{}: the packed form needs both q_starts and kv_starts, got only one",
                   kOperation);
    }
    const int rank = packed ? 3 : 4;
    const char* axes = packed ? "[tokens, heads, d], as starts are given"
                              : "[batch, length, heads, d], as no starts are given";
    Checked(kOperation, "q", q).rank(rank, axes);
    Checked(kOperation, "k", k).rank(rank, axes);
    Checked(kOperation, "v", v).rank(rank, axes);
    AttentionSpecBuilder builder(kOperation, options.batch_invariant);
    builder.set_queries(tensors(out), v, options.max_q_len);
    builder.set_unpaged_keys(tensors(out), k, v, options.max_kv_len);
    builder.spec.values_in_keys = values_in_keys();
    builder.set_window(options.window, options.causal);
    if (options.mask) {
      builder.set_mask(options.mask);
    }
    return builder.prepare(device);
  }
};

struct Paged {
  static constexpr char kOperation[] = "paged_attention";
  const Tensor& q;
  const PagedKv& kv;
  const PagedAttentionOptions& options;

  Tensor new_output(Stream& stream) const {
    check_lists();
    return new_output_for(kOperation, q, "v_pages", v_pools()[0], stream);
  }

  AttentionTensors tensors(const Tensor& out) const {
    return {.q = q,
            .out = out,
            .lse = options.lse,
            .scores = ScoreOptions::of(options, options.softcap),
            .q_starts = options.q_starts,
            .page_table = kv.page_table,
            .kv_lens = kv.kv_lens,
            .pool_index = kv.pool_index,
            .tree_mask = options.tree_mask,
            .k_scale = options.k_scale,
            .v_scale = options.v_scale};
  }

  std::span<const Tensor> k_pools() const {
    return kv.pool_index ? kv.k_pools : std::span(&kv.k_pages, 1);
  }
  std::span<const Tensor> v_pools() const {
    return kv.pool_index ? kv.v_pools : std::span(&kv.v_pages, 1);
  }

  bool values_in_keys() const { return std::ranges::equal(v_pools(), k_pools(), is_start_of); }

  void check_lists() const {
    const bool has_lists = !kv.k_pools.empty() || !kv.v_pools.empty();
    if (has_lists != static_cast<bool>(kv.pool_index) ||
        (has_lists && (kv.k_pages || kv.v_pages || kv.k_pools.size() != kv.v_pools.size()))) {
      fail_invalid(
          "{}: expected either one shared pool, or equally long lists of pools with a pool_index, "
          "got {} shared pool, {} key pools, {} value pools and {} pool_index",
          kOperation, kv.k_pages || kv.v_pages ? "a" : "no", kv.k_pools.size(), kv.v_pools.size(),
          kv.pool_index ? "a" : "no");
    }
  }

  void describe(Call& call, const Tensor& out) const {
    check_lists();
    tensors(out).describe(call);
    call.option(options.shared_prefixes);
    for (std::size_t pool = 0; pool < k_pools().size(); ++pool) {
      call.input("k_pages", k_pools()[pool]);
      call.input("v_pages", v_pools()[pool]);
    }
    describe_extents(call, options);
    call.option(values_in_keys());
    call.batch_invariant(options.batch_invariant);
  }

  backend::KernelPtr prepare(backend::Device& device, const Tensor& out) const {
    if (options.q_starts) {
      Checked(kOperation, "q", q).rank(3, "[tokens, heads, d], as q_starts is given");
    } else if (q.rank() != 4) {
      Checked(kOperation, "q", q).rank(3, "[batch, heads, d] or [batch, q_len, heads, d]");
    }
    Checked(kOperation, "k_pages", k_pools()[0]).rank(4, "[pages, page_size, kv_heads, d]");
    Checked(kOperation, "v_pages", v_pools()[0]).rank(4, "[pages, page_size, kv_heads, dv]");
    AttentionSpecBuilder builder(kOperation, options.batch_invariant);
    builder.set_queries(tensors(out), v_pools()[0], options.max_q_len);
    for (std::size_t pool = 0; pool < k_pools().size(); ++pool) {
      builder.add_pool(q, k_pools()[pool], v_pools()[pool], k_pools()[0]);
    }
    builder.set_page_table(kv, options.max_kv_len);
    builder.spec.kv_format =
        ops::checked_format(kOperation, k_pools()[0], options.k_scale, options.v_scale);
    builder.spec.values_in_keys = values_in_keys();
    builder.spec.shared_prefixes = options.shared_prefixes && !options.batch_invariant;
    builder.set_window(options.window, options.causal);
    if (options.tree_mask) {
      builder.set_tree(options.tree_mask, options.causal);
    }
    return builder.prepare(device);
  }
};

class Encoder {
 public:
  static constexpr char kOperation[] = "encoder_attention";

  Encoder(const Tensor& qkv, const EncoderAttentionOptions& options) : options(options) {
    const Checked checked(kOperation, "qkv", qkv);
    checked.floating().rank(4, "[tokens, 3, heads, d]").contiguous_last_axis();
    if (qkv.size(1) != 3 || (!options.rotary_dim && qkv.size(3) % 2 != 0)) {
      checked.refuse("be [tokens, 3, heads, d] with d even");
    }
    q_ = qkv.select(1, 0);
    k_ = qkv.select(1, 1);
    v_ = qkv.select(1, 2);
  }

  const EncoderAttentionOptions& options;

  Tensor new_output(Stream& stream) const { return Tensor::empty(q_.shape(), q_.dtype(), stream); }

  void describe(Call& call, const Tensor& out) const {
    AttentionTensors{
        q_, out, options.lse, ScoreOptions::of(options, 0), options.starts, options.starts}
        .describe(call);
    call.input("k", k_);
    call.input("v", v_);
    call.real_option(options.theta);
    call.real_option(options.ntk_factor);
    describe_optional(call, options.rotary_dim);
    call.option(options.interleaved);
    call.batch_invariant(options.batch_invariant);
    describe_optional(call, options.max_len);
    for (const float frequency : options.frequencies) {
      call.real_option(frequency);
    }
  }

  backend::KernelPtr prepare(backend::Device& device, const Tensor& out) const {
    Checked(kOperation, "out", out).shape(q_.shape());
    if (options.lse) {
      Checked(kOperation, "lse", options.lse).log_sum_exp(q_.shape());
    }
    // Without starts, the tokens are a dense batch of one.
    const auto batched = [&](const Tensor& tensor) {
      return options.starts || !tensor ? tensor : tensor.expand_dims(0);
    };
    const Tensor q = batched(q_);
    const Tensor batched_out = batched(out);
    const Tensor lse = batched(options.lse);
    const AttentionTensors tensors{
        q, batched_out, lse, ScoreOptions::of(options, 0), options.starts, options.starts};
    AttentionSpecBuilder builder(kOperation, options.batch_invariant);
    builder.set_queries(tensors, v_, options.max_len);
    builder.set_unpaged_keys(tensors, batched(k_), batched(v_), options.max_len);
    const backend::Rotation rotation = ops::checked_rotation(
        kOperation, builder.spec.head_dim, options.rotary_dim, options.interleaved);
    builder.spec.rotation = rotation;
    builder.spec.rotary_frequencies = frequencies(rotation.dim);
    return builder.prepare(device);
  }

 private:
  std::vector<float> frequencies(int rotary_dim) const {
    std::vector<float> table(options.frequencies.begin(), options.frequencies.end());
    if (table.empty()) {
      const double theta = options.theta;
      const double factor = options.ntk_factor;
      if (!(std::isfinite(theta) && theta > 0 && std::isfinite(factor) && factor > 0)) {
        fail_invalid("{}: expected theta and ntk_factor to be finite and positive, got {} and {}",
                     kOperation, theta, factor);
      }
      for (int pair = 0; pair < rotary_dim / 2; ++pair) {
        table.push_back(static_cast<float>(std::pow(theta * factor, -2.0 * pair / rotary_dim) *
                                           std::pow(factor, -2.0 / rotary_dim)));
      }
    }
    if (std::ssize(table) != rotary_dim / 2) {
      fail_invalid("{}: expected {} frequencies for {} {}, got {}", kOperation, rotary_dim / 2,
                   options.rotary_dim ? "rotary_dim" : "head size", rotary_dim, table.size());
    }
    for (const float frequency : table) {
      ops::check_finite(kOperation, "each frequency", frequency);
    }
    return table;
  }

  Tensor q_;
  Tensor k_;
  Tensor v_;
};

template <typename Form>
Tensor run_form(const Form& form, Stream& stream) {
  Tensor out = form.options.out ? form.options.out : form.new_output(stream);
  Call call(Form::kOperation);
  form.describe(call, out);
  call.run(stream, [&](backend::Device& device) { return form.prepare(device, out); });
  return out;
}

template <typename Form>
std::shared_ptr<const runtime::PlanState> plan_form(const Form& form) {
  Call call(Form::kOperation);
  form.describe(call, form.options.out);
  return call.plan([&](backend::Device& device) { return form.prepare(device, form.options.out); });
}

template <typename Form>
void run_planned(const Form& form, const runtime::PlanState& plan, Stream& stream,
                 const Buffer& workspace) {
  Call call(Form::kOperation);
  form.describe(call, form.options.out);
  call.run(plan, stream, workspace);
}

}  // namespace

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, Stream& stream,
                 const AttentionOptions& options) {
  return run_form(Unpaged{q, k, v, options}, stream);
}

Tensor paged_attention(const Tensor& q, const PagedKv& kv, Stream& stream,
                       const PagedAttentionOptions& options) {
  return run_form(Paged{q, kv, options}, stream);
}

Tensor encoder_attention(const Tensor& qkv, Stream& stream,
                         const EncoderAttentionOptions& options) {
  return run_form(Encoder(qkv, options), stream);
}

AttentionPlan::AttentionPlan(const Tensor& q, const Tensor& k, const Tensor& v,
                             const AttentionOptions& options)
    : Plan(plan_form(Unpaged{q, k, v, options})) {}

void AttentionPlan::run(const Tensor& q, const Tensor& k, const Tensor& v, Stream& stream,
                        const AttentionOptions& options, const Buffer& workspace) const {
  run_planned(Unpaged{q, k, v, options}, state(), stream, workspace);
}

PagedAttentionPlan::PagedAttentionPlan(const Tensor& q, const PagedKv& kv,
                                       const PagedAttentionOptions& options)
    : Plan(plan_form(Paged{q, kv, options})) {}

void PagedAttentionPlan::run(const Tensor& q, const PagedKv& kv, Stream& stream,
                             const PagedAttentionOptions& options, const Buffer& workspace) const {
  run_planned(Paged{q, kv, options}, state(), stream, workspace);
}

EncoderAttentionPlan::EncoderAttentionPlan(const Tensor& qkv,
                                           const EncoderAttentionOptions& options)
    : Plan(plan_form(Encoder(qkv, options))) {}

void EncoderAttentionPlan::run(const Tensor& qkv, Stream& stream,
                               const EncoderAttentionOptions& options,
                               const Buffer& workspace) const {
  run_planned(Encoder(qkv, options), state(), stream, workspace);
}

}  // namespace treadle
