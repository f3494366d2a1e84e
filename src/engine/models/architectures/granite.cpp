// Granite: Llama with four scalars. GraniteMoE has experts too.
#include "engine/models/architectures.h"
#include "engine/models/architectures/llama.h"
#include "engine/models/architectures/mixtures.h"
#include "engine/models/config.h"

namespace treadle::engine {
namespace {

float read_scalar(const Json& config, std::string_view key) {
  return static_cast<float>(read_positive(config, key, 1.0));
}

ModelDescription describe_scaled_llama(const Json& config, bool mlp_bias) {
  const bool bias = config.bool_or("attention_bias", false);
  ModelDescription model = describe_llama_variant(config, {.max_position_embeddings = 2048,
                                                           .qkv_bias = bias,
                                                           .output_bias = bias,
                                                           .mlp_bias = mlp_bias});
  model.input.scale = read_scalar(config, "embedding_multiplier");
  if (model.unembedding) {
    model.unembedding->scale = 1 / read_scalar(config, "logits_scaling");
  }
  for (LayerDescription& layer : model.layers) {
    layer.mixer.scale = read_scalar(config, "attention_multiplier");
    layer.mixer.output.scale = read_scalar(config, "residual_multiplier");
    layer.feed_forward->down.scale = layer.mixer.output.scale;
  }
  return model;
}

}  // namespace

ModelDescription describe_granite(const Json& config) {
  return describe_scaled_llama(config, config.bool_or("mlp_bias", false));
}

ModelDescription describe_granite_moe(const Json& given) {
  const Json config = with_defaults(given, R"({"num_local_experts": 8, "num_experts_per_tok": 2})");
  ModelDescription model = describe_scaled_llama(config, false);
  model.spellings.push_back({".router.layer", ".router"});
  for (std::size_t index = 0; index < model.layers.size(); ++index) {
    LayerDescription& layer = model.layers[index];
    const std::string module = layer_name(index) + "block_sparse_moe.";
    ExpertsDescription& experts =
        layer.experts.emplace(describe_experts(config, layer, module, "intermediate_size"));
    experts.router.parts.front().name = module + "router.layer";
    experts.stacks.insert(experts.stacks.begin(),
                          {{module + "input_linear", ExpertsDescription::kGate, 2},
                           {module + "output_linear", ExpertsDescription::kDown}});
    experts.routing.scale = layer.feed_forward->down.scale;
    layer.feed_forward.reset();
  }
  return model;
}

}  // namespace treadle::engine
