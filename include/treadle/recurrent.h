// The mixers that keep a state of fixed size for each sequence, in place of keys and values.
//
// Tokens are packed, and each sequence goes on from its slot of `state`, which is updated in place.
// So a sequence may come whole, in chunks or a token at a time, beside any others. Tensors have a
// contiguous last axis unless they are said to take any strides. Rows that belong to no sequence
// are not written.
//
// A slot outside the state makes its sequence's output NaN. Starts that run backwards or leave the
// tensor make the whole output NaN, and change no state. The stream reports either.
#pragma once

#include "treadle/activation.h"
#include "treadle/tensor.h"

namespace treadle {

struct DeltaRuleOptions {
  /// v's shape and type; allocated on the stream if not given.
  Tensor out{};
  /// i32, batch + 1 entries. Without them all tokens are one sequence.
  Tensor starts{};
  /// i32 [batch], distinct: each sequence's slot. Without them, sequence i has slot i. With -1 a
  /// sequence starts from zeros, and its state is not kept.
  Tensor slots{};
  /// Gives a sequence the same bits in any batch, however its tokens are cut into calls.
  bool batch_invariant = false;
};

/// For each token in turn, and each value head with its state S [d, dv]:
///
///   q = q / sqrt(|q|^2 + 1e-6) / sqrt(d)      k = k / sqrt(|k|^2 + 1e-6)
///   S = exp(log_decay) * S                    S = S + beta * k (v - S^T k)^T
///   out = S^T q
///
/// q and k are [tokens, key_heads, d] and v is [tokens, value_heads, dv], in one floating type,
/// with d and dv up to 256. Value head h reads key head h / (value_heads / key_heads). `log_decay`,
/// which is not positive, and `beta` are [tokens, value_heads], in any floating types and with any
/// strides. `state` is f32 [slots, value_heads, d, dv].
TREADLE_API Tensor gated_delta_rule(const Tensor& q, const Tensor& k, const Tensor& v,
                                    const Tensor& log_decay, const Tensor& beta,
                                    const Tensor& state, Stream& stream,
                                    const DeltaRuleOptions& options = {});

struct ConvolutionOptions {
  /// x's shape and type; allocated on the stream if not given.
  Tensor out{};
  /// As in DeltaRuleOptions.
  Tensor starts{};
  Tensor slots{};
  /// [channels], in any floating type.
  Tensor bias{};
  Activation activation = Activation::none;
};

/// out[t] = activation(bias + sum over j of weight[:, j] * x[t - (taps - 1) + j]), for each
/// channel.
///
/// x is [tokens, channels]. `weight` is [channels, taps], in any floating type and with any
/// strides, and has 1 to 8 taps. `state` is [slots, taps - 1, channels], in x's type or f32: a
/// sequence's latest inputs, oldest first.
TREADLE_API Tensor causal_conv1d(const Tensor& x, const Tensor& weight, const Tensor& state,
                                 Stream& stream, const ConvolutionOptions& options = {});

}  // namespace treadle
