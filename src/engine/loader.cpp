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
                             options.max_context > 0 ? options.max_context : kMaxPositions)) {}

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
    // The tensors that a quantised checkpoint leaves in f16 say nothing of its activations.
    const bool needs_range =
        description.overflows_f16 && (stored == DType::f32 || !quantization.empty());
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

/// A model's checkpoint, as far as it is read before its weights are fetched.
struct OpenModel {
  OpenModel(const std::string& name, const ModelOptions& options)
      : name(name), checkpoint(open_checkpoint(name, options)), blueprint(*checkpoint, options) {
    // The config may be wrong about the weights' type, so this first check assumes the smallest.
    blueprint.check_fits(name, DType::bf16);
  }

  /// Sets `info` by the weights' type.
  std::unique_ptr<Weights> read_weights(ModelInfo& info) const {
    const StoredTensors tensors = checkpoint->tensors({});
    const DType stored = main_type(tensors);
    blueprint.check_fits(name, stored);
    info = blueprint.info(stored);
    return Weights::from_checkpoint(as_described(tensors, blueprint.description),
                                    blueprint.description.spellings, blueprint.device, info.dtype,
                                    blueprint.quantization);
  }

  std::string name;
  std::unique_ptr<Checkpoint> checkpoint;
  Blueprint blueprint;
};

Blueprint random_blueprint(const Json& config, const ModelOptions& options) {
  const auto find_nothing = [](std::string_view) { return std::optional<Json>(); };
  ModelDescription description = describe_model(config);
  if (!description.unembedding) {
    fail_unsupported("random weights are for decoders, but the config is an encoder's");
  }
  if (description.first_experts() != nullptr) {
    // Random layers make all tokens' states alike, and so their experts. With embeddings that
    // outweigh the layers, tokens choose evenly.
    description.input.scale = 1024;
  }
  return {config, std::move(description), read_scheme_rule(config, find_nothing), options};
}

std::unique_ptr<Weights> random_weights(const Json& config, const Blueprint& blueprint,
                                        const std::string& name, ModelInfo& info) {
  const DType stored = read_stored_type(config);
  blueprint.check_fits(name, stored);
  info = blueprint.info(stored);
  return Weights::random(blueprint.device, stored, info.dtype, blueprint.quantization);
}

/// With tokenizers, the models' tables may differ in their rows of padding.
void check_same_vocabulary(const std::string& name, const Blueprint& draft,
                           const std::optional<Tokenizer>& draft_tokenizer, const Blueprint& model,
                           const std::optional<Tokenizer>& tokenizer) {
  const bool spells = draft_tokenizer && tokenizer;
  const std::int64_t draft_size =
      spells ? draft_tokenizer->vocabulary_size() : draft.description.input.tokens.rows;
  const std::int64_t size =
      spells ? tokenizer->vocabulary_size() : model.description.input.tokens.rows;
  if (draft_size != size) {
    fail_invalid("the draft model {} has another vocabulary: {} tokens, where the model has {}",
                 name, draft_size, size);
  }
  for (std::int32_t id = 0; spells && id < size; ++id) {
    if (draft_tokenizer->id_to_token(id) != tokenizer->id_to_token(id)) {
      fail_invalid("the draft model {} has another vocabulary: its token {} is {:?}, not {:?}",
                   name, id, draft_tokenizer->id_to_token(id).value_or(""),
                   tokenizer->id_to_token(id).value_or(""));
    }
  }
}

struct DraftModel {
  Decoder decoder;
  ModelInfo info;
};

/// The small model that `options` name, if they do. Only one with random weights may have a config.
std::optional<DraftModel> load_draft_model(const Blueprint& model,
                                           const std::optional<Tokenizer>& tokenizer,
                                           const ModelOptions& options, bool may_be_config) {
  if (options.draft.empty() || options.draft == "lookup") {
    return std::nullopt;
  }
  const ModelOptions own{.device = model.device.info().name,
                         .dtype = options.dtype,
                         .on_download = options.on_download,
                         .cache_dtype = options.cache_dtype};
  const auto build = [](const Blueprint& blueprint, Weights& weights, ModelInfo& info) {
    Decoder decoder(blueprint.description, weights, info.cache_dtype);
    weights.describe(info);
    return DraftModel{std::move(decoder), info};
  };
  ModelInfo info;
  if (may_be_config && options.draft.starts_with('{')) {
    const std::string name = "with random weights";
    const Json config = Json::parse(options.draft, "the draft's config.json");
    const Blueprint blueprint = random_blueprint(config, own);
    check_same_vocabulary(name, blueprint, {}, model, {});
    return build(blueprint, *random_weights(config, blueprint, "the draft model " + name, info),
                 info);
  }
  const OpenModel opened(options.draft, own);
  if (!opened.blueprint.generates()) {
    fail_invalid("the draft model {} cannot generate: it is a {} model", opened.name,
                 opened.blueprint.architecture);
  }
  check_same_vocabulary(opened.name, opened.blueprint, opened.checkpoint->find_tokenizer(), model,
                        tokenizer);
  DraftModel draft = build(opened.blueprint, *opened.read_weights(info), info);
  opened.checkpoint->finish();
  return draft;
}

void start_generator(const Blueprint& blueprint, Weights& weights, GenerationConfig generation,
                     std::optional<DraftModel> draft, const ModelOptions& options,
                     LoadedModel& model) {
  weights.set_batch_invariant(blueprint.profile.batch_invariant);
  Decoder decoder(blueprint.description, weights, model.info.cache_dtype);
  weights.describe(model.info);
  DraftSource drafts{
      .costs = DraftCosts::of(model.info, draft ? &draft->info : nullptr, blueprint.profile)};
  if (draft) {
    const auto own_bytes = static_cast<double>(draft->info.cache_bytes_per_token);
    drafts.cache_part =
        own_bytes / (own_bytes + static_cast<double>(model.info.cache_bytes_per_token));
    decoder.mapped_bytes = draft->decoder.mapped_bytes += decoder.mapped_bytes;
    drafts.decoder.emplace(std::move(draft->decoder));
  }
  model.generator =
      std::make_shared<Generator>(std::move(decoder), std::move(generation), model.tokenizer,
                                  blueprint.profile, options, std::move(drafts));
  model.info.max_context = model.generator->max_context();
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
  const OpenModel opened(name, options);
  const std::unique_ptr<Checkpoint>& checkpoint = opened.checkpoint;
  const Blueprint& blueprint = opened.blueprint;
  if (blueprint.description.is_multimodal) {
    warn({}, fmt::format("{} is a multimodal model, and runs on text alone", name));
  }

  LoadedModel model{.name = name, .device = blueprint.device};
  GenerationConfig generation;
  std::optional<DraftModel> draft;
  if (blueprint.generates()) {
    // It can work on token ids alone.
    model.tokenizer = checkpoint->find_tokenizer();
    model.chat_template = checkpoint->find_chat_template();
    generation = GenerationConfig::read(*checkpoint, model.tokenizer);
    draft = load_draft_model(blueprint, model.tokenizer, options, false);
  } else {
    model.tokenizer = checkpoint->require_tokenizer(blueprint.pipeline.lowercase);
  }

  const auto weights = opened.read_weights(model.info);
  if (blueprint.generates()) {
    start_generator(blueprint, *weights, std::move(generation), std::move(draft), options, model);
  } else {
    start_embedder(blueprint, *weights, *checkpoint, model);
  }
  checkpoint->finish();
  return model;
}

LoadedModel make_random_model(std::string_view config_json, const ModelOptions& options) {
  const Json config = Json::parse(config_json, "config.json");
  const Blueprint blueprint = random_blueprint(config, options);
  LoadedModel model{.name = "the model with random weights", .device = blueprint.device};
  std::optional<DraftModel> draft = load_draft_model(blueprint, {}, options, true);
  const auto weights = random_weights(config, blueprint, model.name, model.info);
  start_generator(blueprint, *weights, {}, std::move(draft), options, model);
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
