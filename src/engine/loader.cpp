#include "engine/loader.h"

#include <algorithm>
#include <utility>

#include "core/fail.h"
#include "engine/checkpoint/checkpoint.h"
#include "engine/embedding/embedder.h"
#include "engine/generation/cache.h"
#include "engine/generation/generator.h"
#include "engine/models/architectures.h"
#include "engine/models/config.h"
#include "engine/models/stored_layouts.h"
#include "engine/support/warning.h"

namespace treadle::engine {
namespace {

std::unique_ptr<Checkpoint> open_checkpoint(const std::string& name, const ModelOptions& options) {
  ProgressCallback progress;
  if (options.on_download) {
    progress = [&options](const DownloadProgress& state) {
      options.on_download(state.file, state.done_bytes, state.total_bytes);
      return true;
    };
  }
  return Checkpoint::open(ModelSource(name, options.revision, std::move(progress)));
}

/// All that a model's small files say about it, and how it is to run.
struct Blueprint {
  Blueprint(const Json& config, ModelDescription model, const SchemeRule& rule,
            const ModelOptions& options)
      : architecture(config.at("model_type").as_string()),
        device(Device::open(options.device)),
        profile(Profile::choose(device.info(), options)),
        description(std::move(model)),
        quantization(description, rule, options),
        max_context(std::min(description.max_context,
                             options.max_context > 0 ? options.max_context : kMaxPositions)) {
    quantization.check_device(device);
  }

  Blueprint(Checkpoint& checkpoint, const ModelOptions& options)
      : Blueprint{checkpoint.config(), checkpoint.describe(), checkpoint.scheme_rule(), options} {
    // Only the CPU has f32 activations that nobody asked for.
    if (checkpoint.wants_narrow_cache() && profile.dtype == DType::f32 && !options.dtype) {
      profile.cache_dtype = options.cache_dtype.value_or(DType::f16);
    }
    if (!generates()) {
      pipeline = Pipeline::read(checkpoint, description);
      max_context = std::min(pipeline.max_tokens, max_context);
      pipeline.max_tokens = max_context;
    }
  }

  bool generates() const { return description.unembedding.has_value(); }

  /// For weights of the type `stored`.
  ModelInfo info(DType stored) const {
    const LayerDescription& layer = *std::ranges::find_if(
        description.layers, [](const auto& each) { return !each.mixer.delta_net; });
    const ExpertsDescription* experts = description.first_experts();
    const bool needs_range = description.overflows_f16 && stored == DType::f32;
    ModelInfo info{.architecture = architecture,
                   .dtype = profile.activation_type(needs_range ? DType::bf16 : stored),
                   .layers = std::ssize(description.layers),
                   .hidden_size = description.hidden,
                   .mlp_size = experts ? experts->width : layer.feed_forward->up.rows(),
                   .heads = layer.mixer.heads,
                   .kv_heads = layer.mixer.kv_heads,
                   .head_dim = layer.mixer.head_dim,
                   .vocabulary_size = description.input.tokens.rows,
                   .max_context = max_context,
                   .parameters = description.parameters(),
                   .experts = experts ? experts->count : 0,
                   .active_experts = experts ? experts->top_k : 0};
    quantization.predict(description, weight_type(stored, info.dtype), info);
    if (generates()) {
      info.cache_dtype = profile.cache_type(info.dtype);
      info.cache_bytes_per_token = cache_bytes_per_token(description, info.cache_dtype);
    } else if (description.classifier.empty()) {
      info.kind = ModelKind::embedder;
      info.embedding_size = pipeline.width;
    } else {
      info.kind = ModelKind::reranker;
    }
    return info;
  }

  void check_fits(const std::string& name, DType stored) const {
    const ModelInfo sizes = info(stored);
    const std::int64_t free_bytes = device.free_memory_bytes();
    if (sizes.weight_bytes > free_bytes) {
      fail(ErrorCode::out_of_memory,
           "{} needs {:.2f} GB for its {} parameters, but {} has {:.2f} GB free; use a smaller "
           "model or another device",
           name, 1e-9 * static_cast<double>(sizes.weight_bytes), sizes.parameters,
           device.info().name, 1e-9 * static_cast<double>(free_bytes));
    }
  }

  std::string architecture;
  Device device;
  Profile profile;
  ModelDescription description;
  Quantization quantization;
  std::int64_t max_context;
  /// Unless the model generates.
  Pipeline pipeline;
};

void start_generator(const Blueprint& blueprint, Weights& weights, GenerationConfig generation,
                     const ModelOptions& options, LoadedModel& model) {
  weights.set_batch_invariant(blueprint.profile.batch_invariant);
  model.generator = std::make_shared<Generator>(
      Decoder(blueprint.description, weights, model.info.cache_dtype), std::move(generation),
      model.tokenizer, blueprint.profile, options);
  model.info.max_context = model.generator->max_context();
  weights.describe(model.info);
  model.info.has_chat_template = model.chat_template.has_value();
}

void start_embedder(const Blueprint& blueprint, Weights& weights, Checkpoint& checkpoint,
                    LoadedModel& model) {
  weights.set_batch_invariant(blueprint.profile.batch_invariant);
  Backbone backbone(blueprint.description, weights);
  PoolingHead head(blueprint.description.hidden, !blueprint.pipeline.pools_prompt,
                   weights.batch_invariant());
  for (const DenseDescription& dense : blueprint.description.classifier) {
    head.add_layer(dense, weights);
  }
  weights.finish();
  weights.describe(model.info);
  for (const Pipeline::Dense& dense : blueprint.pipeline.dense) {
    const auto own =
        Weights::from_checkpoint(checkpoint.tensors(dense.folder), {}, model.device, DType::f32);
    own->set_batch_invariant(weights.batch_invariant());
    head.add_layer(dense.layer, *own);
    own->finish();
    model.info.weight_bytes += own->bytes();
    model.info.weight_bytes_per_step += own->bytes();
  }
  std::optional<PairTemplate> pair_template;
  if (blueprint.pipeline.judges) {
    std::optional<ChatTemplate> chat_template = checkpoint.find_chat_template();
    if (!chat_template) {
      fail_invalid("{} needs a chat template to put its pairs in", checkpoint.name());
    }
    pair_template.emplace(*std::move(chat_template), *model.tokenizer,
                          blueprint.pipeline.opens_answer);
  }
  model.embedder =
      std::make_shared<Embedder>(std::move(backbone), std::move(head), blueprint.pipeline,
                                 *model.tokenizer, blueprint.profile, std::move(pair_template));
}

}  // namespace

LoadedModel load_model(const std::string& name, const ModelOptions& options) {
  const std::unique_ptr<Checkpoint> checkpoint = open_checkpoint(name, options);
  const Blueprint blueprint(*checkpoint, options);
  // The config may be wrong about the weights' type, so this first check assumes the smallest.
  blueprint.check_fits(name, DType::bf16);

  if (blueprint.description.is_multimodal) {
    warn({}, fmt::format("{} is a multimodal model, and runs on text alone", name));
  }

  LoadedModel model{.name = name, .device = blueprint.device};
  GenerationConfig generation;
  if (blueprint.generates()) {
    // It can work on token ids alone.
    model.tokenizer = checkpoint->find_tokenizer();
    model.chat_template = checkpoint->find_chat_template();
    generation = GenerationConfig::read(*checkpoint, model.tokenizer);
  } else {
    model.tokenizer = checkpoint->require_tokenizer(blueprint.pipeline.lowercase);
  }

  const StoredTensors tensors = checkpoint->tensors({});
  const DType stored = main_type(tensors);
  blueprint.check_fits(name, stored);
  model.info = blueprint.info(stored);
  const auto weights = Weights::from_checkpoint(as_described(tensors, blueprint.description),
                                                blueprint.description.spellings, model.device,
                                                model.info.dtype, blueprint.quantization);
  if (blueprint.generates()) {
    start_generator(blueprint, *weights, std::move(generation), options, model);
  } else {
    start_embedder(blueprint, *weights, *checkpoint, model);
  }
  checkpoint->finish();
  return model;
}

LoadedModel make_random_model(std::string_view config_json, const ModelOptions& options) {
  const Json config = Json::parse(config_json, "config.json");
  const auto find_nothing = [](std::string_view) { return std::optional<Json>(); };
  ModelDescription description = describe_model(config);
  if (description.first_experts() != nullptr) {
    // Random layers make all tokens' states alike, and so their experts. With embeddings that
    // outweigh the layers, tokens choose evenly.
    description.input.scale = 1024;
  }
  const Blueprint blueprint{config, std::move(description), read_scheme_rule(config, find_nothing),
                            options};
  if (!blueprint.generates()) {
    fail_unsupported("random weights are for decoders, but the config is an encoder's");
  }
  const DType stored = read_stored_type(config);
  LoadedModel model{.name = "the model with random weights",
                    .device = blueprint.device,
                    .info = blueprint.info(stored)};
  blueprint.check_fits(model.name, stored);
  const auto weights =
      Weights::random(model.device, stored, model.info.dtype, blueprint.quantization);
  start_generator(blueprint, *weights, {}, options, model);
  return model;
}

ModelInfo inspect_model(const std::string& name, const ModelOptions& options) {
  const std::unique_ptr<Checkpoint> checkpoint = open_checkpoint(name, options);
  const Blueprint blueprint(*checkpoint, options);
  ModelInfo info = blueprint.info(read_stored_type(checkpoint->config()));
  info.has_chat_template = blueprint.generates() && checkpoint->find_chat_template();
  return info;
}

}  // namespace treadle::engine
