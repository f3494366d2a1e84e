// The forms of attention, and their plans.
#include "c_api/kernels/plan.h"

using namespace treadle;
using namespace treadle::c_api;

namespace {

std::vector<Tensor> tensors_of(const treadle_tensor* const* first, std::size_t count,
                               const char* name) {
  std::vector<Tensor> tensors;
  for (const treadle_tensor* tensor : given_array(first, count, name)) {
    tensors.push_back(optional(tensor));
  }
  return tensors;
}

/// The fields that all forms share.
template <typename Converted, typename Options>
Converted common_options(const treadle_tensor* out, const Options& options) {
  Converted converted;
  converted.out = required(out, "out");
  converted.lse = optional(options.lse);
  converted.scale = unless_nan(options.scale);
  converted.sinks = optional(options.sinks);
  converted.alibi_slopes = optional(options.alibi_slopes);
  converted.relative_bias = optional(options.relative_bias);
  converted.batch_invariant = options.batch_invariant != 0;
  return converted;
}

/// The fields that the paged and unpaged forms share.
template <typename Converted, typename Options>
Converted shared_options(const treadle_tensor* out, const Options& options) {
  auto converted = common_options<Converted>(out, options);
  converted.causal = options.causal != 0;
  converted.window = {options.window_left, options.window_right};
  converted.softcap = options.softcap;
  converted.q_starts = optional(options.q_starts);
  converted.max_q_len = unless_minus_one(options.max_q_len);
  converted.max_kv_len = unless_minus_one(options.max_kv_len);
  return converted;
}

AttentionOptions dense_options(const treadle_tensor* out, const treadle_attention_options* given) {
  const auto options = read_options<treadle_attention_options>(given, TREADLE_ATTENTION_OPTIONS);
  auto converted = shared_options<AttentionOptions>(out, options);
  converted.mask = optional(options.mask);
  converted.kv_starts = optional(options.kv_starts);
  return converted;
}

PagedAttentionOptions paged_options(const treadle_tensor* out,
                                    const treadle_paged_attention_options* given) {
  const auto options =
      read_options<treadle_paged_attention_options>(given, TREADLE_PAGED_ATTENTION_OPTIONS);
  auto converted = shared_options<PagedAttentionOptions>(out, options);
  convert_scales(options, converted);
  converted.tree_mask = optional(options.tree_mask);
  converted.shared_prefixes = options.shared_prefixes != 0;
  return converted;
}

EncoderAttentionOptions encoder_options(const treadle_tensor* out,
                                        const treadle_encoder_attention_options* given) {
  const auto options =
      read_options<treadle_encoder_attention_options>(given, TREADLE_ENCODER_ATTENTION_OPTIONS);
  auto converted = common_options<EncoderAttentionOptions>(out, options);
  converted.theta = options.theta;
  converted.ntk_factor = options.ntk_factor;
  converted.frequencies = given_array(options.frequencies, options.frequency_count, "frequencies");
  converted.starts = optional(options.starts);
  converted.max_len = unless_minus_one(options.max_len);
  converted.rotary_dim = unless_minus_one(options.rotary_dim);
  converted.interleaved = options.interleaved != 0;
  return converted;
}

/// Holds the lists of pools that a PagedKv only views.
class Pages {
 public:
  explicit Pages(const treadle_paged_kv* kv)
      : kv_(read_options<treadle_paged_kv>(given(kv, "kv"), TREADLE_PAGED_KV)),
        k_pools_(tensors_of(kv_.k_pools, kv_.pool_count, "k_pools")),
        v_pools_(tensors_of(kv_.v_pools, kv_.pool_count, "v_pools")) {}

  PagedKv view() const {
    return {.k_pages = optional(kv_.k_pages),
            .v_pages = optional(kv_.v_pages),
            .page_table = optional(kv_.page_table),
            .kv_lens = optional(kv_.kv_lens),
            .k_pools = k_pools_,
            .v_pools = v_pools_,
            .pool_index = optional(kv_.pool_index)};
  }

 private:
  treadle_paged_kv kv_;
  std::vector<Tensor> k_pools_;
  std::vector<Tensor> v_pools_;
};

}  // namespace

treadle_status treadle_attention(const treadle_tensor* q, const treadle_tensor* k,
                                 const treadle_tensor* v, const treadle_tensor* out,
                                 treadle_stream* stream, const treadle_attention_options* options) {
  return guarded([&] {
    attention(required(q, "q"), required(k, "k"), required(v, "v"), stream_of(stream),
              dense_options(out, options));
  });
}

treadle_status treadle_attention_plan_create(const treadle_tensor* q, const treadle_tensor* k,
                                             const treadle_tensor* v, const treadle_tensor* out,
                                             const treadle_attention_options* options,
                                             treadle_plan** plan) {
  return create(plan, [&] {
    return AttentionPlan(required(q, "q"), required(k, "k"), required(v, "v"),
                         dense_options(out, options));
  });
}

treadle_status treadle_attention_plan_run(const treadle_plan* plan, const treadle_tensor* q,
                                          const treadle_tensor* k, const treadle_tensor* v,
                                          const treadle_tensor* out, treadle_stream* stream,
                                          const treadle_attention_options* options,
                                          const treadle_tensor* workspace) {
  return guarded([&] {
    plan_of<AttentionPlan>(plan, "attention")
        .run(required(q, "q"), required(k, "k"), required(v, "v"), stream_of(stream),
             dense_options(out, options), workspace_for(*plan, workspace));
  });
}

treadle_status treadle_paged_attention(const treadle_tensor* q, const treadle_paged_kv* kv,
                                       const treadle_tensor* out, treadle_stream* stream,
                                       const treadle_paged_attention_options* options) {
  return guarded([&] {
    paged_attention(required(q, "q"), Pages(kv).view(), stream_of(stream),
                    paged_options(out, options));
  });
}

treadle_status treadle_paged_attention_plan_create(const treadle_tensor* q,
                                                   const treadle_paged_kv* kv,
                                                   const treadle_tensor* out,
                                                   const treadle_paged_attention_options* options,
                                                   treadle_plan** plan) {
  return create(plan, [&] {
    return PagedAttentionPlan(required(q, "q"), Pages(kv).view(), paged_options(out, options));
  });
}

treadle_status treadle_paged_attention_plan_run(const treadle_plan* plan, const treadle_tensor* q,
                                                const treadle_paged_kv* kv,
                                                const treadle_tensor* out, treadle_stream* stream,
                                                const treadle_paged_attention_options* options,
                                                const treadle_tensor* workspace) {
  return guarded([&] {
    plan_of<PagedAttentionPlan>(plan, "paged_attention")
        .run(required(q, "q"), Pages(kv).view(), stream_of(stream), paged_options(out, options),
             workspace_for(*plan, workspace));
  });
}

treadle_status treadle_encoder_attention(const treadle_tensor* qkv, const treadle_tensor* out,
                                         treadle_stream* stream,
                                         const treadle_encoder_attention_options* options) {
  return guarded([&] {
    encoder_attention(required(qkv, "qkv"), stream_of(stream), encoder_options(out, options));
  });
}

treadle_status treadle_encoder_attention_plan_create(
    const treadle_tensor* qkv, const treadle_tensor* out,
    const treadle_encoder_attention_options* options, treadle_plan** plan) {
  return create(plan, [&] {
    return EncoderAttentionPlan(required(qkv, "qkv"), encoder_options(out, options));
  });
}

treadle_status treadle_encoder_attention_plan_run(const treadle_plan* plan,
                                                  const treadle_tensor* qkv,
                                                  const treadle_tensor* out, treadle_stream* stream,
                                                  const treadle_encoder_attention_options* options,
                                                  const treadle_tensor* workspace) {
  return guarded([&] {
    plan_of<EncoderAttentionPlan>(plan, "encoder_attention")
        .run(required(qkv, "qkv"), stream_of(stream), encoder_options(out, options),
             workspace_for(*plan, workspace));
  });
}

treadle_status treadle_merge_attention(const treadle_tensor* const* outs,
                                       const treadle_tensor* const* lses, size_t count,
                                       const treadle_tensor* out, const treadle_tensor* lse,
                                       treadle_stream* stream) {
  return guarded([&] {
    merge_attention(tensors_of(outs, count, "outs"), tensors_of(lses, count, "lses"),
                    stream_of(stream), {required(out, "out"), optional(lse)});
  });
}
