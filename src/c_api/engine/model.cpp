// Loading and describing models.
#include "c_api/engine/handles.h"

using namespace treadle;
using namespace treadle::c_api;

namespace {

ModelOptions model_options(const treadle_model_options* given) {
  const auto options = read_options<treadle_model_options>(given, TREADLE_MODEL_OPTIONS);
  ModelOptions converted{.device = options.device != nullptr ? options.device : "auto",
                         .dtype = options.dtype == TREADLE_DTYPE_AUTO
                                      ? std::nullopt
                                      : std::optional(dtype_of(options.dtype)),
                         .revision = options.revision != nullptr ? options.revision : "",
                         .max_context = options.max_context,
                         .cache_tokens = options.cache_tokens,
                         .max_batch = options.max_batch,
                         .max_step_tokens = options.max_step_tokens,
                         .reuse_prefixes = options.reuse_prefixes != 0,
                         .quantize_group_size = options.quantize_group_size,
                         .batch_invariant = options.batch_invariant != 0,
                         .draft = options.draft != nullptr ? options.draft : "",
                         .max_drafts = options.max_drafts};
  if (options.quantize != TREADLE_WEIGHT_NONE) {
    converted.quantize = weight_format_of(options.quantize);
  }
  if (options.round_activations >= 0) {
    converted.round_activations = options.round_activations != 0;
  }
  if (options.cache_dtype != TREADLE_DTYPE_AUTO) {
    converted.cache_dtype = dtype_of(options.cache_dtype);
  }
  if (options.on_download != nullptr) {
    converted.on_download = [options](std::string_view file, std::uint64_t done,
                                      std::uint64_t total) {
      check_callback(
          options.on_download(std::string(file).c_str(), done, total, options.user_data));
    };
  }
  return converted;
}

treadle_model_info c_info(const ModelInfo& info) {
  static_assert(static_cast<int>(ModelKind::reranker) == TREADLE_MODEL_RERANKER);
  treadle_model_info converted{.kind = static_cast<treadle_model_kind>(info.kind),
                               .dtype = static_cast<treadle_dtype>(info.dtype),
                               .has_chat_template = info.has_chat_template,
                               .layers = info.layers,
                               .hidden_size = info.hidden_size,
                               .mlp_size = info.mlp_size,
                               .heads = info.heads,
                               .kv_heads = info.kv_heads,
                               .head_dim = info.head_dim,
                               .vocabulary_size = info.vocabulary_size,
                               .embedding_size = info.embedding_size,
                               .max_context = info.max_context,
                               .parameters = info.parameters,
                               .weight_bytes = info.weight_bytes,
                               .cache_bytes_per_token = info.cache_bytes_per_token,
                               .weight_bytes_per_step = info.weight_bytes_per_step,
                               .cache_dtype = static_cast<treadle_dtype>(info.cache_dtype),
                               .experts = info.experts,
                               .active_experts = info.active_experts,
                               .expert_bytes = info.expert_bytes};
  info.architecture.copy(converted.architecture, sizeof converted.architecture - 1);
  info.quantization.copy(converted.quantization, sizeof converted.quantization - 1);
  return converted;
}

}  // namespace

treadle_status treadle_model_load(const char* name, const treadle_model_options* options,
                                  treadle_model** model) {
  return create(model, [&] { return Model(given(name, "name"), model_options(options)); });
}

treadle_status treadle_model_with_random_weights(const char* config_json,
                                                 const treadle_model_options* options,
                                                 treadle_model** model) {
  return create(model, [&] {
    return Model::with_random_weights(given(config_json, "config_json"), model_options(options));
  });
}

void treadle_model_free(treadle_model* model) {
  delete model;
}

treadle_status treadle_model_warm_up(treadle_model* model) {
  return guarded([&] { given(model, "model")->value.warm_up(); });
}

treadle_status treadle_model_get_info(const treadle_model* model, treadle_model_info* info) {
  return guarded([&] { write_result(info, c_info(given(model, "model")->value.info())); });
}

treadle_status treadle_model_inspect(const char* name, const treadle_model_options* options,
                                     treadle_model_info* info) {
  return guarded([&] {
    write_result(info, c_info(Model::inspect(given(name, "name"), model_options(options))));
  });
}

size_t treadle_model_embedding_size(const treadle_model* model) {
  return model != nullptr ? model->value.info().embedding_size : 0;
}

treadle_status treadle_model_device(const treadle_model* model, treadle_device** device) {
  return create(device, [&] { return given(model, "model")->value.device(); });
}

treadle_status treadle_model_tokenizer(const treadle_model* model, treadle_tokenizer** tokenizer) {
  return create(tokenizer, [&] { return given(model, "model")->value.tokenizer(); });
}

treadle_status treadle_model_get_stats(const treadle_model* model, treadle_model_stats* stats) {
  return guarded([&] {
    const ModelStats now = given(model, "model")->value.stats();
    write_result(stats, {.running_requests = now.running_requests,
                         .waiting_requests = now.waiting_requests,
                         .cache_tokens = now.cache_tokens,
                         .free_cache_tokens = now.free_cache_tokens,
                         .steps = now.steps,
                         .preemptions = now.preemptions,
                         .recorded_graphs = now.recorded_graphs,
                         .drafted_tokens = now.drafted_tokens,
                         .accepted_tokens = now.accepted_tokens});
  });
}
