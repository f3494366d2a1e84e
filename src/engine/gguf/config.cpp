// Each architecture's keys as a config.json.
#include <algorithm>

#include "core/fail.h"
#include "engine/gguf/architectures.h"
#include "engine/gguf/translation.h"

namespace treadle::engine::gguf {
namespace {

/// All but the heads, their rotation and their window. A file with a pooling has no head.
void translate_decoder(Translation& model, std::string_view model_type, bool is_causal = true) {
  translate_sizes(model);
  model.json.key("rms_norm_eps").number(model.keys.positive("attention.layer_norm_rms_epsilon"));
  model.json.key("tie_word_embeddings").boolean(!model.has_tensor("output.weight"));
  model.json.key("model_type").string(model_type);
  model.keys.expect("attention.causal", is_causal ? 1 : 0);
  const auto pooling = model.keys.find("pooling_type");
  if (pooling && pooling->as_int(kNoPooling, kRanking) != kNoPooling) {
    model.json.key("architectures").begin_array().string("Model").end_array();
  }
}

/// Gives the size of a head.
double translate_heads(Translation& model) {
  model.copy_size("attention.head_count_kv", "num_key_value_heads", kMaxHeads, model.heads);
  const std::int64_t usual = model.keys.size("embedding_length", kMaxWidth) / model.heads;
  const auto head_dim =
      static_cast<double>(model.copy_size("attention.key_length", "head_dim", kMaxWidth, usual));
  model.keys.expect("attention.value_length", head_dim);
  return head_dim;
}

void translate_llama_variant(Translation& model, std::string_view model_type) {
  translate_decoder(model, model_type);
  model.keys.expect("rope.dimension_count", translate_heads(model));
  model.keys.expect("attention.sliding_window", 0);
  translate_rope(model);
}

void translate_partial_rotation(Translation& model, double head_dim) {
  const auto most = static_cast<std::int64_t>(head_dim);
  const auto dim = static_cast<double>(model.keys.size("rope.dimension_count", most, most));
  // The share is multiplied out again, and rounded down.
  model.json.key("partial_rotary_factor").number(std::min((dim + 0.5) / head_dim, 1.0));
}

/// 0 stands for none. Gives whether there is one.
bool translate_window(Translation& model, std::string_view to, std::int64_t fallback = 0) {
  const auto stated = model.keys.find("attention.sliding_window");
  const std::int64_t window = stated ? stated->as_int(0, kMaxPositions) : fallback;
  if (window > 0) {
    model.json.key(to).integer(window);
  } else {
    model.json.key(to).null();
  }
  return window > 0;
}

/// Writes which layers have the window, and gives 1 for each of those. Unless the file lists them,
/// they are all but the last, or the first, of each period.
std::vector<std::int64_t> translate_sliding_layers(Translation& model, std::int64_t usual_period,
                                                   bool starts_full = false) {
  constexpr std::string_view kKey = "attention.sliding_window_pattern";
  std::vector<std::int64_t> slides;
  if (model.keys.is_list(kKey)) {
    slides = model.keys.list(kKey, model.layers);
  } else {
    const std::int64_t period = model.keys.size(kKey, kMaxLayers, usual_period);
    for (std::int64_t index = 0; index < model.layers; ++index) {
      slides.push_back(index % period != (starts_full ? 0 : period - 1) ? 1 : 0);
    }
  }
  write_layer_types(model, slides, "sliding_attention");
  return slides;
}

void expect_no_experts(Translation& model) {
  model.keys.expect("expert_count", 0);
  model.keys.expect("expert_used_count", 0);
}

bool has_experts(Translation& model) {
  const auto count = model.keys.find("expert_count");
  return count && count->as_int() != 0;
}

void translate_experts(Translation& model) {
  model.copy_size("expert_count", "num_local_experts", kMaxWidth);
  model.copy_size("expert_used_count", "num_experts_per_tok", kMaxWidth);
  model.keys.expect("expert_group_count", 0);
  model.keys.expect("expert_group_used_count", 0);
}

void translate_mixture(Translation& model, std::string_view model_type) {
  translate_llama_variant(model, model_type);
  translate_experts(model);
}

/// Older files lack the keys for these widths, so the tensors give them.
void translate_width(Translation& model, std::string_view from, std::string_view to,
                     std::string_view down) {
  const auto found = model.files.tensors().find(down);
  const bool is_known = found != model.files.tensors().end() && !found->second.shape.empty();
  model.copy_size(from, to, kMaxWidth,
                  is_known ? std::optional(found->second.shape.back()) : std::nullopt);
}

void translate_shared_and_routed(Translation& model) {
  translate_experts(model);
  translate_width(model, "expert_feed_forward_length", "moe_intermediate_size",
                  "blk.0.ffn_down_exps.weight");
  translate_width(model, "expert_shared_feed_forward_length", "shared_expert_intermediate_size",
                  "blk.0.ffn_down_shexp.weight");
}

void translate_qwen2_moe(Translation& model) {
  translate_llama_variant(model, "qwen2_moe");
  translate_shared_and_routed(model);
}

void translate_qwen3_moe(Translation& model) {
  translate_mixture(model, "qwen3_moe");
  translate_width(model, "expert_feed_forward_length", "moe_intermediate_size",
                  "blk.0.ffn_down_exps.weight");
  model.json.key("norm_topk_prob").boolean(true);
}

void translate_gpt_oss(Translation& model) {
  translate_decoder(model, "gpt_oss");
  model.keys.expect("rope.dimension_count", translate_heads(model));
  translate_rope(model, {.truncates = false});
  model.copy_size("attention.sliding_window", "sliding_window", kMaxPositions);
  translate_experts(model);
  translate_width(model, "expert_feed_forward_length", "intermediate_size",
                  "blk.0.ffn_down_exps.weight");
  // A file without a scaling has none, unlike a config without one.
  model.json.key("rope_parameters").begin_object().end_object();
}

void translate_granite_scalars(Translation& model) {
  // For Granite this key says whether there is any rotation.
  model.keys.expect("rope.scaling.finetuned", 1);
  model.keys.expect("expert_shared_feed_forward_length", 0);
  model.json.key("attention_multiplier").number(model.keys.positive("attention.scale"));
  model.json.key("embedding_multiplier").number(model.keys.positive("embedding_scale", 1.0));
  model.json.key("residual_multiplier").number(model.keys.positive("residual_scale", 1.0));
  model.json.key("logits_scaling").number(model.keys.positive("logit_scale", 1.0));
}

void translate_granite(Translation& model) {
  translate_llama_variant(model, "granite");
  expect_no_experts(model);
  translate_granite_scalars(model);
}

void translate_granite_moe(Translation& model) {
  translate_mixture(model, "granitemoe");
  translate_granite_scalars(model);
}

void translate_llama(Translation& model) {
  if (has_experts(model)) {
    translate_mixture(model, "mixtral");
    return;
  }
  translate_llama_variant(model, "llama");
  expect_no_experts(model);
}

void translate_qwen2(Translation& model) {
  translate_llama_variant(model, "qwen2");
  expect_no_experts(model);
}

void translate_qwen3(Translation& model) {
  translate_llama_variant(model, "qwen3");
  model.keys.find("classifier.output_labels");
  expect_no_experts(model);
}

void translate_hybrid(Translation& model, std::string_view model_type) {
  Keys& keys = model.keys;
  translate_decoder(model, model_type);
  translate_partial_rotation(model, translate_heads(model));
  translate_rope(model);
  keys.find("rope.dimension_sections");  // A text has the same position in each.
  model.copy_size("ssm.conv_kernel", "linear_conv_kernel_dim", kMaxWidth);
  model.copy_size("ssm.state_size", "linear_key_head_dim", kMaxWidth);
  model.copy_size("ssm.group_count", "linear_num_key_heads", kMaxHeads);
  const std::int64_t heads =
      model.copy_size("ssm.time_step_rank", "linear_num_value_heads", kMaxHeads);
  model.json.key("linear_value_head_dim").integer(keys.size("ssm.inner_size", kMaxWidth) / heads);
  model.copy_size("full_attention_interval", "full_attention_interval", kMaxLayers, 4);
  if (keys.find("attention.recurrent_layers")) {
    write_layer_types(model, keys.list("attention.recurrent_layers", model.layers),
                      "linear_attention");
  }
}

void translate_qwen3_next(Translation& model) {
  translate_hybrid(model, "qwen3_next");
  translate_shared_and_routed(model);
}

void translate_qwen3_5(Translation& model) {
  translate_hybrid(model, "qwen3_5_text");
  expect_no_experts(model);
}

void translate_qwen3_5_moe(Translation& model) {
  translate_hybrid(model, "qwen3_5_moe_text");
  translate_shared_and_routed(model);
}

/// No key holds the scale of the scores. It follows from the head's size, but in the model of 27B,
/// which is known by its `layers_of_27b`.
void translate_gemma_attention(Translation& model, std::int64_t layers_of_27b) {
  const double head_dim = translate_heads(model);
  const std::int64_t share = model.keys.size("embedding_length", kMaxWidth) / model.heads;
  model.keys.expect("rope.dimension_count", head_dim);
  model.json.key("query_pre_attn_scalar")
      .number(model.layers == layers_of_27b ? static_cast<double>(share) : head_dim);
  model.copy_positive("final_logit_softcapping", "final_logit_softcapping");
  translate_rope(model);
}

void translate_gemma2(Translation& model) {
  translate_decoder(model, "gemma2");
  translate_gemma_attention(model, 46);
  model.copy_positive("attn_logit_softcapping", "attn_logit_softcapping");
  translate_window(model, "sliding_window", 4096);
  translate_sliding_layers(model, 2);
}

void translate_gemma3_variant(Translation& model, bool is_causal) {
  translate_decoder(model, "gemma3_text", is_causal);
  translate_gemma_attention(model, is_causal ? 62 : 0);
  model.copy_positive("rope.freq_base_swa", "rope_local_base_freq");
  translate_sliding_layers(model, translate_window(model, "sliding_window") ? 6 : 1);
}

void translate_gemma3(Translation& model) {
  translate_gemma3_variant(model, true);
}

void translate_embedding_gemma(Translation& model) {
  translate_gemma3_variant(model, false);
  model.json.key("use_bidirectional_attention").boolean(true);
  // The tensors give these.
  for (const char* key :
       {"dense_2_feat_in", "dense_2_feat_out", "dense_3_feat_in", "dense_3_feat_out"}) {
    model.keys.find(key);
  }
}

/// Its heads differ between the layers that slide and the others.
void translate_gemma4_heads(Translation& model, const std::vector<std::int64_t>& slides) {
  Keys& keys = model.keys;
  const auto read_head_dim = [&](const std::string& suffix) {
    const std::int64_t size = keys.size("attention.key_length" + suffix, kMaxWidth);
    keys.expect("attention.value_length" + suffix, static_cast<double>(size));
    keys.expect("rope.dimension_count" + suffix, static_cast<double>(size));
    return size;
  };
  constexpr std::string_view kHeads = "attention.head_count_kv";
  const std::vector<std::int64_t> kv_heads =
      keys.is_list(kHeads) ? keys.list(kHeads, model.layers)
                           : std::vector(slides.size(), keys.size(kHeads, kMaxHeads, model.heads));
  const std::int64_t full_dim = read_head_dim("");
  const std::int64_t sliding_dim = read_head_dim("_swa");
  model.json.key("head_dim").integer(sliding_dim).key("per_layer_config").begin_object();
  for (std::size_t index = 0; index < slides.size(); ++index) {
    model.json.key(std::to_string(index)).begin_object();
    model.json.key("head_dim").integer(slides[index] != 0 ? sliding_dim : full_dim);
    model.json.key("num_key_value_heads").integer(kv_heads[index]).end_object();
  }
  model.json.end_object();
  const std::string full = fmt::format("blk.{}.", std::ranges::find(slides, 0) - slides.begin());
  model.json.key("attention_k_eq_v")
      .boolean(model.has_tensor(full + "attn_k.weight") &&
               !model.has_tensor(full + "attn_v.weight"));
}

void translate_gemma4(Translation& model) {
  Keys& keys = model.keys;
  JsonWriter& json = model.json;
  translate_decoder(model, "gemma4_text");
  model.copy_size("attention.sliding_window", "sliding_window", kMaxPositions);
  const std::vector<std::int64_t> slides = translate_sliding_layers(model, 6);
  if (slides.back() != 0) {
    fail_unsupported("{}: a window in the last layer is not supported",
                     model.files.header().keys.where());
  }
  translate_gemma4_heads(model, slides);
  // rope_freqs.weight says which pairs of a full layer turn.
  model.rows_of("rope_freqs.weight");
  json.key("rope_parameters").begin_object().key("full_attention").begin_object();
  json.key("rope_theta").number(keys.positive("rope.freq_base")).end_object();
  json.key("sliding_attention").begin_object();
  model.copy_positive("rope.freq_base_swa", "rope_theta");
  json.end_object().end_object();
  model.copy_positive("final_logit_softcapping", "final_logit_softcapping");

  const auto copy_count = [&](std::string_view from, std::string_view to) {
    const auto count = keys.find(from);
    json.key(to).integer(count ? count->as_int(0, kMaxWidth) : 0);
  };
  copy_count("attention.shared_kv_layers", "num_kv_shared_layers");
  copy_count("embedding_length_per_layer_input", "hidden_size_per_layer_input");
  json.key("vocab_size_per_layer_input").integer(model.rows_of("token_embd.weight"));
  if (keys.is_list("feed_forward_length")) {
    const std::vector<std::int64_t> widths = keys.list("feed_forward_length", model.layers);
    json.key("use_double_wide_mlp").boolean(widths.back() != widths.front());
  }
  if (has_experts(model)) {
    json.key("enable_moe_block").boolean(true);
    translate_experts(model);
    model.copy_size("expert_feed_forward_length", "moe_intermediate_size", kMaxWidth);
  } else {
    expect_no_experts(model);
    keys.find("expert_feed_forward_length");
  }
}

void translate_latent_attention(Translation& model) {
  Keys& keys = model.keys;
  // Newer files count the cache's one head in these three, and older ones the expanded heads.
  const bool is_newer = keys.find("attention.key_length_mla").has_value();
  const std::string suffix = is_newer ? "_mla" : "";
  for (const char* key :
       {"attention.head_count_kv", "attention.key_length", "attention.value_length"}) {
    keys.find(key);
  }
  const std::int64_t rotated =
      model.copy_size("rope.dimension_count", "qk_rope_head_dim", kMaxWidth);
  model.json.key("qk_nope_head_dim")
      .integer(keys.size("attention.key_length" + suffix, kMaxWidth) - rotated);
  model.copy_size("attention.value_length" + suffix, "v_head_dim", kMaxWidth);
  model.copy_size("attention.kv_lora_rank", "kv_lora_rank", kMaxWidth);
  if (const auto rank = keys.find("attention.q_lora_rank"); rank && rank->as_int() != 0) {
    model.json.key("q_lora_rank").value(*rank);
  } else {
    model.json.key("q_lora_rank").null();
  }
  translate_rope(model, {.sharpens_scores = true});
}

/// DeepSeek-V2 has the same name, and is known by its softmax.
void translate_deepseek(Translation& model) {
  constexpr std::int64_t kSigmoid = 2;
  Keys& keys = model.keys;
  JsonWriter& json = model.json;
  translate_decoder(model, "deepseek_v3");
  translate_latent_attention(model);
  if (const auto gating = keys.find("expert_gating_func");
      !gating || gating->as_int() != kSigmoid) {
    fail_unsupported(
        "{}: deepseek2.expert_gating_func must be {}, for DeepSeek-V3's sigmoid; DeepSeek-V2's "
        "routing is not supported",
        model.files.header().keys.where(), kSigmoid);
  }
  model.copy_size("expert_count", "num_local_experts", kMaxWidth);
  model.copy_size("expert_used_count", "num_experts_per_tok", kMaxWidth);
  model.copy_size("expert_feed_forward_length", "moe_intermediate_size", kMaxWidth);
  model.copy_size("expert_group_count", "n_group", kMaxWidth, 1);
  model.copy_size("expert_group_used_count", "topk_group", kMaxWidth, 1);
  json.key("routed_scaling_factor").number(keys.positive("expert_weights_scale", 1.0));
  const auto renormalizes = keys.find("expert_weights_norm");
  json.key("norm_topk_prob").boolean(renormalizes && renormalizes->as_bool());
  const auto dense = keys.find("leading_dense_block_count");
  json.key("first_k_dense_replace").integer(dense ? dense->as_int(0, kMaxLayers) : 0);
  if (const auto shared = keys.find("expert_shared_count")) {
    json.key("n_shared_experts").value(*shared);
  }
}

void translate_phi3(Translation& model) {
  translate_decoder(model, "phi3");
  translate_partial_rotation(model, translate_heads(model));
  translate_window(model, "sliding_window");
  if (!model.has_tensor("rope_factors_long.weight")) {
    translate_rope(model);
    return;
  }
  JsonWriter& json = model.json;
  json.key("rope_theta").number(model.keys.positive("rope.freq_base", 10000.0));
  model.copy_size("rope.scaling.original_context_length", "original_max_position_embeddings",
                  kMaxPositions);
  json.key("rope_scaling").begin_object().key("rope_type").string("longrope");
  json.key("attention_factor").number(model.keys.positive("rope.scaling.attn_factor", 1.0));
  // The layout divides by the tensors' factors.
  const std::int64_t pairs = model.keys.size("rope.dimension_count", kMaxHeads) / 2;
  for (const char* key : {"short_factor", "long_factor"}) {
    json.key(key).begin_array();
    for (std::int64_t pair = 0; pair < pairs; ++pair) {
      json.integer(1);
    }
    json.end_array();
  }
  json.end_object();
}

/// For a model with layer norms, whose heads share out its hidden size.
void translate_plain_heads(Translation& model, std::string_view model_type, bool is_causal) {
  Keys& keys = model.keys;
  const auto head_dim = static_cast<double>(translate_sizes(model));
  expect_no_experts(model);
  keys.expect("attention.head_count_kv", static_cast<double>(model.heads));
  keys.expect("attention.key_length", head_dim);
  keys.expect("attention.value_length", head_dim);
  keys.expect("attention.causal", is_causal ? 1 : 0);
  model.json.key("model_type").string(model_type);
}

void translate_gpt2(Translation& model) {
  translate_plain_heads(model, "gpt2", true);
  model.copy_size("feed_forward_length", "n_inner", kMaxWidth);
  model.json.key("layer_norm_epsilon").number(model.keys.positive("attention.layer_norm_epsilon"));
  model.json.key("tie_word_embeddings").boolean(!model.has_tensor("output.weight"));
}

void translate_encoder(Translation& model, std::string_view model_type) {
  translate_plain_heads(model, model_type, false);
  model.keys.find("pooling_type");  // For the pipeline.
  model.keys.find("classifier.output_labels");
  const bool has_types = model.has_tensor("token_types.weight");
  model.json.key("type_vocab_size").integer(has_types ? model.rows_of("token_types.weight") : 0);
  if (!model.has_tensor("cls.output.weight")) {
    return;
  }
  if (!model.has_tensor("cls.weight")) {
    fail_unsupported(
        "{} lacks the tensor cls.weight: the converter drops the pooler of BERT's rerankers, and "
        "without it the scores would be wrong; use the model's safetensors",
        model.files.header().keys.where());
  }
  model.json.key("architectures").begin_array().string("ForSequenceClassification").end_array();
  model.json.key("num_labels").integer(model.rows_of("cls.output.weight"));
}

/// DistilBERT too, and RoBERTa and XLM-R, whose tables of positions the converter cuts to start at
/// 0.
void translate_bert(Translation& model) {
  translate_encoder(model, "bert");
  model.json.key("layer_norm_eps").number(model.keys.positive("attention.layer_norm_epsilon"));
}

void translate_nomic_bert(Translation& model) {
  translate_encoder(model, "nomic_bert");
  model.json.key("layer_norm_eps").number(model.keys.positive("attention.layer_norm_epsilon"));
  translate_rope(model);
}

void translate_modernbert(Translation& model) {
  Keys& keys = model.keys;
  JsonWriter& json = model.json;
  translate_encoder(model, "modernbert");
  // The converter takes the config's norm_eps, which is the one that counts, for an RMS norm's.
  model.copy_positive("attention.layer_norm_epsilon", "norm_eps");
  model.copy_positive("attention.layer_norm_rms_epsilon", "norm_eps");
  translate_rope(model);
  json.key("global_rope_theta").number(keys.positive("rope.freq_base", 10000.0));
  model.copy_positive("rope.freq_base_swa", "local_rope_theta");
  translate_sliding_layers(model, translate_window(model, "local_attention") ? 3 : 1, true);
  for (const auto& [from, to] : {std::pair("hidden_activation", "hidden_activation"),
                                 {"classifier.activation", "classifier_activation"}}) {
    if (const auto name = keys.find(from)) {
      json.key(to).value(*name);
    }
  }
  const auto pooling = keys.find("classifier.pooling_type");
  const bool takes_first = pooling && pooling->as_int(kMeanPooling, kFirstPooling) == kFirstPooling;
  json.key("classifier_pooling").string(takes_first ? "cls" : "mean");
  json.key("norm_bias").boolean(model.has_tensor("output_norm.bias"));
  json.key("mlp_bias").boolean(model.has_tensor("blk.0.ffn_up.bias"));
  json.key("classifier_bias").boolean(model.has_tensor("cls.bias"));
}

/// By general.architecture.
constexpr std::pair<std::string_view, void (*)(Translation&)> kArchitectures[] = {
    {"llama", translate_llama},
    {"qwen2", translate_qwen2},
    {"qwen3", translate_qwen3},
    {"qwen2moe", translate_qwen2_moe},
    {"qwen3moe", translate_qwen3_moe},
    {"granite", translate_granite},
    {"granitemoe", translate_granite_moe},
    {"gpt-oss", translate_gpt_oss},
    {"qwen3next", translate_qwen3_next},
    {"qwen35", translate_qwen3_5},
    {"qwen35moe", translate_qwen3_5_moe},
    {"gemma2", translate_gemma2},
    {"gemma3", translate_gemma3},
    {"gemma4", translate_gemma4},
    {"deepseek2", translate_deepseek},
    {"phi3", translate_phi3},
    {"gpt2", translate_gpt2},
    {"bert", translate_bert},
    {"modern-bert", translate_modernbert},
    {"nomic-bert", translate_nomic_bert},
    {"gemma-embedding", translate_embedding_gemma},
};

}  // namespace

Json translate_config(const ModelFiles& files) {
  const Json& keys = files.header().keys;
  const Json architecture = keys.at("general.architecture");
  std::string known;
  for (const auto& [name, translate] : kArchitectures) {
    if (name == architecture.as_string()) {
      expect_string(keys, "general.type", "model");
      Translation model{files, Keys(files.header(), name)};
      model.json.begin_object();
      translate(model);
      model.keys.refuse_unused();
      return Json::parse(model.json.end_object().text(), keys.where());
    }
    known.append(known.empty() ? "" : ", ").append(name);
  }
  fail_unsupported("{}: the architecture {} is not supported; from GGUF files Treadle runs {}",
                   architecture.where(), architecture.dump(), known);
}

}  // namespace treadle::engine::gguf
