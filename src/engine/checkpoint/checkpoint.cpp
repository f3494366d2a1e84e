#include "engine/checkpoint/checkpoint.h"

#include <utility>

#include "core/fail.h"
#include "engine/embedding/modules.h"
#include "engine/gguf/gguf_checkpoint.h"
#include "engine/models/architectures.h"
#include "engine/support/files.h"
#include "engine/tokenizer/load.h"

namespace treadle::engine {
namespace {

Json read_config(ModelSource& source) {
  std::optional<Json> config = source.find_json("config.json");
  if (!config) {
    source.suggest_gguf_files("config.json");
    source.fail_missing("config.json");
  }
  return *std::move(config);
}

class FolderCheckpoint final : public Checkpoint {
 public:
  explicit FolderCheckpoint(ModelSource source)
      : Checkpoint(std::move(source)), config_(read_config(this->source())) {
    refuse_other_files();
  }

  const Json& config() const override { return config_; }

  ModelDescription describe() override {
    ModelDescription model = describe_model(config_);
    // An embedder or a reranker that was made of a decoder may still claim to be a causal LM.
    if (const auto path =
            model.unembedding ? source().find_alternative("modules.json") : std::nullopt) {
      replace_unembedding(*this, load_json(*path), model);
    }
    return model;
  }

  SchemeRule scheme_rule() override {
    // config.json usually stands in for these files: if nobody can tell, they count as absent.
    return read_scheme_rule(config_, [this](std::string_view file) {
      const std::optional<std::string> path = source().find_alternative(file);
      return path ? std::optional(load_json(*path)) : std::nullopt;
    });
  }

  std::optional<Json> find_settings(std::string_view file) override {
    return source().find_json(file);
  }

  std::optional<Tokenizer> find_tokenizer() override {
    CheckpointTokenizer loaded = load_tokenizer(source(), config_);
    named_tokens_ = std::move(loaded.named_tokens);
    return std::move(loaded.tokenizer);
  }

  Tokenizer require_tokenizer(bool lowercase) override {
    source().require("tokenizer.json");
    CheckpointTokenizer loaded = load_tokenizer(source(), config_, lowercase);
    named_tokens_ = std::move(loaded.named_tokens);
    return std::move(loaded.tokenizer).value();
  }

  std::optional<ChatTemplate> find_chat_template() override {
    return ChatTemplate::load(source(), named_tokens_);
  }

  StoredTensors tensors(std::string_view folder) override {
    return StoredTensors::open(source(), folder);
  }

 private:
  void refuse_other_files() {
    if (const auto files = config_.find("configuration_files")) {
      fail_unsupported("{}: a config for each version of transformers is not supported",
                       files->where());
    }
    if (const auto file = config_.find("transformers_weights");
        file && file->as_string() != "model.safetensors" &&
        (file->as_string() != "model.safetensors.index.json" ||
         source().contains("model.safetensors"))) {
      fail_unsupported("{}: weights under another name, {}, are not supported", file->where(),
                       file->dump());
    }
    // Merging an adapter may leave its config behind, which does nothing without its weights.
    if (source().contains("adapter_config.json") &&
        (source().contains("adapter_model.safetensors") ||
         source().contains("adapter_model.bin"))) {
      fail_unsupported(
          "{} has an adapter_config.json, and adapters are not supported; merge it into the "
          "weights, for example with PEFT's merge_and_unload",
          name());
    }
  }

  Json config_;
  NamedTokens named_tokens_;
};

}  // namespace

std::unique_ptr<Checkpoint> Checkpoint::open(ModelSource source) {
  if (source.names_gguf()) {
    return open_gguf_checkpoint(std::move(source));
  }
  return std::make_unique<FolderCheckpoint>(std::move(source));
}

Json Checkpoint::require_settings(std::string_view file) {
  std::optional<Json> settings = find_settings(file);
  if (!settings) {
    source_.fail_missing(file);
  }
  return *std::move(settings);
}

}  // namespace treadle::engine
