#include "engine/gguf/gguf_checkpoint.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/fail.h"
#include "engine/gguf/architectures.h"
#include "engine/gguf/derived_tensors.h"
#include "engine/gguf/vocabulary.h"
#include "engine/models/config.h"
#include "engine/support/warning.h"

namespace treadle::engine {
namespace {

/// sentence-transformers' files for a decoder that reranks.
constexpr std::pair<std::string_view, std::string_view> kJudgeSettings[] = {
    {"modules.json", R"([{"type": "Transformer"}, {"type": "LogitScore"}])"},
    {"config_sentence_transformers.json", R"({"model_type": "CrossEncoder"})"},
    {"sentence_bert_config.json", R"({"modality_config": {"message": {}}})"}};

/// From a reranker's text with {query} and {document} in it, to a template for PairTemplate.
std::string translate_pair_template(std::string_view text) {
  std::string source =
      "{% if messages | length > 2 %}{{ raise_exception('a GGUF reranker takes no prompt: its "
      "instruction is a part of its template') }}{% endif %}";
  while (!text.empty()) {
    const std::size_t place = std::min(text.find("{query}"), text.find("{document}"));
    source += fmt::format("{{{{ {} }}}}", JsonWriter().string(text.substr(0, place)).text());
    if (place == std::string_view::npos) {
      break;
    }
    source += fmt::format("{{{{ messages[{}].content }}}}", text[place + 1] == 'q' ? 0 : 1);
    text.remove_prefix(text.find('}', place) + 1);
  }
  return source;
}

void write_sampling(const Json& keys, JsonWriter& json) {
  const auto find = [&](std::string_view name) {
    return keys.find(fmt::format("general.sampling.{}", name));
  };
  constexpr std::pair<const char*, const char*> kFilters[] = {
      {"temp", "temperature"}, {"top_k", "top_k"}, {"top_p", "top_p"}, {"min_p", "min_p"}};
  bool samples = false;
  for (const auto& [from, to] : kFilters) {
    if (const auto value = find(from)) {
      json.key(to).number(value->as_double());
      samples = true;
    }
  }
  json.key("do_sample").boolean(samples);

  const auto refuse_unless = [&](std::string_view name, double neutral) {
    if (const auto value = find(name); value && value->as_double() != neutral) {
      fail_unsupported("{}: {} is not supported", value->where(), value->dump());
    }
  };
  refuse_unless("mirostat", 0);
  refuse_unless("xtc_probability", 0);
  if (const auto penalty = find("penalty_repeat"); penalty && penalty->as_double() != 1) {
    refuse_unless("penalty_last_n", -1);
    json.key("repetition_penalty").number(penalty->as_double());
  }
}

class GgufCheckpoint final : public Checkpoint {
 public:
  explicit GgufCheckpoint(ModelSource source)
      : Checkpoint(std::move(source)),
        files_(this->source(), this->source().choose_gguf_file()),
        config_(gguf::translate_config(files_)),
        layout_(gguf::lay_out(config_, files_)) {}

  const Json& config() const override { return config_; }
  ModelDescription describe() override { return layout_.model; }

  bool wants_narrow_cache() const override { return true; }

  SchemeRule scheme_rule() override {
    if (layout_.formats.empty()) {
      return nullptr;
    }
    return [formats = layout_.formats](const Module& module) -> std::optional<Scheme> {
      // An expert has the format of its stack.
      const auto found = formats.find(
          module.is_routed ? module.name.substr(0, module.name.rfind('.')) : module.name);
      if (found == formats.end()) {
        return std::nullopt;
      }
      return Scheme{.format = found->second, .in_blocks = true};
    };
  }

  std::optional<Json> find_settings(std::string_view file) override {
    const bool embeds = !layout_.model.unembedding && layout_.model.classifier.empty();
    if (file == "generation_config.json") {
      return Json::parse(generation_settings(), keys().where());
    }
    if (file == "modules.json" && embeds) {
      return Json::parse(embedder_modules(), keys().where());
    }
    for (const auto& [name, text] : kJudgeSettings) {
      if (file == name && judges()) {
        return Json::parse(text, keys().where());
      }
    }
    for (const std::string_view name : gguf::kProjections) {
      if (file == fmt::format("{}/config.json", name)) {
        return Json::parse(
            fmt::format(
                R"({{"out_features": {}, "bias": false, "activation_function": "Identity"}})",
                layout_.tensors.at(fmt::format("{}.weight", name)).shape.front()),
            keys().where());
      }
    }
    if (file == "pooling/config.json") {
      return Json::parse(fmt::format(R"({{"pooling_mode": "{}"}})", pooling()), keys().where());
    }
    return std::nullopt;
  }

  std::optional<Tokenizer> find_tokenizer() override {
    const auto vocabulary = gguf::Vocabulary::read(files_.header());
    if (!vocabulary) {
      return std::nullopt;
    }
    named_tokens_ = vocabulary->named_tokens();
    return vocabulary->make_tokenizer();
  }

  Tokenizer require_tokenizer(bool /*lowercase*/) override {
    std::optional<Tokenizer> tokenizer = find_tokenizer();
    if (!tokenizer) {
      keys().reject("holds no tokenizer");
    }
    return *std::move(tokenizer);
  }

  std::optional<ChatTemplate> find_chat_template() override {
    if (judges()) {
      const Json text = keys().at("tokenizer.chat_template.rerank");
      return ChatTemplate(translate_pair_template(text.as_string()), text.where());
    }
    return ChatTemplate::from_texts(keys().find("tokenizer.chat_template"),
                                    keys().find("tokenizer.chat_template.tool_use"), named_tokens_);
  }

  /// A `folder` is one of kProjections.
  StoredTensors tensors(std::string_view folder) override {
    const StoredTensors stored = map_tensors();
    std::vector<StoredTensor> tensors;
    if (!folder.empty()) {
      tensors.push_back(gguf::widen(stored.load(fmt::format("{}.weight", folder))));
      tensors.back().name = "linear.weight";
      return {name(), std::move(tensors)};
    }
    std::ranges::copy_if(
        stored.tensors(), std::back_inserter(tensors),
        [&](const StoredTensor& tensor) { return !layout_.derived.contains(tensor.name); });
    for (const auto& [derived_name, derive] : layout_.derived) {
      tensors.emplace_back(derive(stored)).name = derived_name;
    }
    return {name(), std::move(tensors)};
  }

 private:
  const Json& keys() const { return files_.header().keys; }
  bool judges() const { return layout_.model.classifier_pooling == Pooling::last; }

  StoredTensors map_tensors() {
    std::vector<StoredTensor> tensors = files_.map_tensors();
    for (StoredTensor& tensor : tensors) {
      // The header may have been read before the file was downloaded.
      const auto known = files_.tensors().find(tensor.name);
      if (known == files_.tensors().end() || known->second.shape != tensor.shape ||
          known->second.blocks != tensor.blocks) {
        keys().reject("is not the file whose header the hub sent before; try again");
      }
      const gguf::TensorUse& use = layout_.tensors.at(tensor.name);
      tensor.shape = use.shape;
      tensor.paired = use.paired;
    }
    return {name(), std::move(tensors)};
  }

  /// A file does not say whether its vectors are normalised. llama.cpp normalises them all.
  std::string embedder_modules() const {
    std::string dense;
    for (const std::string_view projection : gguf::kProjections) {
      if (layout_.tensors.contains(fmt::format("{}.weight", projection))) {
        dense += fmt::format(R"({{"type": "Dense", "path": "{}"}},)", projection);
      }
    }
    if (dense.empty() && keys().at("general.architecture").as_string() == "gemma-embedding") {
      warn({},
           fmt::format("{} was converted without EmbeddingGemma's dense modules, so its vectors "
                       "are not those of the published model",
                       name()));
    }
    return R"([{"type": "Transformer"}, {"type": "Pooling", "path": "pooling"},)" + dense +
           R"({"type": "Normalize"}])";
  }

  std::string generation_settings() const {
    JsonWriter json;
    write_sampling(keys(), json.begin_object());
    json.key("eos_token_id").begin_array();
    if (const auto vocabulary = gguf::Vocabulary::read(files_.header())) {
      for (const std::int32_t id : vocabulary->end_tokens()) {
        json.integer(id);
      }
    }
    json.end_array().key("suppress_tokens").begin_array();
    if (const auto* ids = files_.header().find_array("tokenizer.ggml.suppress_tokens")) {
      for (const double id : ids->numbers()) {
        json.number(id);
      }
    }
    return json.end_array().end_object().text();
  }

  /// A file that asks for no pooling gets the mean, as a folder does.
  std::string_view pooling() const {
    constexpr std::string_view kModes[] = {"mean", "mean", "cls", "lasttoken"};
    const auto type =
        keys().find(fmt::format("{}.pooling_type", keys().at("general.architecture").as_string()));
    return kModes[type ? type->as_int(0, std::ssize(kModes) - 1) : 0];
  }

  gguf::ModelFiles files_;
  Json config_;
  gguf::Layout layout_;
  NamedTokens named_tokens_;
};

}  // namespace

std::unique_ptr<Checkpoint> open_gguf_checkpoint(ModelSource source) {
  return std::make_unique<GgufCheckpoint>(std::move(source));
}

}  // namespace treadle::engine
