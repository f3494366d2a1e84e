// Checks the arguments that all forms of attention share, and turns them into a spec.
#pragma once

#include <cstdint>
#include <optional>

#include "ops/attention_checks.h"
#include "treadle/attention.h"

namespace treadle::ops {

using LengthBound = std::optional<std::int64_t>;

/// The modifiers of the scores, as any form's options give them.
struct ScoreOptions {
  std::optional<float> scale;
  float softcap;
  const Tensor& sinks;
  const Tensor& alibi_slopes;
  const Tensor& relative_bias;

  template <typename Options>
  static ScoreOptions of(const Options& options, float softcap) {
    return {options.scale, softcap, options.sinks, options.alibi_slopes, options.relative_bias};
  }

  void describe(Call& call) const;

  /// For the queries of `spec`.
  backend::ScoreModifiers checked(const char* operation, const backend::AttentionSpec& spec) const;
};

const PoolScale& no_scale();

/// The tensors of a call, by slot, apart from keys and values.
struct AttentionTensors {
  const Tensor& q;
  const Tensor& out;
  const Tensor& lse;
  ScoreOptions scores;
  const Tensor& q_starts;
  const Tensor& kv_starts = no_tensor();
  const Tensor& mask = no_tensor();
  const Tensor& page_table = no_tensor();
  const Tensor& kv_lens = no_tensor();
  const Tensor& pool_index = no_tensor();
  const Tensor& tree_mask = no_tensor();
  const PoolScale& k_scale = no_scale();
  const PoolScale& v_scale = no_scale();

  void describe(Call& call) const;
};

/// Fills a spec, one concern at a time, in the order of these functions.
class AttentionSpecBuilder {
 public:
  AttentionSpecBuilder(const char* operation, bool batch_invariant)
      : spec(SpecFactory::make<backend::AttentionSpec>(batch_invariant)), operation_(operation) {}

  backend::AttentionSpec spec;

  /// q is [tokens, heads, d] with starts. Without them it is [batch, q_len, heads, d], or
  /// [batch, heads, d]. `v` is any tensor of values, and has a last axis.
  void set_queries(const AttentionTensors& tensors, const Tensor& v, LengthBound max_q_len);

  /// Checks the last two axes of a tensor of keys against q's.
  void set_kv_heads(const Tensor& q, const char* name, const Tensor& keys);

  void set_unpaged_keys(const AttentionTensors& tensors, const Tensor& k, const Tensor& v,
                        LengthBound max_kv_len);

  /// `like` is the first pool, with which all must agree in everything but capacity and strides.
  void add_pool(const Tensor& q, const Tensor& k_pages, const Tensor& v_pages, const Tensor& like);

  void set_page_table(const PagedKv& kv, LengthBound max_kv_len);

  void set_window(Window window, bool causal);

  void set_mask(const Tensor& mask);

  void set_tree(const Tensor& tree_mask, bool causal);

  backend::KernelPtr prepare(backend::Device& device) const;

 private:
  /// The bound on lengths that are in device memory, and can be `most` at most.
  std::int64_t bounded(const char* name, LengthBound given, std::int64_t most) const;

  /// The length that a dense shape gives every sequence.
  std::int64_t exact(const char* name, LengthBound given, std::int64_t length) const;

  const char* operation_;
};

}  // namespace treadle::ops
