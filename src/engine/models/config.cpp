#include "engine/models/config.h"

#include <cmath>

#include "core/fail.h"

namespace treadle::engine {

Json with_defaults(const Json& config, std::string_view defaults) {
  JsonWriter json;
  json.begin_object();
  // Of repeated keys the last counts.
  for (const Json& object : {Json::parse(defaults, "the defaults"), config}) {
    for (const Json& member : object.members()) {
      json.key(member.key()).value(member);
    }
  }
  return Json::parse(json.end_object().text(), config.where());
}

Json with_overrides(const Json& config, std::string_view overrides) {
  return with_defaults(Json::parse(overrides, config.where()), config.dump());
}

Json with_aliases(const Json& config, std::initializer_list<Alias> aliases) {
  JsonWriter json;
  json.begin_object();
  for (const auto& [key, other] : aliases) {
    if (const auto value = config.find(other)) {
      json.key(key).value(*value);
    }
  }
  return with_defaults(config, json.end_object().text());
}

std::int64_t read_size(const Json& config, std::string_view key, std::int64_t max,
                       std::optional<std::int64_t> fallback) {
  return fallback && !config.find(key) ? *fallback : config.at(key).as_int(1, max);
}

double read_positive(const Json& config, std::string_view key, std::optional<double> fallback) {
  if (fallback && !config.find(key)) {
    return *fallback;
  }
  const Json entry = config.at(key);
  const double value = entry.as_double();
  if (!std::isfinite(static_cast<float>(value)) || value <= 0) {
    entry.reject(fmt::format("must be above 0 and finite as an f32, but is {}", value));
  }
  return value;
}

bool read_flag(const Json& config, std::string_view key, bool fallback) {
  return config.bool_or(key, fallback && !config.contains(key));
}

Activation read_activation(const Json& config, std::string_view fallback, std::string_view key) {
  const std::string_view name = config.string_or(key, fallback);
  if (name == "silu" || name == "swish") {
    return Activation::silu;
  }
  if (name == "gelu") {
    return Activation::gelu;
  }
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") {
    return Activation::gelu_tanh;
  }
  if (name == "relu") {
    return Activation::relu;
  }
  fail_unsupported("{}: the activation \"{}\" is not supported", config.at(key).where(), name);
}

DType read_stored_type(const Json& config) {
  const std::string_view name = config.string_or("dtype", config.string_or("torch_dtype", ""));
  if (const auto text = config.find("text_config"); text && name.empty()) {
    return read_stored_type(*text);
  }
  // gpt-oss is published in BF16, with a config that names no type.
  if (name == "bfloat16" || (name.empty() && config.string_or("model_type", "") == "gpt_oss")) {
    return DType::bf16;
  }
  return name == "float16" ? DType::f16 : DType::f32;
}

std::string_view read_class_name(const Json& config) {
  const auto names = config.find("architectures");
  return names && names->size() > 0 ? names->at(std::size_t{0}).as_string() : std::string_view();
}

bool read_is_reranker(const Json& config) {
  const std::string_view class_name = read_class_name(config);
  if (!class_name.ends_with("ForSequenceClassification")) {
    return false;
  }
  const auto names = config.find("id2label");
  const std::int64_t labels =
      config.int_or("num_labels", names ? static_cast<std::int64_t>(names->size()) : 2);
  if (labels != 1) {
    fail_unsupported("{}: {} with {} labels is not supported; a reranker has one", config.where(),
                     class_name, labels);
  }
  return true;
}

void check_head_dim(const Json& config, std::int64_t head_dim) {
  if (head_dim < 1 || head_dim > 512) {
    fail_unsupported("{}: the head size must be from 1 to 512, but is {}", config.where(),
                     head_dim);
  }
}

std::int64_t divide_among_heads(const Json& config, std::int64_t hidden, std::int64_t heads) {
  if (hidden % heads != 0) {
    config.reject(fmt::format("has a hidden size of {}, which is no multiple of its {} heads",
                              hidden, heads));
  }
  check_head_dim(config, hidden / heads);
  return hidden / heads;
}

void expect_flag(const Json& config, std::string_view key, bool expected) {
  if (read_flag(config, key, expected) != expected) {
    fail_unsupported("{}: {} is not supported for this model", config.at(key).where(),
                     config.at(key).dump());
  }
}

void expect_string(const Json& config, std::string_view key, std::string_view expected) {
  const std::string_view value = config.string_or(key, expected);
  if (value != expected) {
    fail_unsupported("{}: \"{}\" is not supported for this model, only \"{}\"",
                     config.at(key).where(), value, expected);
  }
}

}  // namespace treadle::engine
