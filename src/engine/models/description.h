// A model as plain data: its layers, their sizes, and the names of their tensors. An architecture
// makes one from a config, and the rest of the engine knows no architecture by name.
//
// A name is that of a module, as in "model.norm": its tensors are `name`.weight and `name`.bias.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "treadle/activation.h"
#include "treadle/attention.h"
#include "treadle/experts.h"
#include "treadle/pooling.h"

namespace treadle::engine {

/// scale * (x @ weight^T + bias), with weight [rows, columns].
struct LinearDescription {
  struct Part {
    std::string name;
    std::int64_t rows = 0;
    /// For a part that is only some rows of a tensor: the first of them, and the tensor's rows.
    std::int64_t first_row = 0;
    std::int64_t stored_rows = rows;
  };

  std::int64_t rows() const;

  /// Products of one input, whose results lie side by side.
  std::vector<Part> parts;
  std::int64_t columns = 0;
  bool bias = false;
  float scale = 1.0F;
  /// Whether an unquantised weight is stored as [columns, rows].
  bool transposed = false;
};

enum class NormKind { none, rms, layer };

struct NormDescription {
  NormKind kind = NormKind::none;
  /// Empty for a norm without a weight.
  std::string name;
  std::int64_t width = 0;
  float epsilon = 0;
  bool bias = kind == NormKind::layer;
  /// Added to the stored weight, in f32.
  float weight_offset = 0;
};

/// RoPE on a head's first dim() elements: pair i turns by position * frequencies[i], and is scaled.
struct Rotation {
  std::int64_t dim() const { return 2 * std::ssize(frequencies); }

  std::vector<float> frequencies;
  float scale = 1.0F;
  /// Whether a pair is two neighbours, instead of two elements half of dim() apart.
  bool interleaved = false;
  /// LongRoPE: in a sequence of more than `short_context` tokens, all turn by these instead.
  std::vector<float> long_frequencies;
  std::int64_t short_context = 0;
};

/// A score's bias for each head, by the key's position less the query's.
struct RelativeBiasDescription {
  /// A table of [rows, heads].
  std::string name;
  std::int64_t rows = 0;
  /// The row for each distance from -r to r. Greater distances count as those two.
  std::vector<std::int32_t> buckets;
};

/// Latent attention caches one vector for each token: a normed latent, then a rotated key. The
/// first product gives the queries or what they expand from, and then that vector.
struct LatentDescription {
  std::int64_t rank() const { return norm.width; }

  /// Both or neither.
  std::optional<NormDescription> query_norm;
  std::optional<LinearDescription> query_expansion;
  NormDescription norm;
  /// Turns a latent into each head's unrotated key, then its value.
  LinearDescription expansion;
  /// Of a query or key, without the rotated part that follows.
  std::int64_t key_dim = 0;
  std::int64_t value_dim = 0;
};

/// A gated delta net. The first product gives q, k, v and z, then b and a.
struct DeltaNetDescription {
  std::int64_t key_width() const { return key_heads * key_dim; }
  std::int64_t value_width() const { return value_heads * value_dim; }
  /// Of q, k and v, which pass the convolution.
  std::int64_t channels() const { return 2 * key_width() + value_width(); }

  /// The module that has `conv1d`, `A_log` and `dt_bias`.
  std::string name;
  std::int64_t key_heads = 0;
  std::int64_t value_heads = 0;
  std::int64_t key_dim = 0;
  std::int64_t value_dim = 0;
  std::int64_t taps = 0;
  Activation activation = Activation::silu;
  /// Of each value head's result.
  NormDescription norm;
  /// Whether value heads take the key heads in turn. Otherwise each serves a run of neighbours.
  bool takes_keys_in_turn = false;
  /// Whether q, k, v and z come for one key head after another, and likewise b and a.
  bool by_key_head = false;
};

/// Attention, or with `delta_net` its recurrent form, which has only the two products besides.
struct AttentionDescription {
  std::int64_t query_width() const { return heads * head_dim; }
  std::int64_t kv_width() const { return kv_heads * head_dim; }
  bool has_pages() const { return !delta_net && !pages_of_layer; }

  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_dim = 0;
  bool causal = false;
  Window window;
  std::optional<Rotation> rotation;
  /// RMS norms of each head, before the rotation. With its own keys, a layer has both or neither.
  std::optional<NormDescription> q_norm;
  std::optional<NormDescription> k_norm;
  /// Gives the queries, the keys, then the values.
  LinearDescription qkv;
  LinearDescription output;

  /// Of scores. By default 1 / sqrt(head_dim).
  std::optional<float> scale;
  float softcap = 0;
  /// The name of a tensor [heads], if there are sinks.
  std::string sinks;
  std::optional<RelativeBiasDescription> relative_bias;
  /// Whether each head's query is followed by a gate, whose sigmoid multiplies the head's result.
  bool gated = false;
  std::optional<NormDescription> v_norm;
  /// Whether `qkv` gives no values, so that `v_norm` takes the keys before their own norm.
  bool values_from_keys = false;
  /// If given, `qkv` gives only queries, which meet that earlier layer's keys and values.
  std::optional<std::size_t> pages_of_layer;
  /// With this, there is one K/V head, and `head_dim` is the length of the cached vector.
  std::optional<LatentDescription> latent;
  std::optional<DeltaNetDescription> delta_net;
};

/// down(activation(up(x))), or with a gate down(activation(gate(x)) * up(x)).
struct FeedForwardDescription {
  /// A gate and its `up` have one part each.
  std::optional<LinearDescription> gate;
  LinearDescription up;
  LinearDescription down;
  Activation activation = Activation::none;
};

/// Gated networks, of which each token passes those that a router chooses. See treadle/experts.h.
struct ExpertsDescription {
  enum Role { kGate, kUp, kDown };

  /// An expert's module has its number between these.
  struct Name {
    std::string before;
    std::string after;
  };

  /// A checkpoint may hold all experts' modules as one, whose tensors have one more axis in front.
  struct Stack {
    std::string name;
    Role first = kGate;
    /// With 2, each expert's rows are those of its gate, then those of its `up`.
    int roles = 1;
    /// Whether those rows alternate instead.
    bool interleaved = false;
    /// As in LinearDescription.
    bool transposed = false;
  };

  /// For experts that are not summed with their layer's dense network as they are. They and their
  /// router each have their own norm of the block's input, and both results pass one before the
  /// sum.
  struct OwnNorms {
    NormDescription router;
    NormDescription input;
    NormDescription result;
    NormDescription dense_result;
  };

  /// With a part for each expert.
  LinearDescription matrices(Role role) const;

  std::int64_t count = 0;
  std::int64_t top_k = 0;
  std::int64_t width = 0;
  LinearDescription router;
  /// By Role.
  std::array<Name, 3> names;
  std::vector<Stack> stacks;
  /// Only the settings count in these two, not the tensors.
  RouteOptions routing;
  ExpertsOptions options;
  bool bias = false;
  /// The names of tensors [count], if there are any. The second multiplies the experts' weights.
  std::string selection_bias;
  std::string expert_scales;
  /// Gives the logit whose sigmoid multiplies the shared expert's result.
  std::optional<LinearDescription> shared_gate;
  std::optional<OwnNorms> own_norms;
};

enum class NormPlacement {
  before,  ///< x + block(norm(x))
  after,   ///< norm(x + block(x))
};

/// A third block: norm(down(activation(gate(x)) * the layer's part of LayerInputsDescription)).
struct LayerInputBlock {
  LinearDescription gate;
  LinearDescription down;
  Activation activation = Activation::none;
  NormDescription norm;
};

/// Two blocks: a mixer, which carries information between tokens, and a feed-forward network.
struct LayerDescription {
  /// All products but those of the routed experts and their router.
  std::vector<const LinearDescription*> products() const;

  NormPlacement norm_placement = NormPlacement::before;
  NormDescription mixer_norm;
  AttentionDescription mixer;
  NormDescription feed_forward_norm;
  /// Either or both. Beside experts, the dense network is their shared one.
  std::optional<FeedForwardDescription> feed_forward;
  std::optional<ExpertsDescription> experts;
  /// Of each block's result, before it is added to x.
  NormDescription mixer_result_norm;
  NormDescription feed_forward_result_norm;
  std::optional<LayerInputBlock> input_block;
  /// The name of a tensor [1] that multiplies x after the last block, which has a result norm.
  std::string output_scale;
};

/// A table of [rows, hidden].
struct TableDescription {
  std::string name;
  std::int64_t rows = 0;
};

/// One more input for each layer: (norm(projection(x)) + sqrt(norm.width) * a token's row) /
/// sqrt(2), of the first layer's x. The rows of the table and of the projection have a part for
/// each layer.
struct LayerInputsDescription {
  TableDescription table;
  LinearDescription projection;
  NormDescription norm;
};

/// A token enters the first layer as the sum of its rows in these tables.
struct InputDescription {
  TableDescription tokens;
  std::optional<TableDescription> token_types;
  std::optional<TableDescription> positions;
  /// If given, positions start after this id, and a token that has this id takes it as its
  /// position and is not counted. That is RoBERTa's rule.
  std::optional<std::int32_t> padding_id;
  std::optional<NormDescription> norm;
  /// Multiplies the sum, once it has been rounded to the activations' type itself.
  float scale = 1.0F;
  std::optional<LayerInputsDescription> layer_inputs;
};

/// A product that follows a pooling.
struct DenseDescription {
  LinearDescription linear;
  Activation activation = Activation::none;
  NormDescription norm;
};

/// Where a checkpoint lacks a tensor, it may have it with `other` in place of the first `usual` in
/// its name. An empty `usual` stands at the name's start.
struct Spelling {
  std::string usual;
  std::string other;
};

/// `name` first, then all that the spellings make of it.
std::vector<std::string> spell(const std::string& name, const std::vector<Spelling>& spellings);

struct ModelDescription {
  /// Without the classifier's.
  std::int64_t parameters() const;
  /// Those of the first layer that has any, or null.
  const ExpertsDescription* first_experts() const;
  /// Rotation::short_context, or 0 if no layer has one.
  std::int64_t short_context() const;

  std::int64_t hidden = 0;
  std::int64_t max_context = 0;
  InputDescription input;
  std::vector<LayerDescription> layers;
  std::optional<NormDescription> final_norm;

  /// A model that generates has this, which turns a token's last state into logits.
  std::optional<LinearDescription> unembedding;
  /// Whether the table of tokens serves as the unembedding, unless the checkpoint has both.
  bool tied_embeddings = false;
  /// Unless it is 0, a logit becomes cap * tanh(logit / cap).
  float logit_cap = 0;
  /// A model that reranks has this, which turns the pooled last states into a score.
  std::vector<DenseDescription> classifier;
  Pooling classifier_pooling = Pooling::first;

  /// Whether activations grow beyond what f16 holds.
  bool overflows_f16 = false;
  /// Whether the checkpoint also has towers for images or sound, which are left out.
  bool is_multimodal = false;

  std::vector<Spelling> spellings;
};

}  // namespace treadle::engine
