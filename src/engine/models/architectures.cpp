#include "engine/models/architectures.h"

#include <algorithm>
#include <string>

#include "core/fail.h"
#include "engine/models/config.h"

namespace treadle::engine {
namespace {

struct Architecture {
  std::string_view model_type;
  ModelDescription (*describe)(const Json& config);
};

#define TREADLE_LIST(model_type, describe) {model_type, describe},
constexpr Architecture kArchitectures[] = {TREADLE_ARCHITECTURES(TREADLE_LIST)};
#undef TREADLE_LIST

const Architecture& find_architecture(const Json& config) {
  const Json model_type = config.at("model_type");
  std::string known;
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.model_type == model_type.as_string()) {
      return architecture;
    }
    std::string_view type = architecture.model_type;
    known += fmt::format("{}{}", known.empty() ? "" : ", ", type);
    if (constexpr std::string_view kText = "_text"; type.ends_with(kText)) {
      type.remove_suffix(kText.size());
      known += fmt::format(", {}", type);
    }
  }
  const std::string_view name = read_class_name(config);
  fail_unsupported("{}: the architecture \"{}\"{} is not supported; Treadle runs {}",
                   model_type.where(), model_type.as_string(),
                   name.empty() ? "" : fmt::format(" ({})", name), known);
}

/// Keys that transformers heeds in the config of any model, if only in its cache.
void refuse_general_settings(const Json& config) {
  for (const char* key : {"attention_chunk_size", "kv_sharing_modes", "per_layer_config"}) {
    const auto value = config.find(key);
    const bool is_applied = std::string_view(key) == "per_layer_config" &&
                            config.at("model_type").as_string() == "gemma4_text";
    if (value && !is_applied && !(value->is_object() && value->size() == 0)) {
      fail_unsupported("{} is not supported", value->where());
    }
  }
  expect_flag(config, "is_encoder_decoder", false);
}

void check_attention(const Json& config, const AttentionDescription& attention) {
  if (attention.heads % attention.kv_heads != 0) {
    config.reject(fmt::format("has {} attention heads, which is no multiple of its {} K/V heads",
                              attention.heads, attention.kv_heads));
  }
  expect_flag(config, "is_causal", attention.causal);
}

/// The settings of a multimodal model's decoder, if that is one of the architectures.
std::optional<Json> find_text_config(const Json& config) {
  const std::string text_type = fmt::format("{}_text", config.at("model_type").as_string());
  if (std::ranges::count(kArchitectures, text_type, &Architecture::model_type) == 0) {
    return std::nullopt;
  }
  JsonWriter json;
  json.begin_object().key("model_type").string(text_type);
  for (const char* key : {"architectures", "tie_word_embeddings"}) {
    if (const auto value = config.find(key)) {
      json.key(key).value(*value);
    }
  }
  return with_overrides(config.at("text_config"), json.end_object().text());
}

}  // namespace

ModelDescription describe_model(const Json& config) {
  if (const auto text = find_text_config(config)) {
    ModelDescription model = describe_model(*text);
    model.is_multimodal = true;
    model.spellings.insert(model.spellings.end(),
                           {{"model.", "model.language_model."}, {"", "language_model."}});
    return model;
  }
  ModelDescription model = find_architecture(config).describe(config);
  refuse_general_settings(config);
  for (const LayerDescription& layer : model.layers) {
    if (!layer.mixer.delta_net) {
      check_attention(config, layer.mixer);
    }
  }
  return model;
}

}  // namespace treadle::engine
