// The operations around attention and the matrix products. Their tensors have a contiguous last
// axis, and index tensors are i32. For a deferred form, record them in a Graph.
#pragma once

#include <cstdint>
#include <optional>

#include "treadle/pool_scale.h"
#include "treadle/pooling.h"
#include "treadle/tensor.h"

namespace treadle {

struct NormOptions {
  /// x's shape, in any floating type; by default allocated in x's. May be `x` or `residual` itself.
  Tensor out{};
  /// [width], added last.
  Tensor bias{};
  /// x's shape. If given, x + residual is what is normalised.
  Tensor residual{};
  /// If given, receives x + residual. May be `x` or `residual` itself.
  Tensor sum{};
  float epsilon = 1e-5F;
  /// As in MatmulOptions.
  bool batch_invariant = false;
};

/// x / sqrt(mean(x^2) + epsilon) * weight, over the last axis. The other axes must be ones that
/// reshape() can make into one.
TREADLE_API Tensor rms_norm(const Tensor& x, const Tensor& weight, Stream& stream,
                            const NormOptions& options = {});

/// (x - mean(x)) / sqrt(variance(x) + epsilon) * weight, likewise.
TREADLE_API Tensor layer_norm(const Tensor& x, const Tensor& weight, Stream& stream,
                              const NormOptions& options = {});

struct GatherOptions {
  /// [ids, width], of the table's type, or any floating type for a floating table.
  Tensor out{};
  /// Adds the rows to `out`. For floating types.
  bool accumulate = false;
};

/// Rows `ids` of table [rows, width]. Id -1 gives zeros. Any other id outside the table gives NaN
/// (0 for integers), and the stream reports it.
TREADLE_API Tensor gather(const Tensor& table, const Tensor& ids, Stream& stream,
                          const GatherOptions& options = {});

struct RotateOptions {
  /// x's shape and type; allocated on the stream if not given. May be `x` itself.
  Tensor out{};
  /// How many leading elements of a head turn: an even number, by default all.
  std::optional<std::int64_t> rotary_dim{};
  /// Pair i is elements 2i and 2i + 1, instead of i and i + rotary_dim / 2.
  bool interleaved = false;
  /// Multiplies the elements that turn.
  float rotary_scale = 1.0F;
};

/// RoPE on x [tokens, heads, d]: pair i of each head turns by positions[token] * frequencies[i].
/// The frequencies are f32 [rotary_dim / 2].
TREADLE_API Tensor rotate(const Tensor& x, const Tensor& positions, const Tensor& frequencies,
                          Stream& stream, const RotateOptions& options = {});

struct AppendOptions {
  /// [tokens, heads, d]: normalised and rotated in place, as k is on its way to the pages.
  Tensor q{};
  /// Both, for RoPE. rotate() defines them, and `rotary_scale`, `rotary_dim` and `interleaved`.
  Tensor positions{};
  Tensor frequencies{};
  float rotary_scale = 1.0F;
  /// [d]: weights of an RMS norm over each head, before the rotation.
  Tensor q_norm{};
  Tensor k_norm{};
  float epsilon = 1e-6F;
  std::optional<std::int64_t> rotary_dim{};
  bool interleaved = false;
  PoolScale k_scale = 1.0F;
  PoolScale v_scale = 1.0F;
};

/// Writes k and v [tokens, kv_heads, d or dv] into pools [pages, page_size, kv_heads, d or dv], at
/// slots [tokens] = page * page_size + place in the page. Slot -1 writes nothing to the pools; nor
/// does any other slot outside them, and the stream reports that. Slots must be distinct.
///
/// The pools have k's type, or 16 bits if that is f32, or are e4m3, which saturates at 448. For
/// latent attention, whose values are a part of its keys, give neither v nor v_pages.
TREADLE_API void append_kv(const Tensor& k, const Tensor& v, const Tensor& k_pages,
                           const Tensor& v_pages, const Tensor& slots, Stream& stream,
                           const AppendOptions& options = {});

struct PoolOptions {
  /// [batch, width], in any floating type; by default allocated in f32.
  Tensor out{};
  Pooling pooling = Pooling::mean;
  /// Divides each result by its Euclidean length, or by 1e-12 if that is more.
  bool normalize = false;
  /// As in MatmulOptions.
  bool batch_invariant = false;
};

/// One row for each sequence of x [tokens, width]; `starts` has batch + 1 entries. An empty
/// sequence gives zeros. Bad starts give NaN, and the stream reports them.
TREADLE_API Tensor pool(const Tensor& x, const Tensor& starts, Stream& stream,
                        const PoolOptions& options = {});

/// Tensors are contiguous, with one entry for each row of logits unless a shape is given.
///
/// A row's logits get their bias, then the repetition penalty, then the other two penalties, all
/// in f32, and are divided by the temperature. Then the filters apply in the order listed; tokens
/// that tie with the last one kept are kept. Log-probabilities are of the logits as they were
/// given.
struct SampleOptions {
  /// i32: the chosen tokens; allocated on the stream if not given.
  Tensor out{};
  /// f32. If given, receives log_softmax(logits) of each chosen token.
  Tensor logprobs{};
  /// f32. Not given, or not positive: the first of the largest logits.
  Tensor temperature{};
  /// i32: keeps the k likeliest. Not positive: all.
  Tensor top_k{};
  /// f32: keeps the fewest likeliest that hold this share of what top_k kept. 1 or more: all.
  Tensor top_p{};
  /// f32: keeps those at least this share as likely as the likeliest.
  Tensor min_p{};
  /// i64 and i32, needed with a temperature. A row's random numbers depend on its seed and its step
  /// alone; give each draw of a request another step.
  Tensor seeds{};
  Tensor steps{};

  /// i32, needed with a penalty: the tokens so far of all rows, packed, and [rows + 1] starts. Id
  /// -1 is skipped.
  Tensor history{};
  Tensor history_starts{};
  /// i32: how many of the first tokens of a row's history are its prompt; the rest are its output.
  /// If not given, none.
  Tensor prompt_lengths{};
  /// i32: one more token of each row's output, or -1. It serves a loop that queues a step before it
  /// has read the token of the step before. May be `out` itself.
  Tensor latest{};
  /// f32: for each token in the history, divides a positive logit and multiplies a negative one.
  Tensor repetition_penalty{};
  /// f32: taken from the logit of each token in the output: once, and once for each time.
  Tensor presence_penalty{};
  Tensor frequency_penalty{};

  /// All three or none: packed i32 ids, the f32 to add to the logit of each, and i32 [rows + 1]
  /// starts. Id -1 is skipped. If a row lists an id twice, its last entry counts.
  Tensor bias_tokens{};
  Tensor bias_values{};
  Tensor bias_starts{};

  /// Both or neither, i32 and f32 [rows, k]: receive each row's k likeliest tokens and their
  /// log-probabilities, likeliest first, and the lower id first among equals.
  Tensor top_tokens{};
  Tensor top_logprobs{};

  /// As in MatmulOptions. Nor does a row then depend on the options that only others need.
  bool batch_invariant = false;
};

/// Chooses a token from each row of logits [rows, vocabulary]. A row that holds a NaN or +inf, or
/// only -inf, gives tokens of -1 and NaN log-probabilities. Bad starts, or an id outside the
/// vocabulary, make a row choose -1, and the stream reports them.
TREADLE_API Tensor sample(const Tensor& logits, Stream& stream, const SampleOptions& options = {});

}  // namespace treadle
