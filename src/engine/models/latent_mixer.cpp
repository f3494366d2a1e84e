// Latent attention. No key or value is ever expanded: each query is taken into the latents' space,
// where all heads meet one cached vector for each token, and its result is taken back.
#include "engine/models/mixer.h"
#include "treadle/attention.h"
#include "treadle/layers.h"
#include "treadle/matmul.h"

namespace treadle::engine {
namespace {

class LatentAttention final : public Mixer {
 public:
  LatentAttention(const AttentionDescription& mixer, Weights& weights)
      : mixer_(mixer),
        batch_invariant_(weights.batch_invariant()),
        latent_(*mixer.latent),
        query_dim_(latent_.key_dim + mixer.rotation->dim()),
        query_norm_(latent_.query_norm.value_or(NormDescription()), weights),
        norm_(latent_.norm, weights),
        frequencies_(weights.load_values(mixer.rotation->frequencies)) {
    if (latent_.query_expansion) {
      query_expansion_.emplace(*latent_.query_expansion, weights);
    }
    const Tensor expansion = weights.load_widened(latent_.expansion.parts.front(), latent_.rank())
                                 .reshape({mixer.heads, -1, latent_.rank()});
    to_latents_ = expansion.slice(1, 0, latent_.key_dim);
    to_values_ = expansion.slice(1, latent_.key_dim, expansion.size(1)).transpose();
  }

  ScratchWidths scratch_widths() const override {
    const std::int64_t heads = mixer_.heads;
    return {.spare = ScratchWidths::of(heads * query_dim_, mixer_.query_width(),
                                       heads * latent_.rank())};
  }

  void run(const MixerCall& call) const override {
    Stream& stream = call.stream;
    const std::int64_t heads = mixer_.heads;
    const std::int64_t rank = latent_.rank();
    Scratch scratch(call.state.spare, call.tokens());
    Columns columns(call.projected);
    Tensor queries = columns.take(call.projected.size(1) - mixer_.head_dim);
    if (query_expansion_) {
      const Tensor expanded = scratch.take(heads * query_dim_);
      query_expansion_->run({query_norm_.run(queries, queries, stream)}, expanded, stream);
      queries = expanded;
    }
    Columns query_parts(queries.reshape({call.tokens(), heads, query_dim_}));
    const Tensor q = scratch.take(heads, mixer_.head_dim);
    multiply_heads(query_parts.take(latent_.key_dim), to_latents_, q.slice(2, 0, rank), stream);
    turn(call, query_parts.take(mixer_.rotation->dim()), q.slice(2, rank, mixer_.head_dim));

    const Tensor k = columns.take(1, mixer_.head_dim);
    const Tensor latents = k.slice(2, 0, rank);
    const Tensor rotated = k.slice(2, rank, mixer_.head_dim);
    norm_.run(latents, latents, stream);
    turn(call, rotated, rotated);

    const CacheInputs& cache = *call.inputs.cache;
    const LayerPages& pages = *call.pages;
    append_kv(k, {}, pages.keys, {}, cache.places_in(pages).slots, stream,
              {.k_scale = pages.k_scale});
    const Tensor attended = scratch.take(heads, rank);
    paged_attention(q,
                    {.k_pages = pages.keys,
                     .v_pages = pages.keys.slice(3, 0, rank),
                     .page_table = cache.places_in(pages).page_table,
                     .kv_lens = cache.kv_lens},
                    stream,
                    {.out = attended,
                     .causal = true,
                     .scale = mixer_.scale,
                     .q_starts = call.inputs.starts,
                     .max_q_len = call.inputs.max_q_len(),
                     .k_scale = pages.k_scale,
                     .v_scale = pages.k_scale,
                     .shared_prefixes = cache.shared_prefixes,
                     .batch_invariant = batch_invariant_});
    multiply_heads(attended, to_values_, Columns(call.out).take(heads, latent_.value_dim), stream);
  }

 private:
  /// For each head, x [tokens, heads, k] times its matrix of [heads, k, n].
  void multiply_heads(const Tensor& x, const Tensor& matrices, const Tensor& out,
                      Stream& stream) const {
    matmul(x.transpose(0, 1), matrices, stream,
           {.out = out.transpose(0, 1),
            .constant_weights = true,
            .batch_invariant = batch_invariant_});
  }

  void turn(const MixerCall& call, const Tensor& x, const Tensor& out) const {
    const Rotation& rotation = *mixer_.rotation;
    rotate(x, call.inputs.positions, frequencies_, call.stream,
           {.out = out, .interleaved = rotation.interleaved, .rotary_scale = rotation.scale});
  }

  AttentionDescription mixer_;
  bool batch_invariant_;
  LatentDescription latent_;
  std::int64_t query_dim_;
  Norm query_norm_;
  std::optional<Linear> query_expansion_;
  Norm norm_;
  Tensor frequencies_;
  Tensor to_latents_;  ///< [heads, key_dim, rank].
  Tensor to_values_;   ///< [heads, rank, value_dim].
};

}  // namespace

std::shared_ptr<const Mixer> load_latent_attention(const AttentionDescription& mixer,
                                                   Weights& weights) {
  return std::make_shared<LatentAttention>(mixer, weights);
}

}  // namespace treadle::engine
