// The forward pass of any ModelDescription, from token ids to last states, as calls on a stream.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/models/description.h"
#include "engine/models/linear.h"
#include "engine/models/weights.h"

namespace treadle::engine {

/// One layer's pools, each [pages, page_size, kv_heads, head_dim].
struct LayerPages {
  Tensor keys;
  Tensor values;
  PoolScale k_scale = 1.0F;
  PoolScale v_scale = 1.0F;
  /// Whether its pages are those of the sliding layers.
  bool slides = false;
  /// A delta net has these states instead: see gated_delta_rule() and causal_conv1d().
  Tensor recurrent;
  Tensor recent;
};

/// The cached keys and values that a batch adds to and attends over. See append_kv() and
/// paged_attention().
struct CacheInputs {
  struct Places {
    Tensor slots;
    Tensor page_table;
  };

  const Places& places_in(const LayerPages& pages) const { return pages.slides ? sliding : whole; }

  std::span<const LayerPages> layers;
  Places whole;
  Places sliding;
  Tensor kv_lens;
  /// For delta nets: each sequence's slot, and where it starts even if all have one token.
  Tensor state_slots;
  Tensor starts;
  bool shared_prefixes = false;
};

/// A batch of packed sequences, in device memory. Tokens after the last sequence are padding.
struct BackboneInputs {
  /// As paged_attention() takes it.
  std::optional<std::int64_t> max_q_len() const {
    return starts && max_length > 0 ? std::optional(max_length) : std::nullopt;
  }

  Tensor ids;
  /// Needed if the model has a table of token types.
  Tensor type_ids;
  Tensor positions;
  /// Needed if the model has a short_context(). A token has its position here if its sequence is
  /// longer than that, and otherwise in `positions`. The other is 0.
  Tensor long_positions;
  /// Where each sequence starts. With a cache, not given means one token for each sequence.
  Tensor starts;
  /// Without a cache every sequence is whole.
  std::optional<CacheInputs> cache;
  /// The most tokens that one sequence has in the batch. With a cache it may be 0, for any number.
  std::int64_t max_length = 0;
};

class Backbone;
class FeedForward;
class Mixer;

/// The memory that batches work in. Each matrix is as wide as the widest layer needs.
struct BackboneState {
  /// For batches of up to `tokens` tokens, of which Backbone::finish() may choose up to `rows`.
  /// `padded` says whether batches may have padding.
  BackboneState(const Backbone& backbone, std::int64_t tokens, std::int64_t rows, bool padded,
                Stream& stream);

  Tensor residual;
  Tensor normalized;
  Tensor qkv;
  Tensor attended;
  /// A block's result, ahead of its norm.
  Tensor result;
  /// See LayerInputsDescription.
  Tensor layer_inputs;
  Tensor chosen_residual;
  Tensor chosen_attended;
  Tensor chosen_layer_input;
  /// Vectors from which each block cuts what else it needs: see Scratch.
  Tensor spare;
  Tensor spare_f32;
  Tensor spare_i32;
  /// i32 [tokens]: 0, 1, 2...
  Tensor counting;
  /// Given if graphs are recorded. Each would otherwise hold a large workspace of its own.
  Buffer experts_workspace;
};

/// Immutable, so several threads may record its calls at once.
///
/// A pass has two parts, because what follows the last attention is needed only for the tokens
/// whose states are wanted: in a prompt that is one token of thousands.
class Backbone {
 public:
  Backbone(ModelDescription description, Weights& weights);

  const ModelDescription& description() const { return description_; }
  /// Of activations.
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }

  /// Runs all that a cache depends on, and the last layer's attention.
  void start(const BackboneInputs& inputs, const BackboneState& state, Stream& stream) const;
  /// Runs the rest for the first `count` tokens, or for those that `rows` [count] names, and gives
  /// their last states, [count, hidden].
  LinearInput finish(std::int64_t count, const Tensor& rows, const BackboneState& state,
                     Stream& stream) const;

 private:
  friend struct BackboneState;

  struct InputBlock {
    InputBlock(const LayerInputBlock& description, Weights& weights);

    Linear gate;
    Linear down;
    Norm norm;
  };

  struct Layer {
    Layer(const LayerDescription& description, Weights& weights);

    Norm mixer_norm;
    Linear qkv;
    std::shared_ptr<const Mixer> mixer;
    Linear output;
    Norm mixer_result_norm;
    Norm feed_forward_norm;
    std::shared_ptr<const FeedForward> feed_forward;
    Norm feed_forward_result_norm;
    std::optional<InputBlock> input_block;
    Tensor output_scale;
  };

  struct LayerInputs {
    LayerInputs(const LayerInputsDescription& description, Weights& weights);

    Table table;
    Linear projection;
    Norm norm;
  };

  /// The rows of the tokens that are still to pass the rest of a layer.
  struct Rows {
    Tensor residual;
    Tensor attended;
    Tensor layer_input;
  };

  Rows rows_of(std::size_t index, std::int64_t tokens, const BackboneState& state) const;
  void embed(const BackboneInputs& inputs, const BackboneState& state, Stream& stream) const;
  void mix(std::size_t index, const BackboneInputs& inputs, const BackboneState& state,
           Stream& stream) const;
  void finish_layer(std::size_t index, const Rows& rows, const BackboneState& state,
                    Stream& stream) const;

  ModelDescription description_;
  DType dtype_;
  Device device_;
  Table tokens_;
  std::optional<Table> token_types_;
  std::optional<Table> positions_;
  std::optional<Norm> input_norm_;
  std::optional<LayerInputs> layer_inputs_;
  std::vector<Layer> layers_;
  std::optional<Norm> final_norm_;
};

}  // namespace treadle::engine
