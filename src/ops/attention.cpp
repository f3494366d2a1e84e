#include "treadle/attention.h"

#include <algorithm>
#include <cmath>

#include "core/strides.h"
#include "ops/attention_checks.h"

namespace treadle {
namespace {

using backend::AttentionSpec;
using ops::Call;
using ops::Checked;
using ops::describe_optional;
using ops::kOptional;
using ops::no_tensor;
using Bound = std::optional<std::int64_t>;

/// The modifiers of the scores, as any form's options give them.
struct Scores {
  std::optional<float> scale;
  float softcap;
  const Tensor& sinks;
  const Tensor& alibi_slopes;
  const Tensor& relative_bias;

  template <typename Options>
  static Scores of(const Options& options, float softcap) {
    return {options.scale, softcap, options.sinks, options.alibi_slopes, options.relative_bias};
  }

  void describe(Call& call) const {
    call.input("sinks", sinks, kOptional);
    call.input("alibi_slopes", alibi_slopes, kOptional);
    call.input("relative_bias", relative_bias, kOptional);
    describe_optional(call, scale);
    call.real_option(softcap);
  }

  /// For the queries of `spec`.
  backend::ScoreModifiers checked(const char* operation, const AttentionSpec& spec) const {
    backend::ScoreModifiers modifiers{
        .scale = scale.value_or(static_cast<float>(1 / std::sqrt(spec.head_dim))),
        .softcap = softcap,
        .has_sinks = static_cast<bool>(sinks)};
    ops::check_finite(operation, "scale", modifiers.scale);
    ops::check_not_negative(operation, "softcap", softcap);
    if (sinks) {
      Checked(operation, "sinks", sinks).dtype(DType::f32).vector(spec.heads);
    }
    if (alibi_slopes) {
      const bool by_sequence = alibi_slopes.rank() == 2;
      Checked(operation, "alibi_slopes", alibi_slopes)
          .dtype(DType::f32)
          .shape(by_sequence ? Dims{spec.batch, spec.heads} : Dims{spec.heads})
          .contiguous_last_axis();
      modifiers.alibi_stride = by_sequence ? ops::effective_stride(alibi_slopes, 0) : 0;
    }
    if (relative_bias) {
      const Checked table(operation, "relative_bias", relative_bias);
      table.floating().rank(2, "[heads, 2r + 1]");
      if (relative_bias.size(0) != spec.heads || relative_bias.size(1) % 2 == 0) {
        table.refuse(fmt::format("be [{}, 2r + 1]: an odd number for each head", spec.heads));
      }
      ops::check_fits_int32(operation, "biases for a head", relative_bias.size(1));
      modifiers.relative_bias = {table.rows(), relative_bias.size(1) / 2};
    }
    return modifiers;
  }
};

const PoolScale& no_scale() {
  static const PoolScale one = 1.0F;
  return one;
}

/// The tensors of a call, by slot, apart from keys and values.
struct Tensors {
  const Tensor& q;
  const Tensor& out;
  const Tensor& lse;
  Scores scores;
  const Tensor& q_starts;
  const Tensor& kv_starts = no_tensor();
  const Tensor& mask = no_tensor();
  const Tensor& page_table = no_tensor();
  const Tensor& kv_lens = no_tensor();
  const Tensor& pool_index = no_tensor();
  const Tensor& tree_mask = no_tensor();
  const PoolScale& k_scale = no_scale();
  const PoolScale& v_scale = no_scale();

  void describe(Call& call) const {
    call.input("q", q);
    call.output("out", out);
    call.output("lse", lse, kOptional);
    call.input("mask", mask, kOptional);
    call.input("q_starts", q_starts, kOptional);
    call.input("kv_starts", kv_starts, kOptional);
    call.input("page_table", page_table, kOptional);
    call.input("kv_lens", kv_lens, kOptional);
    call.input("pool_index", pool_index, kOptional);
    scores.describe(call);
    call.input("tree_mask", tree_mask, kOptional);
    ops::describe_scale(call, "k_scale", k_scale);
    ops::describe_scale(call, "v_scale", v_scale);
  }
};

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

/// Fills a spec, one concern at a time, in the order of these functions.
class SpecBuilder {
 public:
  SpecBuilder(const char* operation, bool batch_invariant)
      : spec(ops::SpecFactory::make<AttentionSpec>(batch_invariant)), operation_(operation) {}

  AttentionSpec spec;

  /// q is [tokens, heads, d] with starts. Without them it is [batch, q_len, heads, d], or
  /// [batch, heads, d]. `v` is any tensor of values, and has a last axis.
  void set_queries(const Tensors& tensors, const Tensor& v, Bound max_q_len) {
    const Tensor& q = tensors.q;
    const Checked checked(operation_, "q", q);
    checked.floating();
    spec.dtype = q.dtype();
    spec.head_dim = ops::checked_head_dim(operation_, q.size(-1), ops::kMaxKeyDim);
    spec.value_dim = ops::checked_head_dim(operation_, v.size(-1));
    ops::check_fits_int32(operation_, "query rows", q.element_count() / spec.head_dim);
    ops::check_fits_int32(operation_, "heads", q.size(-2));
    spec.heads = static_cast<int>(q.size(-2));
    spec.q = checked.heads();
    spec.out = Checked(operation_, "out", tensors.out)
                   .dtype(q.dtype())
                   .shape(ops::with_head_dim(q.shape(), spec.value_dim))
                   .heads();
    if (tensors.lse) {
      spec.lse = Checked(operation_, "lse", tensors.lse).log_sum_exp(q.shape());
    }
    spec.packed_queries = static_cast<bool>(tensors.q_starts);
    spec.batch = spec.packed_queries ? Checked(operation_, "q_starts", tensors.q_starts).starts()
                                     : q.size(0);
    spec.scores = tensors.scores.checked(operation_, spec);
    if (spec.packed_queries) {
      spec.q_tokens = q.size(0);
      spec.max_q_len = std::max<std::int64_t>(bounded("max_q_len", max_q_len, spec.q_tokens), 1);
      return;
    }
    spec.max_q_len = exact("max_q_len", max_q_len, q.rank() == 4 ? q.size(1) : 1);
    spec.q_tokens = spec.batch * spec.max_q_len;
    if (q.rank() == 3) {
      for (backend::HeadsLayout* layout : {&spec.q, &spec.out, spec.lse ? &*spec.lse : nullptr}) {
        if (layout != nullptr) {
          std::swap(layout->outer_stride, layout->token_stride);
        }
      }
    }
  }

  /// Checks the last two axes of a tensor of keys against q's.
  void set_kv_heads(const Tensor& q, const char* name, const Tensor& keys) {
    const std::int64_t kv_heads = keys.size(-2);
    const bool heads_divide =
        kv_heads == spec.heads || (kv_heads > 0 && spec.heads % kv_heads == 0);
    if (keys.size(-1) != spec.head_dim || !heads_divide) {
      fail_invalid(
          "{}: expected {} to have q's head size, and a number of heads that divides "
          "q's, but q is {} and {} is {}",
          operation_, name, to_string(q), name, to_string(keys));
    }
    spec.kv_heads = static_cast<int>(kv_heads);
  }

  void set_unpaged_keys(const Tensors& tensors, const Tensor& k, const Tensor& v,
                        Bound max_kv_len) {
    const Checked keys(operation_, "k", k);
    set_kv_heads(tensors.q, "k", k);
    if (k.dtype() != spec.dtype) {
      fail_invalid("{}: expected k to have q's type, but q is {} and k is {}", operation_,
                   to_string(tensors.q), to_string(k));
    }
    const Checked values(operation_, "v", v);
    values.dtype(k.dtype()).shape(ops::with_head_dim(k.shape(), spec.value_dim));
    spec.kv = {{0, keys.heads(), values.heads()}};
    spec.kv_format.dtype = spec.dtype;
    ops::check_fits_int32(operation_, "keys", k.size(-3));
    if (tensors.kv_starts) {
      Checked(operation_, "kv_starts", tensors.kv_starts).shape({spec.batch + 1}).starts();
      spec.keys = AttentionSpec::Keys::packed;
      spec.kv_tokens = k.size(0);
      spec.max_kv_len = bounded("max_kv_len", max_kv_len, spec.kv_tokens);
      return;
    }
    if (k.size(0) != spec.batch) {
      keys.refuse(fmt::format("have q's batch of {}", spec.batch));
    }
    spec.max_kv_len = exact("max_kv_len", max_kv_len, k.size(1));
  }

  /// `like` is the first pool, with which all must agree in everything but capacity and strides.
  void add_pool(const Tensor& q, const Tensor& k_pages, const Tensor& v_pages, const Tensor& like) {
    Checked(operation_, "k_pages", k_pages).rank(4, "[pages, page_size, kv_heads, d]");
    set_kv_heads(q, "k_pages", k_pages);
    spec.kv.push_back(ops::checked_pool(operation_, k_pages, v_pages, spec.dtype));
    if (k_pages.size(1) != like.size(1) || k_pages.size(2) != like.size(2)) {
      fail_invalid("{}: expected pools of one page size and head count, got {} and {}", operation_,
                   to_string(like), to_string(k_pages));
    }
    Checked(operation_, "k_pages", k_pages).dtype(like.dtype());
    Checked(operation_, "v_pages", v_pages)
        .shape(ops::with_head_dim(k_pages.shape(), spec.value_dim));
    spec.page_size = k_pages.size(1);
  }

  void set_page_table(const PagedKv& kv, Bound max_kv_len) {
    const Checked table(operation_, "page_table", kv.page_table);
    table.dtype(DType::i32).rank(2, "[batch, max_pages]").contiguous_last_axis();
    if (kv.page_table.size(0) != spec.batch) {
      table.refuse(fmt::format("have a row for each of {} sequences", spec.batch));
    }
    Checked(operation_, "kv_lens", kv.kv_lens).dtype(DType::i32).vector(spec.batch);
    if (kv.pool_index) {
      Checked(operation_, "pool_index", kv.pool_index).dtype(DType::i32).vector(spec.batch);
    }
    ops::check_fits_int32(operation_, "pages in a row of the table", kv.page_table.size(1));
    spec.keys = AttentionSpec::Keys::paged;
    spec.has_pool_index = static_cast<bool>(kv.pool_index);
    spec.page_table_stride = ops::effective_stride(kv.page_table, 0);
    spec.max_kv_len =
        bounded("max_kv_len", max_kv_len,
                std::min<std::int64_t>(kv.page_table.size(1) * spec.page_size, INT32_MAX));
  }

  template <typename Options>
  void set_window(const Options& options) {
    const auto [left, right] = options.window;
    if (left < -1 || right < -1) {
      fail_invalid("{}: expected each side of the window to be -1 or more, got ({}, {})",
                   operation_, left, right);
    }
    // A side that no sequence can reach is no limit, and then fits 32 bits whatever it was.
    spec.window_left = left < spec.max_kv_len ? left : -1;
    spec.window_right = right < spec.max_q_len ? right : -1;
    if (options.causal) {
      spec.window_right = 0;
    }
  }

  void set_mask(const Tensor& mask) {
    const Checked checked(operation_, "mask", mask);
    if (spec.packed_queries) {
      fail_unsupported("{}: a mask needs the dense form, but starts were given", operation_);
    }
    if (mask.dtype() != DType::boolean && !is_floating(mask.dtype())) {
      checked.refuse("be boolean or floating");
    }
    const Dims scores{spec.batch, spec.heads, spec.max_q_len, spec.max_kv_len};
    const std::optional<Dims> strides = broadcast_strides(mask.shape(), mask.strides(), scores);
    if (!strides) {
      checked.refuse("broadcast to [batch, heads, q_len, kv_len] = " + to_string(scores));
    }
    spec.mask = {mask.dtype(), *strides, runtime::alignment_of(mask)};
  }

  void set_tree(const Tensor& tree_mask, bool causal) {
    const Checked checked(operation_, "tree_mask", tree_mask);
    checked.dtype(DType::boolean).contiguous_last_axis();
    const std::int64_t size = tree_mask.size(-1);
    const bool by_sequence = tree_mask.rank() == 3;
    checked.shape(by_sequence ? Dims{spec.batch, size, size} : Dims{size, size});
    if (!causal) {
      fail_invalid("{}: tree_mask needs causal attention", operation_);
    }
    if (spec.batch_invariant()) {
      // A branch's keys lie elsewhere in the sum than they would alone.
      fail_unsupported("{}: batch_invariant cannot be kept with a tree_mask", operation_);
    }
    if (size > backend::TreeMask::kMaxSize) {
      fail_unsupported("{}: expected a tree_mask of at most {} tokens, got {}", operation_,
                       backend::TreeMask::kMaxSize, to_string(tree_mask));
    }
    if (size > 0) {
      spec.tree = {static_cast<int>(size), by_sequence ? ops::effective_stride(tree_mask, 0) : 0,
                   ops::effective_stride(tree_mask, -2)};
    }
  }

  backend::KernelPtr prepare(backend::Device& device) const {
    const bool is_empty = spec.batch == 0 || spec.q_tokens == 0 || spec.heads == 0;
    return is_empty ? nullptr : device.prepare(spec);
  }

 private:
  /// The bound on lengths that are in device memory, and can be `most` at most.
  std::int64_t bounded(const char* name, Bound given, std::int64_t most) const {
    ops::check_not_negative(operation_, name, static_cast<double>(given.value_or(0)));
    return std::min(given.value_or(most), most);
  }

  /// The length that a dense shape gives every sequence.
  std::int64_t exact(const char* name, Bound given, std::int64_t length) const {
    if (given.value_or(length) < length) {
      fail_invalid("{}: {} is {}, but the sequences have {} tokens", operation_, name, *given,
                   length);
    }
    return length;
  }

  const char* operation_;
};

struct Unpaged {
  static constexpr char kOperation[] = "attention";
  const Tensor& q;
  const Tensor& k;
  const Tensor& v;
  const AttentionOptions& options;

  Tensor new_output(Stream& stream) const { return new_output_for(kOperation, q, "v", v, stream); }

  Tensors tensors(const Tensor& out) const {
    return {.q = q,
            .out = out,
            .lse = options.lse,
            .scores = Scores::of(options, options.softcap),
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
    SpecBuilder builder(kOperation, options.batch_invariant);
    builder.set_queries(tensors(out), v, options.max_q_len);
    builder.set_unpaged_keys(tensors(out), k, v, options.max_kv_len);
    builder.spec.values_in_keys = values_in_keys();
    builder.set_window(options);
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

  Tensors tensors(const Tensor& out) const {
    return {.q = q,
            .out = out,
            .lse = options.lse,
            .scores = Scores::of(options, options.softcap),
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
    SpecBuilder builder(kOperation, options.batch_invariant);
    builder.set_queries(tensors(out), v_pools()[0], options.max_q_len);
    for (std::size_t pool = 0; pool < k_pools().size(); ++pool) {
      builder.add_pool(q, k_pools()[pool], v_pools()[pool], k_pools()[0]);
    }
    builder.set_page_table(kv, options.max_kv_len);
    builder.spec.kv_format =
        ops::checked_format(kOperation, k_pools()[0], options.k_scale, options.v_scale);
    builder.spec.values_in_keys = values_in_keys();
    builder.spec.shared_prefixes = options.shared_prefixes && !options.batch_invariant;
    builder.set_window(options);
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
    Tensors{q_, out, options.lse, Scores::of(options, 0), options.starts, options.starts}.describe(
        call);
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
    const Tensors tensors{
        q, batched_out, lse, Scores::of(options, 0), options.starts, options.starts};
    SpecBuilder builder(kOperation, options.batch_invariant);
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
