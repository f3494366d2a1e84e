// Gemma 4: Gemma 3 with plain norms, a norm of values, and larger heads in its full layers. Its
// sizes variously share pages between layers, give each layer an input, or have experts.
#include <algorithm>
#include <cmath>
#include <map>

#include "core/fail.h"
#include "engine/models/architectures.h"
#include "engine/models/architectures/gemma.h"
#include "engine/models/architectures/mixtures.h"
#include "engine/models/config.h"
#include "engine/models/rotation.h"

namespace treadle::engine {
namespace {

/// The keys that a layer has for itself.
Json read_own_sizes(const Json& config, std::size_t index, bool is_full) {
  JsonWriter json;
  json.begin_object();
  if (const auto layers = config.find("per_layer_config")) {
    for (const Json& own : layers->members()) {
      if (own.key().substr(std::min(own.key().find_first_not_of('0'), own.key().size() - 1)) !=
          std::to_string(index)) {
        continue;
      }
      for (const Json& size : own.members()) {
        if (size.key() != "head_dim" && size.key() != "num_key_value_heads") {
          fail_unsupported("{} is not supported", size.where());
        }
        json.key(size.key()).value(size);
      }
    }
  } else if (is_full && !config.contains("per_layer_config")) {
    json.key("head_dim").integer(read_size(config, "global_head_dim", kMaxWidth, 512));
    if (config.find("num_global_key_value_heads") && config.bool_or("attention_k_eq_v", false)) {
      json.key("num_key_value_heads")
          .integer(read_size(config, "num_global_key_value_heads", kMaxHeads));
    }
  }
  return Json::parse(json.end_object().text(), config.where());
}

void describe_attention(const Json& config, std::size_t index, bool is_full,
                        LayerDescription& layer) {
  AttentionDescription& mixer = layer.mixer;
  const Json own = read_own_sizes(config, index, is_full);
  mixer.head_dim = read_size(own, "head_dim", kMaxWidth, mixer.head_dim);
  mixer.kv_heads = read_size(own, "num_key_value_heads", kMaxHeads, mixer.kv_heads);
  check_head_dim(config, mixer.head_dim);
  for (std::size_t part = 0; part < 3; ++part) {
    mixer.qkv.parts[part] = {mixer.qkv.parts[part].name,
                             part == 0 ? mixer.query_width() : mixer.kv_width()};
  }
  mixer.output.columns = mixer.query_width();
  mixer.q_norm->width = mixer.head_dim;
  mixer.k_norm->width = mixer.head_dim;
  mixer.v_norm = norm_like(layer, "", mixer.head_dim);
  mixer.scale = 1.0F;
  mixer.window = is_full ? Window() : read_window(config);
  const char* type = is_full ? "full_attention" : "sliding_attention";
  mixer.rotation =
      RopeSettings::read_for(config, type, {}, is_full ? 1e6 : 1e4, false).rotation(mixer.head_dim);
  mixer.values_from_keys = is_full && config.bool_or("attention_k_eq_v", false);
  mixer.qkv.parts.resize(mixer.values_from_keys ? 2 : 3);
}

void share_pages(const Json& config, std::optional<std::size_t> source,
                 const ModelDescription& model, AttentionDescription& mixer) {
  if (!source || model.layers[*source].mixer.head_dim != mixer.head_dim) {
    config.reject("has a num_kv_shared_layers that leaves a layer none of its kind to share with");
  }
  mixer.pages_of_layer = source;
  mixer.qkv.parts.resize(1);
  mixer.k_norm.reset();
  mixer.v_norm.reset();
}

void add_experts(const Json& config, const std::string& name, LayerDescription& layer) {
  ExpertsDescription& experts = layer.experts.emplace(
      describe_experts(with_aliases(config, {{"num_experts_per_tok", "top_k_experts"}}), layer,
                       name, "moe_intermediate_size"));
  experts.router.parts.front().name = name + "router.proj";
  experts.router.scale = 1 / std::sqrt(static_cast<float>(experts.router.columns));
  for (ExpertsDescription::Stack& stack : experts.stacks) {
    stack.name = spell(stack.name, {{"switch_mlp", "experts.switch_glu"}}).back();
  }
  experts.expert_scales = name + "router.per_expert_scale";
  experts.own_norms = {.router = norm_like(layer, name + "router.norm"),
                       .input = norm_like(layer, name + "pre_feedforward_layernorm_2"),
                       .result = norm_like(layer, name + "post_feedforward_layernorm_2"),
                       .dense_result = norm_like(layer, name + "post_feedforward_layernorm_1")};
}

void add_layer_inputs(const Json& config, ModelDescription& model) {
  const std::int64_t width =
      config.at("hidden_size_per_layer_input").as_int(1, kMaxWidth / kMaxLayers);
  const Json rows = config.at("vocab_size_per_layer_input");
  model.input.layer_inputs = {
      .table = {"model.embed_tokens_per_layer", rows.as_int(model.input.tokens.rows, kMaxWidth)},
      .projection = {.parts = {{"model.per_layer_model_projection",
                                width * std::ssize(model.layers)}},
                     .columns = model.hidden,
                     .scale = 1 / std::sqrt(static_cast<float>(model.hidden))},
      .norm = norm_like(model.layers.front(), "model.per_layer_projection_norm", width)};
  for (std::size_t index = 0; index < model.layers.size(); ++index) {
    LayerDescription& layer = model.layers[index];
    const std::string name = layer_name(index);
    layer.input_block = {.gate = {{{name + "per_layer_input_gate", width}}, model.hidden},
                         .down = {{{name + "per_layer_projection", model.hidden}}, width},
                         .activation = layer.feed_forward->activation,
                         .norm = norm_like(layer, name + "post_per_layer_input_norm")};
  }
}

}  // namespace

ModelDescription describe_gemma4(const Json& given) {
  const Json config = with_defaults(with_gemma_defaults(given), R"({
      "vocab_size": 262144, "num_hidden_layers": 30, "max_position_embeddings": 131072,
      "sliding_window": 512, "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256,
      "rope_parameters": {
          "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}})");
  config.at("rope_parameters").at("full_attention");  // A null must not pass for plain RoPE.
  // With "vision", only the tokens of an image see one another.
  expect_string(config, "use_bidirectional_attention", "vision");
  ModelDescription model =
      describe_gemma_variant(config, {.qk_norm = true, .has_one_rotation = false});
  model.spellings.push_back({"router.norm.weight", "router.scale"});
  const std::int64_t layers = std::ssize(model.layers);
  const auto shared = config.find("num_kv_shared_layers");
  const std::int64_t first_shared = layers - (shared ? shared->as_int(0, layers - 1) : 0);
  std::map<bool, std::optional<std::size_t>> latest_with_pages;
  for (std::int64_t index = 0; index < layers; ++index) {
    LayerDescription& layer = model.layers[index];
    const std::string name = layer_name(index);
    const bool is_full = index == layers - 1 || has_full_attention(config, index, index % 6 == 5);
    describe_attention(config, index, is_full, layer);
    if (index < first_shared) {
      latest_with_pages[is_full] = index;
    } else {
      share_pages(config, latest_with_pages[is_full], model, layer.mixer);
      if (config.bool_or("use_double_wide_mlp", false)) {
        layer.feed_forward =
            describe_gated_network(name + "mlp.", model.hidden, 2 * layer.feed_forward->up.rows(),
                                   layer.feed_forward->activation);
      }
    }
    if (config.bool_or("enable_moe_block", false)) {
      add_experts(config, name, layer);
    }
    layer.output_scale = name + "layer_scalar";
  }
  if (config.int_or("hidden_size_per_layer_input", 0) != 0) {
    add_layer_inputs(config, model);
  }
  return model;
}

}  // namespace treadle::engine
