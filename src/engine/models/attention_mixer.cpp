// Grouped-query attention, over a cache or within a batch of whole sequences.
#include "engine/models/mixer.h"
#include "treadle/attention.h"
#include "treadle/experimental.h"
#include "treadle/layers.h"

namespace treadle::engine {
namespace {

/// [heads, distances], as attention() takes it.
Tensor load_relative_bias(const RelativeBiasDescription& bias, std::int64_t heads,
                          Weights& weights) {
  const std::vector<float> table = weights.read(bias.name + ".weight", {bias.rows, heads});
  std::vector<float> values;
  for (std::int64_t head = 0; head < heads; ++head) {
    for (const std::int32_t bucket : bias.buckets) {
      values.push_back(table[bucket * heads + head]);
    }
  }
  return weights.load_values(values).reshape({heads, -1});
}

class Attention final : public Mixer {
 public:
  Attention(const AttentionDescription& mixer, Weights& weights)
      : mixer_(mixer),
        batch_invariant_(weights.batch_invariant()),
        q_norm_(mixer.q_norm.value_or(NormDescription()), weights),
        k_norm_(mixer.k_norm.value_or(NormDescription()), weights),
        v_norm_(mixer.v_norm.value_or(NormDescription()), weights) {
    if (const auto& rotation = mixer.rotation) {
      frequencies_ = weights.load_values(rotation->frequencies);
      if (rotation->short_context > 0) {
        long_frequencies_ = weights.load_values(rotation->long_frequencies);
      }
    }
    if (!mixer.sinks.empty()) {
      sinks_ = weights.load_values(weights.read(mixer.sinks, {mixer.heads}));
    }
    if (mixer.relative_bias) {
      relative_bias_ = load_relative_bias(*mixer.relative_bias, mixer.heads, weights);
    }
  }

  ScratchWidths scratch_widths() const override {
    const std::int64_t normed = mixer_.pages_of_layer ? mixer_.query_width() : mixer_.kv_width();
    return {.spare = ScratchWidths::of(q_norm_ ? normed : 0, v_norm_ ? mixer_.kv_width() : 0)};
  }

  void run(const MixerCall& call) const override {
    const std::int64_t head_dim = mixer_.head_dim;
    Scratch scratch(call.state.spare, call.tokens());
    Columns columns(call.projected);
    const Tensor queries = columns.take(mixer_.heads, mixer_.gated ? 2 * head_dim : head_dim);
    Heads heads{.q = queries.slice(2, 0, head_dim),
                .out = call.out.reshape({call.tokens(), -1, head_dim})};
    if (!mixer_.pages_of_layer) {
      heads.k = columns.take(mixer_.kv_heads, head_dim);
      heads.v = mixer_.values_from_keys ? heads.k : columns.take(mixer_.kv_heads, head_dim);
    }
    if (v_norm_) {
      // A norm takes rows that are evenly spaced, which the heads of several tokens are not.
      const Tensor values = scratch.take(mixer_.kv_heads, head_dim);
      copy(heads.v, values, call.stream);
      heads.v = v_norm_.run(values, values, call.stream);
    }
    if (call.pages != nullptr) {
      attend_to_cache(call, heads, scratch);
    } else {
      attend_within_batch(call, heads, scratch);
    }
    if (mixer_.gated) {
      experimental::elementwise(queries.slice(2, head_dim, 2 * head_dim), heads.out, call.stream,
                                {.function = experimental::Function::sigmoid, .factor = heads.out});
    }
  }

 private:
  /// Each is [tokens, heads, head_dim].
  struct Heads {
    Tensor q;
    Tensor k;
    Tensor v;
    Tensor out;
  };

  /// The norms and the rotation, which append_kv() applies on the way.
  AppendOptions preparation(const MixerCall& call, const Tensor& q, const Norm& k_norm) const {
    AppendOptions options{.q = q};
    if (const auto& rotation = mixer_.rotation) {
      options.positions = call.inputs.positions;
      options.frequencies = frequencies_;
      options.rotary_scale = rotation->scale;
      options.rotary_dim = rotation->dim();
      options.interleaved = rotation->interleaved;
    }
    if (k_norm) {
      options.q_norm = q ? q_norm_.weight : Tensor();
      options.k_norm = k_norm.weight;
      options.epsilon = k_norm.epsilon;
    }
    return options;
  }

  /// Prepares `q` in place, if it is given, and gives the prepared `k`: each of its tokens is
  /// appended to a page of its own in the scratch.
  Tensor prepare_apart(const MixerCall& call, const Tensor& q, const Tensor& k, const Norm& k_norm,
                       Scratch& scratch) const {
    Tensor prepared = scratch.take(k.size(1), k.size(2));
    append_kv(k, {}, prepared.expand_dims(1), {}, call.state.counting.slice(0, 0, call.tokens()),
              call.stream, preparation(call, q, k_norm));
    return prepared;
  }

  /// Turns the queries and the keys, which are neighbours, where they lie.
  void rotate_in_place(const MixerCall& call, const Tensor& positions, const Tensor& frequencies,
                       float scale) const {
    const Tensor both =
        Columns(call.projected).take(mixer_.heads + mixer_.kv_heads, mixer_.head_dim);
    rotate(both, positions, frequencies, call.stream,
           {.out = both,
            .rotary_dim = mixer_.rotation->dim(),
            .interleaved = mixer_.rotation->interleaved,
            .rotary_scale = scale});
  }

  void attend_to_cache(const MixerCall& call, Heads& heads, Scratch& scratch) const {
    const CacheInputs& cache = *call.inputs.cache;
    const LayerPages& pages = *call.pages;
    if (long_frequencies_) {
      // Each token passes both rotations, and one of them leaves it as it is.
      rotate_in_place(call, call.inputs.long_positions, long_frequencies_, 1.0F);
    }
    if (mixer_.pages_of_layer) {
      heads.q = prepare_apart(call, {}, heads.q, q_norm_, scratch);
    } else {
      AppendOptions options = preparation(call, heads.q, k_norm_);
      options.k_scale = pages.k_scale;
      options.v_scale = pages.v_scale;
      append_kv(heads.k, heads.v, pages.keys, pages.values, cache.places_in(pages).slots,
                call.stream, options);
    }
    paged_attention(heads.q,
                    {.k_pages = pages.keys,
                     .v_pages = pages.values,
                     .page_table = cache.places_in(pages).page_table,
                     .kv_lens = cache.kv_lens},
                    call.stream,
                    {.out = heads.out,
                     .causal = mixer_.causal,
                     .scale = mixer_.scale,
                     .window = mixer_.window,
                     .softcap = mixer_.softcap,
                     .q_starts = call.inputs.starts,
                     .max_q_len = call.inputs.max_q_len(),
                     .sinks = sinks_,
                     .k_scale = pages.k_scale,
                     .v_scale = pages.v_scale,
                     .shared_prefixes = cache.shared_prefixes,
                     .batch_invariant = batch_invariant_});
  }

  /// Whether encoder_attention(), which rotates by itself, has all that the layer needs.
  bool is_plain_encoder() const {
    return mixer_.rotation && mixer_.rotation->scale == 1.0F && !mixer_.rotation->interleaved &&
           mixer_.rotation->dim() == mixer_.head_dim && !mixer_.causal && mixer_.window.left < 0 &&
           mixer_.window.right < 0 && mixer_.heads == mixer_.kv_heads && !q_norm_ && !v_norm_ &&
           !mixer_.gated && !mixer_.scale && mixer_.softcap == 0 && !sinks_ && !relative_bias_;
  }

  void attend_within_batch(const MixerCall& call, Heads& heads, Scratch& scratch) const {
    const BackboneInputs& inputs = call.inputs;
    if (is_plain_encoder()) {
      encoder_attention(call.projected.reshape({call.tokens(), 3, mixer_.heads, mixer_.head_dim}),
                        call.stream,
                        {.out = heads.out,
                         .frequencies = mixer_.rotation->frequencies,
                         .starts = inputs.starts,
                         .max_len = inputs.max_length,
                         .batch_invariant = batch_invariant_});
      return;
    }
    if (q_norm_) {
      heads.k = prepare_apart(call, heads.q, heads.k, k_norm_, scratch);
    } else if (mixer_.rotation) {
      rotate_in_place(call, inputs.positions, frequencies_, mixer_.rotation->scale);
    }
    attention(heads.q, heads.k, heads.v, call.stream,
              {.out = heads.out,
               .causal = mixer_.causal,
               .scale = mixer_.scale,
               .window = mixer_.window,
               .softcap = mixer_.softcap,
               .q_starts = inputs.starts,
               .kv_starts = inputs.starts,
               .max_q_len = inputs.max_length,
               .max_kv_len = inputs.max_length,
               .sinks = sinks_,
               .relative_bias = relative_bias_,
               .batch_invariant = batch_invariant_});
  }

  AttentionDescription mixer_;
  bool batch_invariant_;
  Norm q_norm_;
  Norm k_norm_;
  Norm v_norm_;
  Tensor frequencies_;
  Tensor long_frequencies_;
  Tensor sinks_;
  Tensor relative_bias_;
};

}  // namespace

std::shared_ptr<const Mixer> load_attention(const AttentionDescription& mixer, Weights& weights) {
  return std::make_shared<Attention>(mixer, weights);
}

}  // namespace treadle::engine
