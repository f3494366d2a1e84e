#include "ops/attention_spec.h"

#include <algorithm>
#include <cmath>

#include "core/strides.h"

namespace treadle::ops {

const PoolScale& no_scale() {
  static const PoolScale one = 1.0F;
  return one;
}

void ScoreOptions::describe(Call& call) const {
  call.input("sinks", sinks, kOptional);
  call.input("alibi_slopes", alibi_slopes, kOptional);
  call.input("relative_bias", relative_bias, kOptional);
  describe_optional(call, scale);
  call.real_option(softcap);
}

backend::ScoreModifiers ScoreOptions::checked(const char* operation,
                                              const backend::AttentionSpec& spec) const {
  backend::ScoreModifiers modifiers{
      .scale = scale.value_or(static_cast<float>(1 / std::sqrt(spec.head_dim))),
      .softcap = softcap,
      .has_sinks = static_cast<bool>(sinks)};
  check_finite(operation, "scale", modifiers.scale);
  check_not_negative(operation, "softcap", softcap);
  if (sinks) {
    Checked(operation, "sinks", sinks).dtype(DType::f32).vector(spec.heads);
  }
  if (alibi_slopes) {
    const bool by_sequence = alibi_slopes.rank() == 2;
    Checked(operation, "alibi_slopes", alibi_slopes)
        .dtype(DType::f32)
        .shape(by_sequence ? Dims{spec.batch, spec.heads} : Dims{spec.heads})
        .contiguous_last_axis();
    modifiers.alibi_stride = by_sequence ? effective_stride(alibi_slopes, 0) : 0;
  }
  if (relative_bias) {
    const Checked table(operation, "relative_bias", relative_bias);
    table.floating().rank(2, "[heads, 2r + 1]");
    if (relative_bias.size(0) != spec.heads || relative_bias.size(1) % 2 == 0) {
      table.refuse(fmt::format("be [{}, 2r + 1]: an odd number for each head", spec.heads));
    }
    check_fits_int32(operation, "biases for a head", relative_bias.size(1));
    modifiers.relative_bias = {table.rows(), relative_bias.size(1) / 2};
  }
  return modifiers;
}

void AttentionTensors::describe(Call& call) const {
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
  describe_scale(call, "k_scale", k_scale);
  describe_scale(call, "v_scale", v_scale);
}

void AttentionSpecBuilder::set_queries(const AttentionTensors& tensors, const Tensor& v,
                                       LengthBound max_q_len) {
  const Tensor& q = tensors.q;
  const Checked checked(operation_, "q", q);
  checked.floating();
  spec.dtype = q.dtype();
  spec.head_dim = checked_head_dim(operation_, q.size(-1), kMaxKeyDim);
  spec.value_dim = checked_head_dim(operation_, v.size(-1));
  check_fits_int32(operation_, "query rows", q.element_count() / spec.head_dim);
  check_fits_int32(operation_, "heads", q.size(-2));
  spec.heads = static_cast<int>(q.size(-2));
  spec.q = checked.heads();
  spec.out = Checked(operation_, "out", tensors.out)
                 .dtype(q.dtype())
                 .shape(with_head_dim(q.shape(), spec.value_dim))
                 .heads();
  if (tensors.lse) {
    spec.lse = Checked(operation_, "lse", tensors.lse).log_sum_exp(q.shape());
  }
  spec.packed_queries = static_cast<bool>(tensors.q_starts);
  spec.batch =
      spec.packed_queries ? Checked(operation_, "q_starts", tensors.q_starts).starts() : q.size(0);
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

void AttentionSpecBuilder::set_kv_heads(const Tensor& q, const char* name, const Tensor& keys) {
  const std::int64_t kv_heads = keys.size(-2);
  const bool heads_divide = kv_heads == spec.heads || (kv_heads > 0 && spec.heads % kv_heads == 0);
  if (keys.size(-1) != spec.head_dim || !heads_divide) {
    fail_invalid(
        "{}: expected {} to have q's head size, and a number of heads that divides "
        "q's, but q is {} and {} is {}",
        operation_, name, to_string(q), name, to_string(keys));
  }
  spec.kv_heads = static_cast<int>(kv_heads);
}

void AttentionSpecBuilder::set_unpaged_keys(const AttentionTensors& tensors, const Tensor& k,
                                            const Tensor& v, LengthBound max_kv_len) {
  const Checked keys(operation_, "k", k);
  set_kv_heads(tensors.q, "k", k);
  if (k.dtype() != spec.dtype) {
    fail_invalid("{}: expected k to have q's type, but q is {} and k is {}", operation_,
                 to_string(tensors.q), to_string(k));
  }
  const Checked values(operation_, "v", v);
  values.dtype(k.dtype()).shape(with_head_dim(k.shape(), spec.value_dim));
  spec.kv = {{0, keys.heads(), values.heads()}};
  spec.kv_format.dtype = spec.dtype;
  check_fits_int32(operation_, "keys", k.size(-3));
  if (tensors.kv_starts) {
    Checked(operation_, "kv_starts", tensors.kv_starts).shape({spec.batch + 1}).starts();
    spec.keys = backend::AttentionSpec::Keys::packed;
    spec.kv_tokens = k.size(0);
    spec.max_kv_len = bounded("max_kv_len", max_kv_len, spec.kv_tokens);
    return;
  }
  if (k.size(0) != spec.batch) {
    keys.refuse(fmt::format("have q's batch of {}", spec.batch));
  }
  spec.max_kv_len = exact("max_kv_len", max_kv_len, k.size(1));
}

void AttentionSpecBuilder::add_pool(const Tensor& q, const Tensor& k_pages, const Tensor& v_pages,
                                    const Tensor& like) {
  Checked(operation_, "k_pages", k_pages).rank(4, "[pages, page_size, kv_heads, d]");
  set_kv_heads(q, "k_pages", k_pages);
  spec.kv.push_back(checked_pool(operation_, k_pages, v_pages, spec.dtype));
  if (k_pages.size(1) != like.size(1) || k_pages.size(2) != like.size(2)) {
    fail_invalid("{}: expected pools of one page size and head count, got {} and {}", operation_,
                 to_string(like), to_string(k_pages));
  }
  Checked(operation_, "k_pages", k_pages).dtype(like.dtype());
  Checked(operation_, "v_pages", v_pages).shape(with_head_dim(k_pages.shape(), spec.value_dim));
  spec.page_size = k_pages.size(1);
}

void AttentionSpecBuilder::set_page_table(const PagedKv& kv, LengthBound max_kv_len) {
  const Checked table(operation_, "page_table", kv.page_table);
  table.dtype(DType::i32).rank(2, "[batch, max_pages]").contiguous_last_axis();
  if (kv.page_table.size(0) != spec.batch) {
    table.refuse(fmt::format("have a row for each of {} sequences", spec.batch));
  }
  Checked(operation_, "kv_lens", kv.kv_lens).dtype(DType::i32).vector(spec.batch);
  if (kv.pool_index) {
    Checked(operation_, "pool_index", kv.pool_index).dtype(DType::i32).vector(spec.batch);
  }
  check_fits_int32(operation_, "pages in a row of the table", kv.page_table.size(1));
  spec.keys = backend::AttentionSpec::Keys::paged;
  spec.has_pool_index = static_cast<bool>(kv.pool_index);
  spec.page_table_stride = effective_stride(kv.page_table, 0);
  spec.max_kv_len =
      bounded("max_kv_len", max_kv_len,
              std::min<std::int64_t>(kv.page_table.size(1) * spec.page_size, INT32_MAX));
}

void AttentionSpecBuilder::set_window(Window window, bool causal) {
  const auto [left, right] = window;
  if (left < -1 || right < -1) {
    fail_invalid("{}: expected each side of the window to be -1 or more, got ({}, {})", operation_,
                 left, right);
  }
  // A side that no sequence can reach is no limit, and then fits 32 bits whatever it was.
  spec.window_left = left < spec.max_kv_len ? left : -1;
  spec.window_right = right < spec.max_q_len ? right : -1;
  if (causal) {
    spec.window_right = 0;
  }
}

void AttentionSpecBuilder::set_mask(const Tensor& mask) {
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

void AttentionSpecBuilder::set_tree(const Tensor& tree_mask, bool causal) {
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
    spec.tree = {static_cast<int>(size), by_sequence ? effective_stride(tree_mask, 0) : 0,
                 effective_stride(tree_mask, -2)};
  }
}

backend::KernelPtr AttentionSpecBuilder::prepare(backend::Device& device) const {
  const bool is_empty = spec.batch == 0 || spec.q_tokens == 0 || spec.heads == 0;
  return is_empty ? nullptr : device.prepare(spec);
}

std::int64_t AttentionSpecBuilder::bounded(const char* name, LengthBound given,
                                           std::int64_t most) const {
  check_not_negative(operation_, name, static_cast<double>(given.value_or(0)));
  return std::min(given.value_or(most), most);
}

std::int64_t AttentionSpecBuilder::exact(const char* name, LengthBound given,
                                         std::int64_t length) const {
  if (given.value_or(length) < length) {
    fail_invalid("{}: {} is {}, but the sequences have {} tokens", operation_, name, *given,
                 length);
  }
  return length;
}

}  // namespace treadle::ops
