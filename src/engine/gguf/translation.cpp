#include "engine/gguf/translation.h"

#include <cmath>
#include <utility>

#include "core/fail.h"

namespace treadle::engine::gguf {
namespace {

/// The type that the largest unquantised tensor has.
std::string_view stored_type(const ModelFiles& files) {
  std::pair<std::int64_t, StoredType> largest(0, StoredType::f32);
  for (const auto& [name, tensor] : files.tensors()) {
    auto bytes = static_cast<std::int64_t>(stored_type_size(tensor.type));
    for (const std::int64_t extent : tensor.shape) {
      bytes *= extent;
    }
    if (!tensor.blocks && name.ends_with("weight") && bytes > largest.first) {
      largest = {bytes, tensor.type};
    }
  }
  return largest.second == StoredType::bf16  ? "bfloat16"
         : largest.second == StoredType::f16 ? "float16"
                                             : "float32";
}

}  // namespace

std::vector<std::int64_t> Keys::list(std::string_view key, std::int64_t layers) {
  const Array& array = header_.array(use(key));
  if (std::cmp_less(array.count, layers)) {
    fail_invalid("{} has {} entries for {} layers", array.where, array.count, layers);
  }
  const std::vector<double> numbers =
      array.type == ValueType::boolean ? std::vector<double>(array.bytes.begin(), array.bytes.end())
                                       : array.numbers();
  std::vector<std::int64_t> entries;
  for (const double number : std::span(numbers).first(layers)) {
    if (number < 0 || number > kMaxWidth || number != std::floor(number)) {
      fail_invalid("{}[{}] is {}, not a whole number from 0 to {}", array.where, entries.size(),
                   number, kMaxWidth);
    }
    entries.push_back(static_cast<std::int64_t>(number));
  }
  return entries;
}

void Keys::expect(std::string_view key, double expected) {
  const std::optional<Json> value = find(key);
  if (value && (value->is_bool() ? value->as_bool() : value->as_double()) != expected) {
    fail_unsupported("{}: {} is not supported for this model", value->where(), value->dump());
  }
}

void Keys::refuse_unused() const {
  for (const Json& member : all_.members()) {
    const std::string_view key = member.key();
    // Some files describe a tower for images, which is in another file.
    if (key.starts_with(prefix_ + "vision.") || key.starts_with(prefix_ + "mm.")) {
      continue;
    }
    // The last two describe adapters, and weights that were rotated before they were quantised.
    if ((key.starts_with(prefix_) && !used_.contains(key)) || key.starts_with("adapter.") ||
        key.starts_with("prism.")) {
      fail_unsupported("{} is not supported", member.where());
    }
  }
}

std::int64_t Translation::rows_of(std::string_view name) const {
  const auto found = files.tensors().find(name);
  if (found == files.tensors().end()) {
    fail_invalid("{} lacks the tensor {}", files.header().keys.where(), name);
  }
  return found->second.shape.size() > 1 ? found->second.shape.front() : 1;
}

std::int64_t translate_sizes(Translation& model) {
  // The last blocks may be ones that guess further tokens, which the model does not need.
  const std::int64_t blocks = model.keys.size("block_count", kMaxLayers);
  const auto guessing = model.keys.find("nextn_predict_layers");
  model.layers = blocks - (guessing ? guessing->as_int(0, blocks - 1) : 0);
  model.json.key("num_hidden_layers").integer(model.layers);
  model.copy_size("context_length", "max_position_embeddings", kMaxPositions);
  // Where layers differ, the architecture says how, and the tensors' shapes are checked against it.
  const bool has_only_experts =
      model.has_tensor("blk.0.ffn_down_exps.weight") && !model.keys.find("feed_forward_length");
  if (model.keys.is_list("feed_forward_length")) {
    model.json.key("intermediate_size").integer(model.keys.list("feed_forward_length", 1).front());
  } else if (!has_only_experts) {
    model.copy_size("feed_forward_length", "intermediate_size", kMaxWidth);
  }
  const std::int64_t hidden = model.copy_size("embedding_length", "hidden_size", kMaxWidth);
  model.heads = model.copy_size("attention.head_count", "num_attention_heads", kMaxHeads);
  // The table has the last word: some converters count the tokenizer's tokens here.
  model.keys.find("vocab_size");
  const std::int64_t rows = model.rows_of("token_embd.weight");
  const Array* tokens = model.files.header().find_array("tokenizer.ggml.tokens");
  if (tokens != nullptr && std::cmp_greater(tokens->count, rows)) {
    fail_invalid("{} has {} tokens, but the tensor token_embd.weight has {} rows", tokens->where,
                 tokens->count, rows);
  }
  model.json.key("vocab_size").integer(rows).key("dtype").string(stored_type(model.files));
  return hidden / model.heads;
}

void translate_rope(Translation& model, YarnHabits yarn) {
  Keys& keys = model.keys;
  JsonWriter& json = model.json;
  json.key("rope_theta").number(keys.positive("rope.freq_base", 10000.0));
  keys.expect("rope.scaling.attn_factor", 1);
  keys.expect("rope.scaling.yarn_ext_factor", 1);
  keys.find("rope.scaling.finetuned");
  const auto original = keys.find("rope.scaling.original_context_length");

  // A factor without a type is linear, and a factor of 0 is none.
  const auto type = keys.find("rope.scaling.type");
  const std::string_view name = type ? type->as_string() : "linear";
  if (name != "none" && name != "linear" && name != "yarn") {
    fail_unsupported("{}: {} is not supported; Treadle has none, linear and yarn", type->where(),
                     type->dump());
  }
  const auto older_factor = keys.find("rope.scale_linear");
  const auto newer_factor = keys.find("rope.scaling.factor");
  const std::optional<Json>& factor = newer_factor ? newer_factor : older_factor;
  if (name == "none" || !factor || factor->as_double() == 0) {
    return;
  }
  json.key("rope_scaling").begin_object().key("rope_type").string(name);
  json.key("factor").number(
      keys.positive(newer_factor ? "rope.scaling.factor" : "rope.scale_linear"));
  if (name == "yarn") {
    if (original) {
      json.key("original_max_position_embeddings").integer(original->as_int(1, kMaxPositions));
    }
    constexpr std::pair<const char*, const char*> kOptions[] = {
        {"rope.scaling.yarn_attn_factor", "attention_factor"},
        {"rope.scaling.yarn_beta_fast", "beta_fast"},
        {"rope.scaling.yarn_beta_slow", "beta_slow"}};
    for (const auto& [from, to] : kOptions) {
      model.copy_positive(from, to);
    }
    if (const auto tenth =
            yarn.sharpens_scores ? keys.find("rope.scaling.yarn_log_multiplier") : std::nullopt) {
      json.key("mscale").number(10 * tenth->as_double());
      json.key("mscale_all_dim").number(10 * tenth->as_double());
    }
    const auto stated = keys.find("rope.scaling.yarn_truncate");
    json.key("truncate").boolean(stated ? stated->as_bool() : yarn.truncates);
  }
  json.end_object();
}

void write_layer_types(Translation& model, const std::vector<std::int64_t>& is_other,
                       std::string_view other) {
  model.json.key("layer_types").begin_array();
  for (const std::int64_t entry : is_other) {
    model.json.string(entry != 0 ? other : "full_attention");
  }
  model.json.end_array();
}

}  // namespace treadle::engine::gguf
