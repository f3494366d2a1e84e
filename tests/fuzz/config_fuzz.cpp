// The input is one JSON text, read as each of a model's configuration files. It is either refused,
// or gives settings that a model can be built from.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <string>

#include "engine/checkpoint/checkpoint.h"
#include "engine/embedding/pipeline.h"
#include "engine/generation/generation_config.h"
#include "engine/models/architectures.h"
#include "engine/quantization/quantization.h"
#include "fuzz/fuzzing.h"
#include "text/utf8.h"

namespace treadle::engine {
namespace {

using fuzz::require;

/// A model whose files for sentence-transformers all have the same contents, but for the list of
/// modules.
class ModelFolder {
 public:
  ModelFolder() {
    std::filesystem::create_directories(path_ / "module");
    for (const char* name :
         {"config.json", "sentence_bert_config.json", "config_sentence_transformers.json",
          "tokenizer_config.json", "module/config.json"}) {
      std::filesystem::create_symlink(settings.path(), path_ / name);
    }
    std::filesystem::create_symlink(modules.path(), path_ / "modules.json");
  }
  ~ModelFolder() { std::filesystem::remove_all(path_); }

  std::string path() const { return path_; }

  fuzz::ScratchFile settings;
  fuzz::ScratchFile modules;

 private:
  std::filesystem::path path_ = settings.path() + ".model";
};

void check_writer(const Json& json) {
  const std::string text = json.dump();
  require(valid_utf8_size(text) == text.size() && text.find('\n') == std::string::npos);
  // Only the first writing may respell a number, such as -0.0.
  const std::string again = Json::parse(text, "written").dump();
  require(Json::parse(again, "written").dump() == again);
}

void check_layer(const LayerDescription& layer) {
  const AttentionDescription& mixer = layer.mixer;
  require(mixer.delta_net || (mixer.head_dim > 0 && mixer.heads % mixer.kv_heads == 0));
  require(std::isfinite(layer.mixer_norm.epsilon));
  if (mixer.rotation) {
    const std::vector<float>& frequencies = mixer.rotation->frequencies;
    require(mixer.rotation->dim() <= mixer.head_dim && std::isfinite(mixer.rotation->scale));
    require(std::ranges::all_of(frequencies, [](float each) { return std::isfinite(each); }));
  }
}

void check_pipeline(const Json& json, const ModelDescription& model) {
  static ModelFolder folder;
  folder.settings.assign(json.dump());
  folder.modules.assign(json.at("modules").dump());
  const Pipeline pipeline = Pipeline::read(*Checkpoint::open(ModelSource(folder.path())), model);
  require(pipeline.max_tokens > 0 && pipeline.max_tokens <= model.max_context);
  require(pipeline.width > 0);
}

void check_quantization(const Json& json, const ModelDescription& model) {
  const SchemeRule rule =
      read_scheme_rule(json, [&](std::string_view file) { return json.find(file); });
  ModelInfo info;
  Quantization(model, rule, {}).predict(model, DType::bf16, info);
  require(0 < info.weight_bytes_per_step && info.weight_bytes_per_step <= info.weight_bytes);
}

void check_generation(const Json& json) {
  GenerationConfig config;
  config.read_settings(json);
  constexpr std::int64_t kVocabulary = 100;
  const Sampling sampling = config.sampling({}, 3, kVocabulary);
  for (const TokenBias& entry : sampling.bias_after(3)) {
    require(entry.token >= 0 && entry.token < kVocabulary && !std::isnan(entry.value));
  }
  require(std::isfinite(sampling.temperature) && sampling.temperature >= 0 && sampling.top_k >= 0);
  require(sampling.top_p >= 0 && sampling.top_p <= 1 && sampling.min_p >= 0 && sampling.min_p <= 1);
}

void check(const Json& json) {
  check_writer(json);
  fuzz::succeeds([&] { check_generation(json); });
  fuzz::succeeds([&] {
    const ModelDescription model = describe_model(json);
    require(model.parameters() > 0 && model.max_context > 0);
    std::ranges::for_each(model.layers, check_layer);
    check_quantization(json, model);
    if (!model.unembedding) {
      check_pipeline(json, model);
    }
  });
}

}  // namespace
}  // namespace treadle::engine

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using treadle::Json;
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  Json json;
  if (!treadle::fuzz::succeeds([&] { json = Json::parse(text, "config.json"); })) {
    return -1;  // Keeps it out of the corpus. The safetensors target explores broken JSON.
  }
  treadle::engine::check(json);
  return 0;
}
