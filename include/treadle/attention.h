// Attention: out = softmax(scale * q k^T + mask) v.
//
// In every form, q, k, v and out have one floating type (but see PagedKv), any strides and a
// contiguous last axis: d, up to 576, for q and k, and dv, up to 512, for v and out. For latent
// attention, pass as v a view of k's first dv elements. Query head h reads K/V head
// h / (heads / kv_heads). A row that sees no key gives 0, and a log-sum-exp of -inf or of its sink.
// Rows that belong to no sequence are not written.
//
// A score is scaled, then capped; then it gets its biases, then the mask. A key's distance is its
// position less that of the query's diagonal (see Window).
//
// Starts, lengths, page tables and pool indices are i32 with a contiguous last axis, and are read
// when the work runs. A bad one makes that sequence's output NaN, and the stream reports it. Query
// starts that run backwards or leave the tensor make the whole output NaN, since no row then has a
// certain owner.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "treadle/plan.h"
#include "treadle/pool_scale.h"
#include "treadle/tensor.h"

namespace treadle {

/// Query i lies on the diagonal at key i + kv_len - q_len. It sees keys from `left` before that to
/// `right` after it; -1 is no limit. A checkpoint's `sliding_window = W` is {W - 1, 0}.
struct Window {
  std::int64_t left = -1;
  std::int64_t right = -1;
};

struct AttentionOptions {
  /// q's type and shape, with a last axis of dv; allocated on the stream if not given.
  Tensor out{};
  /// If given, receives the natural log-sum-exp of each row's scores: f32, q's shape without its
  /// last axis.
  Tensor lse{};
  /// No key after the diagonal (see Window), whatever `window.right` says.
  bool causal = false;
  /// head_dim^-0.5 if not given.
  std::optional<float> scale{};
  Window window{};
  /// If positive, a scaled score s becomes softcap * tanh(s / softcap), before the mask.
  float softcap = 0.0F;
  /// Dense form only: boolean (true keeps a key) or floating (added), broadcast to
  /// [batch, heads, q_len, kv_len].
  Tensor mask{};
  /// Both, for the packed form: batch + 1 entries each.
  Tensor q_starts{};
  Tensor kv_starts{};
  /// Bounds on a sequence's lengths, which help to choose a kernel. The default is what the shapes
  /// allow. A longer sequence is a fault.
  std::optional<std::int64_t> max_q_len{};
  std::optional<std::int64_t> max_kv_len{};
  /// f32 [heads]: one more logit in each row's denominator, and in its log-sum-exp. It has no
  /// value, and is neither scaled nor capped. Of results that will be merged, give it to one only.
  Tensor sinks{};
  /// f32 [heads] or [batch, heads]: adds -slope * |distance|.
  Tensor alibi_slopes{};
  /// [heads, 2r + 1], in any floating type: adds entry r + distance, or the nearest that there is.
  Tensor relative_bias{};
  /// Gives a query the same bits in any batch, beside any other queries of its sequence, and with
  /// any keys that it does not see. A device that cannot promise that refuses the call.
  bool batch_invariant = false;
};

/// Dense: q is [batch, q_len, heads, d], and k and v are [batch, kv_len, kv_heads, d or dv].
/// Packed, with starts: q is [tokens, heads, d], and k and v are [kv_tokens, kv_heads, d or dv].
TREADLE_API Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, Stream& stream,
                             const AttentionOptions& options = {});

/// Keys and values in pages. All pools have one type: q's, or e4m3, or 16 bits under f32 queries.
struct PagedKv {
  /// One shared pool: [pages, page_size, kv_heads, d or dv], in any axis order by strides.
  Tensor k_pages{};
  Tensor v_pages{};
  /// [batch, max_pages]. Entries beyond a sequence's length are never followed.
  Tensor page_table{};
  /// [batch]: the keys of each sequence, those of this call's queries included.
  Tensor kv_lens{};
  /// In place of the shared pool: several, which may differ in capacity and strides, and for each
  /// sequence the index of its own. The spans need only last for the call.
  std::span<const Tensor> k_pools{};
  std::span<const Tensor> v_pools{};
  Tensor pool_index{};
};

/// The fields that AttentionOptions has too mean what they do there.
struct PagedAttentionOptions {
  Tensor out{};
  Tensor lse{};
  bool causal = true;
  std::optional<float> scale{};
  Window window{};
  float softcap = 0.0F;
  Tensor q_starts{};
  std::optional<std::int64_t> max_q_len{};
  std::optional<std::int64_t> max_kv_len{};
  Tensor sinks{};
  Tensor alibi_slopes{};
  Tensor relative_bias{};
  PoolScale k_scale = 1.0F;
  PoolScale v_scale = 1.0F;
  /// For drafts, with `causal`: boolean [n, n] or [batch, n, n], with n up to 64. Its rows and its
  /// columns stand for a sequence's last n tokens, and false hides a column's key from a row's
  /// query. Windows and biases count only the tokens that a row keeps, so each branch of a tree
  /// gets what it would alone. A mask that is all true changes nothing.
  Tensor tree_mask{};
  /// A hint that neighbours in the batch may begin with the same pages, as requests with one prompt
  /// do. Such pages are found in the table, and read once for all that decode.
  bool shared_prefixes = false;
  /// Takes no `tree_mask`, and ignores `shared_prefixes`.
  bool batch_invariant = false;
};

/// q is [batch, heads, d] for one token a sequence, or [batch, q_len, heads, d]. With `q_starts` it
/// is [tokens, heads, d], for any mix of decode steps and prefill chunks.
TREADLE_API Tensor paged_attention(const Tensor& q, const PagedKv& kv, Stream& stream,
                                   const PagedAttentionOptions& options = {});

struct EncoderAttentionOptions {
  /// [tokens, heads, d].
  Tensor out{};
  Tensor lse{};
  /// Elements i and i + d/2 turn by position * (theta * f)^(-2i/d) * f^(-2/d), where f is
  /// `ntk_factor`. Both are finite and positive.
  double theta = 10000.0;
  double ntk_factor = 1.0;
  /// In place of that formula: d/2 frequencies in host memory, copied by the call.
  std::span<const float> frequencies{};
  std::optional<float> scale{};
  /// batch + 1 entries; without them all tokens are one sequence.
  Tensor starts{};
  std::optional<std::int64_t> max_len{};
  /// If given, only so many leading elements of a head turn, and it stands for d above.
  std::optional<std::int64_t> rotary_dim{};
  /// Pair i is elements 2i and 2i + 1.
  bool interleaved = false;
  /// As in AttentionOptions.
  Tensor sinks{};
  Tensor alibi_slopes{};
  Tensor relative_bias{};
  bool batch_invariant = false;
};

/// Bidirectional attention on qkv [tokens, 3, heads, d]. q and k are rotated inside
/// the operation, by positions that start at 0 in each sequence.
TREADLE_API Tensor encoder_attention(const Tensor& qkv, Stream& stream,
                                     const EncoderAttentionOptions& options = {});

struct MergeOptions {
  /// The parts' shape, in any floating type; by default allocated in the first part's.
  Tensor out{};
  /// If given, receives the merged log-sum-exp.
  Tensor lse{};
};

/// Combines results over disjoint sets of keys, with their log-sum-exps, into the result over all.
TREADLE_API Tensor merge_attention(std::span<const Tensor> outs, std::span<const Tensor> lses,
                                   Stream& stream, const MergeOptions& options = {});

/// The planned forms. `options.out` must be given.
class TREADLE_API AttentionPlan : public Plan {
 public:
  AttentionPlan(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options);
  void run(const Tensor& q, const Tensor& k, const Tensor& v, Stream& stream,
           const AttentionOptions& options, const Buffer& workspace = {}) const;
};

class TREADLE_API PagedAttentionPlan : public Plan {
 public:
  PagedAttentionPlan(const Tensor& q, const PagedKv& kv, const PagedAttentionOptions& options);
  void run(const Tensor& q, const PagedKv& kv, Stream& stream, const PagedAttentionOptions& options,
           const Buffer& workspace = {}) const;
};

class TREADLE_API EncoderAttentionPlan : public Plan {
 public:
  EncoderAttentionPlan(const Tensor& qkv, const EncoderAttentionOptions& options);
  void run(const Tensor& qkv, Stream& stream, const EncoderAttentionOptions& options,
           const Buffer& workspace = {}) const;
};

}  // namespace treadle
