// Llama's design, which other decoders vary.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "engine/models/description.h"
#include "text/json.h"

namespace treadle::engine {

struct LlamaVariant {
  // What a config means if it lacks the key. 0 derives the size from the others.
  std::int64_t max_position_embeddings = 0;
  std::int64_t num_key_value_heads = 0;
  std::int64_t head_dim = 0;

  bool qkv_bias = false;
  bool output_bias = false;
  /// Whether each head's query and key pass a norm.
  bool qk_norm = false;
  bool mlp_bias = false;
  /// What `layer_types` may hold besides "full_attention".
  std::string_view other_layer_type = "sliding_attention";
  std::string_view activation_key = "hidden_act";
  /// As in NormDescription.
  float norm_weight_offset = 0;
  /// Whether the config's RoPE settings hold for all layers. If not, the layers get no rotation.
  bool has_one_rotation = true;
};

/// RMS norms before each block, grouped-query attention with RoPE, and a gated feed-forward
/// network.
ModelDescription describe_llama_variant(const Json& config, const LlamaVariant& variant);

/// As in "model.layers.3.".
std::string layer_name(std::size_t index);
/// Another norm like the layer's first.
NormDescription norm_like(const LayerDescription& layer, std::string name, std::int64_t width = 0);
/// `module` ends with a dot, and has gate_proj, up_proj and down_proj.
FeedForwardDescription describe_gated_network(const std::string& module, std::int64_t hidden,
                                              std::int64_t width, Activation activation,
                                              bool bias = false);

/// Refuses `layer_types` unless each layer has "full_attention" or `other`.
void check_layer_types(const Json& config, std::int64_t layers, std::string_view other);
/// Whether `layer_types` gives a layer full attention. Without that key, `usually`.
bool has_full_attention(const Json& config, std::size_t index, bool usually);
/// That of `sliding_window` under a causal mask, or none if it is null.
Window read_window(const Json& config);
/// Gives that window to the layers from `first_sliding` on, or to those that `layer_types` names.
void read_sliding_windows(const Json& config, std::int64_t first_sliding, ModelDescription& model);

}  // namespace treadle::engine
