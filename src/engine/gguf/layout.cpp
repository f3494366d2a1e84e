// Giving a model's modules their GGUF names, and matching them with a file's tensors.
#include <fmt/ranges.h>

#include <cmath>
#include <cstring>
#include <utility>

#include "core/fail.h"
#include "engine/gguf/architectures.h"
#include "engine/gguf/derived_tensors.h"
#include "engine/gguf/translation.h"
#include "engine/models/architectures.h"

namespace treadle::engine::gguf {
namespace {

using Shape = std::vector<std::int64_t>;

std::span<const std::int64_t> without_leading_ones(std::span<const std::int64_t> shape) {
  while (shape.size() > 1 && shape.front() == 1) {
    shape = shape.subspan(1);
  }
  return shape;
}

/// GGUF names a module by its part in the model, so one walk serves every architecture.
class Matcher {
 public:
  Matcher(const Json& config, ModelFiles& files)
      : files_(files),
        origin_(config.where()),
        model_type_(config.at("model_type").as_string()),
        pairs_rows_(model_type_ == "llama" || model_type_ == "mixtral" ||
                    model_type_.starts_with("granite")),
        layout_{describe_model(config)} {}

  Layout match() && {
    ModelDescription& model = layout_.model;
    model.spellings.clear();
    take_input(model.input);
    for (std::size_t index = 0; index < model.layers.size(); ++index) {
      take_layer(model.layers[index], fmt::format("blk.{}.", index));
    }
    take(model.final_norm, "output_norm");
    take_head(model);
    skip_guessing_blocks();
    for (const auto& [name, tensor] : files_.tensors()) {
      if (!layout_.tensors.contains(name)) {
        fail_unsupported("{}: the tensor {} has no place in the model that the file describes",
                         origin_, name);
      }
    }
    return std::move(layout_);
  }

 private:
  bool has(const std::string& tensor) const { return files_.tensors().contains(tensor); }

  std::int64_t read_key(std::string_view key) const {
    const Json& keys = files_.header().keys;
    return keys.int_or(fmt::format("{}.{}", keys.at("general.architecture").as_string(), key), 0);
  }

  /// Lets the file have tensors that change nothing.
  void skip(const std::string& prefix) {
    for (auto found = files_.tensors().lower_bound(prefix);
         found != files_.tensors().end() && found->first.starts_with(prefix); ++found) {
      layout_.tensors.try_emplace(found->first, TensorUse{found->second.shape, {}});
    }
  }

  void skip_guessing_blocks() {
    for (auto block = std::ssize(layout_.model.layers); block < read_key("block_count"); ++block) {
      skip(fmt::format("blk.{}.", block));
    }
  }

  /// The model knows the vector `stored` as `name`.
  void take_vector(const std::string& name, const std::string& stored, std::int64_t size) {
    expect(stored, {size});
    layout_.derived[name] = [=](const StoredTensors& tensors) { return tensors.at(stored); };
  }

  void expect(const std::string& name, const Shape& shape, PairedRows paired = {}) {
    if (!has(name)) {
      fail_invalid("{} lacks the tensor {}", origin_, name);
    }
    const StoredTensor& tensor = files_.tensors().at(name);
    if (!std::ranges::equal(without_leading_ones(tensor.shape), without_leading_ones(shape))) {
      fail_invalid("{}: the tensor {} has the shape [{}], but the file's keys call for [{}]",
                   origin_, name, fmt::join(tensor.shape, ", "), fmt::join(shape, ", "));
    }
    if (shape.size() == 1) {
      refuse_blocks(name);
    }
    layout_.tensors[name] = {shape, paired};
    if (tensor.blocks) {
      layout_.formats[name.substr(0, name.rfind('.'))] = *tensor.blocks;
    }
  }

  void refuse_blocks(const std::string& name) const {
    if (const auto& blocks = files_.tensors().at(name).blocks) {
      fail_unsupported("{}: the tensor {} is {}, but only a matrix may be quantised", origin_, name,
                       to_string(*blocks));
    }
  }

  void expect_linear(const std::string& name, std::int64_t rows, const LinearDescription& linear,
                     PairedRows paired = {}) {
    expect(name + ".weight", {rows, linear.columns}, paired);
    if (linear.bias) {
      expect(name + ".bias", {rows}, paired);
    }
  }

  void take(LinearDescription& linear, const std::string& name) {
    linear.parts.front().name = name;
    linear.transposed = false;
    expect_linear(name, linear.parts.front().stored_rows, linear);
  }

  /// `parts` have their names without the block's.
  void take_parts(LinearDescription& linear, const std::string& block,
                  std::vector<LinearDescription::Part> parts) {
    linear.parts = std::move(parts);
    for (LinearDescription::Part& part : linear.parts) {
      part.name.insert(0, block);
      expect_linear(part.name, part.rows, linear);
    }
  }

  void take(NormDescription& norm, const std::string& name) {
    if (norm.kind == NormKind::none) {
      return;
    }
    norm.name = name;
    norm.weight_offset = 0;  // The converter has added it.
    expect(name + ".weight", {norm.width});
    if (norm.bias) {
      expect(name + ".bias", {norm.width});
    }
  }

  void take(TableDescription& table, const std::string& name) {
    table.name = name;
    expect(name + ".weight", {table.rows, layout_.model.hidden});
  }

  template <typename Description>
  void take(std::optional<Description>& part, const std::string& name) {
    if (part) {
      take(*part, name);
    }
  }

  void take_input(InputDescription& input) {
    take(input.tokens, "token_embd");
    take(input.token_types, "token_types");
    take(input.positions, "position_embd");
    take(input.norm, "token_embd_norm");
    if (auto& more = input.layer_inputs) {
      more->table.name = "per_layer_token_embd";
      expect(more->table.name + ".weight", {more->table.rows, more->projection.rows()});
      take(more->projection, "per_layer_model_proj");
      take(more->norm, "per_layer_proj_norm");
    }
  }

  void take_head(ModelDescription& model) {
    if (model.tied_embeddings) {
      model.unembedding->parts.front().name = "output";
    } else if (model.unembedding) {
      take(model.unembedding, "output");
    } else if (!model.classifier.empty()) {
      DenseDescription& first = model.classifier.front();
      take(first.linear, "cls");
      take(first.norm, "cls.norm");
      take(model.classifier.back().linear, "cls.output");
      // DistilBERT's files are BERT's without token types.
      if (model_type_ == "bert" && !model.input.token_types) {
        first.activation = Activation::relu;
      }
    } else if (read_key("pooling_type") == kRanking) {
      // A decoder's logits for yes and for no.
      take(model.classifier.emplace_back(LinearDescription{{{"", 2}}, model.hidden}).linear,
           "cls.output");
      model.classifier_pooling = Pooling::last;
      skip("output.weight");
    } else {
      // An embedder may keep the head that it was trained with.
      skip(model_type_ == "modernbert" ? "cls." : "output.weight");
      take_projections(model.hidden);
    }
  }

  void take_projections(std::int64_t width) {
    for (const std::string_view projection : kProjections) {
      const std::string name = fmt::format("{}.weight", projection);
      if (has(name)) {
        const Shape& shape = files_.tensors().at(name).shape;
        const std::int64_t rows = shape.size() > 1 ? shape.front() : 1;
        expect(name, {rows, width});
        width = rows;
      }
    }
  }

  void take_layer(LayerDescription& layer, const std::string& block) {
    const bool is_before = layer.norm_placement == NormPlacement::before;
    take(layer.mixer_norm, block + (is_before ? "attn_norm" : "attn_output_norm"));
    if (layer.mixer.delta_net) {
      take_delta_net(layer.mixer, block);
    } else {
      take_attention(layer.mixer, block);
    }
    take(layer.mixer_result_norm, block + "post_attention_norm");
    const bool is_renamed = model_type_ == "gpt_oss" || model_type_ == "qwen3_next" ||
                            model_type_.starts_with("qwen3_5");
    const char* norm_before = is_renamed ? "post_attention_norm" : "ffn_norm";
    take(layer.feed_forward_norm, block + (is_before ? norm_before : "layer_output_norm"));
    if (layer.feed_forward) {
      take_network(*layer.feed_forward, block,
                   layer.experts && !layer.experts->own_norms ? "_shexp" : "");
    }
    if (layer.experts) {
      take_experts(*layer.experts, block);
    }
    take(layer.feed_forward_result_norm, block + "post_ffw_norm");
    if (auto& third = layer.input_block) {
      take(third->gate, block + "inp_gate");
      take(third->down, block + "proj");
      take(third->norm, block + "post_norm");
    }
    if (!layer.output_scale.empty()) {
      layer.output_scale = block + "layer_output_scale.weight";
      expect(layer.output_scale, {1});
    }
  }

  /// A gate that is half of a tensor is so in the file too. No key tells of biases.
  void take_network(FeedForwardDescription& network, const std::string& block, const char* suffix) {
    const bool is_fused = network.up.parts.front().first_row > 0;
    const std::string gate = block + (is_fused ? "ffn_up" : "ffn_gate") + suffix;
    if (network.gate && has(gate + ".bias") && *suffix == 0) {
      network.gate->bias = network.up.bias = network.down.bias = true;
    }
    take(network.gate, gate);
    take(network.up, block + "ffn_up" + suffix);
    take(network.down, block + "ffn_down" + suffix);
  }

  /// An expert's module is named as its stack, then a dot and more.
  void take_experts(ExpertsDescription& experts, const std::string& block) {
    using enum ExpertsDescription::Role;
    take(experts.router, block + "ffn_gate_inp");
    take(experts.shared_gate, block + "ffn_gate_inp_shexp");
    if (!experts.selection_bias.empty()) {
      experts.selection_bias = block + "exp_probs_b.bias";
      expect(experts.selection_bias, {experts.count});
    }
    if (auto& norms = experts.own_norms) {
      norms->router.name = block + "router_norm";
      take_vector(norms->router.name + ".weight", block + "ffn_gate_inp.scale",
                  norms->router.width);
      take(norms->input, block + "pre_ffw_norm_2");
      take(norms->result, block + "post_ffw_norm_2");
      take(norms->dense_result, block + "post_ffw_norm_1");
    }
    if (!experts.expert_scales.empty()) {
      experts.expert_scales = block + "expert_scales";
      take_vector(experts.expert_scales, block + "ffn_down_exps.scale", experts.count);
    }
    if (const std::string fused = block + "ffn_gate_up_exps"; has(fused + ".weight")) {
      experts.stacks = {{fused, kGate, 2}};
    } else {
      experts.stacks = {{block + "ffn_gate_exps", kGate}, {block + "ffn_up_exps", kUp}};
    }
    experts.stacks.push_back({block + "ffn_down_exps", kDown});
    for (const ExpertsDescription::Stack& stack : experts.stacks) {
      const LinearDescription matrices = experts.matrices(stack.first);
      const std::int64_t rows = stack.roles * matrices.parts.front().rows;
      expect(stack.name + ".weight", {experts.count, rows, matrices.columns});
      if (experts.bias) {
        expect(stack.name + ".bias", {experts.count, rows});
        refuse_blocks(stack.name + ".bias");
      }
      for (int role = 0; role < stack.roles; ++role) {
        experts.names[stack.first + role] = {stack.name + ".", role == 0 ? "" : "_up"};
      }
    }
  }

  /// No key tells of biases, so the tensors do.
  void take_attention(AttentionDescription& mixer, const std::string& block) {
    const auto paired = [&](std::int64_t rows) {
      return pairs_rows_ ? PairedRows{rows, mixer.head_dim} : PairedRows{};
    };
    LinearDescription& qkv = mixer.qkv;
    qkv.transposed = false;
    if (mixer.latent) {
      take_latent(mixer, block);
    } else if (const std::string fused = block + "attn_qkv"; has(fused + ".weight")) {
      qkv.bias = has(fused + ".bias");
      qkv.parts = {{fused, qkv.rows()}};
      expect_linear(fused, qkv.rows(), qkv, paired(mixer.query_width() + mixer.kv_width()));
    } else {
      qkv.bias = has(block + "attn_q.bias");
      if (qkv.parts.size() == 1 && !mixer.pages_of_layer) {
        qkv.parts = {{"", mixer.query_width()}, {"", mixer.kv_width()}, {"", mixer.kv_width()}};
      }
      for (std::size_t index = 0; index < qkv.parts.size(); ++index) {
        LinearDescription::Part& part = qkv.parts[index];
        part.name = block + "attn_" + "qkv"[index];
        expect_linear(part.name, part.rows, qkv, paired(index < 2 ? part.rows : 0));
      }
    }
    if (mixer.pages_of_layer) {
      skip(block + "attn_k");
      skip(block + "attn_v");
    }
    if (!mixer.sinks.empty()) {
      mixer.sinks = block + "attn_sinks.weight";
      expect(mixer.sinks, {mixer.heads});
    }
    take(mixer.q_norm, block + "attn_q_norm");
    take(mixer.k_norm, block + "attn_k_norm");
    mixer.output.bias = has(block + "attn_output.bias");
    take(mixer.output, block + "attn_output");
    if (mixer.rotation) {
      take_divisors(*mixer.rotation, mixer.window.left >= 0);
    }
  }

  void take_latent(AttentionDescription& mixer, const std::string& block) {
    LatentDescription& latent = *mixer.latent;
    take_parts(mixer.qkv, block,
               {{latent.query_norm ? "attn_q_a" : "attn_q", mixer.qkv.parts.front().rows},
                {"attn_kv_a_mqa", mixer.head_dim}});
    take(latent.query_norm, block + "attn_q_a_norm");
    take(latent.query_expansion, block + "attn_q_b");
    take(latent.norm, block + "attn_kv_a_norm");
    const std::string keys = block + "attn_k_b.weight";
    const std::string values = block + "attn_v_b.weight";
    if (has(block + "attn_kv_b.weight")) {
      take(latent.expansion, block + "attn_kv_b");
      skip(keys);
      skip(values);
      return;
    }
    expect(keys, {mixer.heads, latent.rank(), latent.key_dim});
    expect(values, {mixer.heads, latent.value_dim, latent.rank()});
    latent.expansion.parts.front().name = block + "attn_kv_b";
    layout_.derived[block + "attn_kv_b.weight"] = [=](const StoredTensors& tensors) {
      return join_expansion(tensors.load(keys), tensors.load(values));
    };
  }

  void take_delta_net(AttentionDescription& mixer, const std::string& block) {
    DeltaNetDescription& net = *mixer.delta_net;
    net.name = block + "delta_net";
    take_delta_input(mixer.qkv, net, block);
    take(net.norm, block + "ssm_norm");
    take(mixer.output, block + "ssm_out");
    take_vector(net.name + ".dt_bias", block + "ssm_dt.bias", net.value_heads);

    const std::string rates = block + "ssm_a";
    expect(rates, {net.value_heads});
    layout_.derived[net.name + ".A_log"] = [=](const StoredTensors& tensors) {
      return rates_as_logarithms(tensors.load(rates));
    };
    const std::string taps = block + "ssm_conv1d.weight";
    expect(taps, {net.channels(), net.taps});
    refuse_blocks(taps);
    layout_.derived[net.name + ".conv1d.weight"] = [=](const StoredTensors& tensors) {
      StoredTensor tensor = tensors.at(taps);
      tensor.shape.insert(tensor.shape.begin() + 1, 1);
      return tensor;
    };
    // This order reaches the columns of ssm_out, whose blocks cannot be taken apart exactly.
    net.takes_keys_in_turn = model_type_ != "qwen3_next";
  }

  /// Files have had q, k, v, z, b and a in several arrangements.
  void take_delta_input(LinearDescription& input, DeltaNetDescription& net,
                        const std::string& block) {
    const std::int64_t wide_rows = net.channels() + net.value_width();
    if (net.by_key_head && has(block + "ssm_in.weight")) {
      take_parts(input, block, {{"ssm_in", wide_rows}, {"ssm_ba", 2 * net.value_heads}});
      return;
    }
    std::vector<LinearDescription::Part> parts{{"attn_qkv", net.channels()},
                                               {"attn_gate", net.value_width()}};
    if (has(block + "attn_qkv_gate.weight")) {
      parts = {{"attn_qkv_gate", wide_rows}};
    }
    if (net.by_key_head || has(block + "ssm_beta_alpha.weight")) {
      parts.push_back({net.by_key_head ? "ssm_ba" : "ssm_beta_alpha", 2 * net.value_heads});
    } else {
      parts.insert(parts.end(), {{"ssm_beta", net.value_heads}, {"ssm_alpha", net.value_heads}});
    }
    take_parts(input, block, std::move(parts));
    if (std::exchange(net.by_key_head, false)) {
      const std::string name = block + "ssm_ba.weight";
      layout_.derived[name] = [name, groups = net.key_heads](const StoredTensors& tensors) {
        return gather_halves(tensors.load(name), groups);
      };
    }
  }

  /// Llama 3's scaling, LongRoPE and Gemma 4's share of turning pairs are in no key.
  void take_divisors(Rotation& rotation, bool has_window) {
    if (rotation.short_context > 0) {
      divide(rotation.frequencies, "rope_factors_short.weight");
      divide(rotation.long_frequencies, "rope_factors_long.weight");
    } else if (has("rope_freqs.weight") && !(has_window && model_type_ == "gemma4_text")) {
      divide(rotation.frequencies, "rope_freqs.weight");
    }
  }

  void divide(std::vector<float>& frequencies, const std::string& name) {
    expect(name, {std::ssize(frequencies)});
    // Reading may take a request to the hub.
    const auto [entry, is_new] = divisors_.try_emplace(name);
    if (is_new) {
      entry->second = files_.read_tensor(name);
    }
    if (entry->second.size() != frequencies.size() * sizeof(float)) {
      fail_invalid("{}: the tensor {} must be F32", origin_, name);
    }
    for (std::size_t index = 0; index < frequencies.size(); ++index) {
      float divisor = 0;
      std::memcpy(&divisor, &entry->second[index * sizeof(float)], sizeof(float));
      frequencies[index] /= divisor;
      if (!(divisor > 0) || !std::isfinite(frequencies[index])) {
        fail_invalid("{}: the tensor {} has the divisor {}, which gives no rotation", origin_, name,
                     divisor);
      }
    }
  }

  ModelFiles& files_;
  std::string origin_;
  std::string model_type_;
  bool pairs_rows_;
  Layout layout_;
  /// The bytes of each tensor of divisors.
  std::map<std::string, std::string> divisors_;
};

}  // namespace

Layout lay_out(const Json& config, ModelFiles& files) {
  return Matcher(config, files).match();
}

}  // namespace treadle::engine::gguf
