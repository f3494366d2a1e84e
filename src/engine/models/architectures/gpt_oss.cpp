// gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a
// clamped activation.
#include "engine/models/architectures.h"
#include "engine/models/architectures/llama.h"
#include "engine/models/architectures/mixtures.h"
#include "engine/models/config.h"

namespace treadle::engine {

ModelDescription describe_gpt_oss(const Json& given) {
  Json config = with_defaults(with_aliases(given, {{"num_local_experts", "num_experts"}}), R"({
      "max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 64,
      "rms_norm_eps": 1e-5, "sliding_window": 128, "num_local_experts": 128,
      "num_experts_per_tok": 4, "rope_theta": 150000})");
  // A null takes this default too.
  if (!config.find("rope_parameters")) {
    config = with_overrides(config, R"({"rope_parameters": {
        "rope_type": "yarn", "factor": 32, "truncate": false,
        "original_max_position_embeddings": 4096}})");
  }
  const bool bias = read_flag(config, "attention_bias", true);
  ModelDescription model = describe_llama_variant(config, {.qkv_bias = bias, .output_bias = bias});
  model.overflows_f16 = true;
  for (std::size_t index = 0; index < model.layers.size(); ++index) {
    LayerDescription& layer = model.layers[index];
    const std::string name = layer_name(index);
    layer.mixer.sinks = name + "self_attn.sinks";
    if (!has_full_attention(config, index, index % 2 == 1)) {
      layer.mixer.window = read_window(config);
    }
    ExpertsDescription& experts =
        layer.experts.emplace(describe_experts(config, layer, name + "mlp.", "intermediate_size"));
    experts.router = {{{name + "mlp.router", experts.count}}, model.hidden, true};
    experts.stacks = {{name + "mlp.experts.gate_up_proj", ExpertsDescription::kGate, 2, true, true},
                      {name + "mlp.experts.down_proj", ExpertsDescription::kDown, 1, false, true},
                      {name + "mlp.experts.gate_proj", ExpertsDescription::kGate},
                      {name + "mlp.experts.up_proj", ExpertsDescription::kUp}};
    experts.bias = true;
    experts.options = {
        .limit = static_cast<float>(read_positive(config, "swiglu_limit", 7.0)),
        .swish_beta = static_cast<float>(read_positive(config, "swiglu_alpha", 1.702)),
        .up_offset = 1.0F};
    layer.feed_forward.reset();
  }
  return model;
}

}  // namespace treadle::engine
