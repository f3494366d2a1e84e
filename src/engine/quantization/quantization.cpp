#include "engine/quantization/quantization.h"

#include <vector>

#include "core/fail.h"
#include "engine/quantization/host_weight.h"

namespace treadle::engine {
namespace {

/// MLX's is the last of the stacks that hold one role alone.
std::string name_mlx_stack(const ExpertsDescription& experts, ExpertsDescription::Role role) {
  std::string name;
  for (const ExpertsDescription::Stack& stack : experts.stacks) {
    if (stack.first == role && stack.roles == 1) {
      name = stack.name;
    }
  }
  return name;
}

std::vector<Module> list_modules(const ModelDescription& model) {
  std::vector<Module> modules;
  const auto add = [&](const std::optional<LinearDescription>& linear, ModuleKind kind,
                       bool is_routed = false, const std::string& stack = {}) {
    for (const LinearDescription::Part& part : linear.value_or(LinearDescription()).parts) {
      if (part.first_row == 0) {
        modules.push_back({part.name, kind, part.stored_rows, linear->columns, is_routed, stack});
      }
    }
  };
  const InputDescription& input = model.input;
  for (const auto& table : {std::optional(input.tokens), input.token_types, input.positions}) {
    if (table) {
      modules.push_back({table->name, ModuleKind::table, table->rows, model.hidden});
    }
  }
  if (const auto& more = input.layer_inputs) {
    modules.push_back(
        {more->table.name, ModuleKind::table, more->table.rows, more->projection.rows()});
    add(more->projection, ModuleKind::layer);
  }
  for (const LayerDescription& layer : model.layers) {
    for (const LinearDescription* product : layer.products()) {
      add(*product, ModuleKind::layer);
    }
    if (const auto& experts = layer.experts) {
      add(experts->router, ModuleKind::router);
      add(experts->shared_gate, ModuleKind::router);
      for (const auto role :
           {ExpertsDescription::kGate, ExpertsDescription::kUp, ExpertsDescription::kDown}) {
        add(experts->matrices(role), ModuleKind::layer, true, name_mlx_stack(*experts, role));
      }
    }
  }
  add(model.unembedding, ModuleKind::head);
  for (const DenseDescription& dense : model.classifier) {
    add(dense.linear, ModuleKind::head);
  }
  return modules;
}

SchemeRule rule_of_options(const ModelOptions& options) {
  const std::int64_t size = options.quantize_group_size;
  if (!options.quantize) {
    if (size != 0) {
      fail_invalid("quantize_group_size is {}, but no format is given to quantize to", size);
    }
    return nullptr;
  }
  if (static_cast<std::size_t>(*options.quantize) >= kWeightFormats.size()) {
    fail_invalid("quantize is {}, which is no WeightFormat", static_cast<int>(*options.quantize));
  }
  const FormatTraits& traits = traits_of(*options.quantize);
  if (traits.is_gguf_only()) {
    fail_invalid("cannot quantise to {}: Treadle reads GGUF's block types, but does not make them",
                 traits.name);
  }
  if (size != 0 &&
      !(traits.is_integer() ? is_integer_group_size(size) : size == traits.group_size)) {
    fail_invalid(
        "{} has no groups of {}; only int4 and int8 have a choice, of 32, 64, 128 or a whole row",
        traits.name, size);
  }
  const Scheme scheme{.format = traits.format,
                      .group_size = size != 0 ? size : traits.group_size,
                      .shift = traits.is_integer() ? GroupShift::zero_point : GroupShift::none};
  return [=](const Module& module) {
    return module.kind == ModuleKind::layer ? std::optional(scheme) : std::nullopt;
  };
}

/// A config names modules as its checkpoint does. That of a multimodal model has a longer prefix.
std::optional<Scheme> find_scheme(const SchemeRule& rule, Module module,
                                  const ModelDescription& model) {
  std::optional<Scheme> found = rule(module);
  if (model.is_multimodal) {
    for (const std::string& name : spell(module.name, model.spellings)) {
      module.name = name;
      const std::optional<Scheme> scheme = rule(module);
      if (scheme && (!found || !scheme->expected)) {
        found = scheme;
      }
    }
  }
  return found;
}

/// As the CPU packs it, which gives each row its own copy of a block's scale. Assumes the usual
/// types of scales, and no padding. GGUF's blocks count as they are in the file.
std::int64_t packed_bytes(const Scheme& scheme, const Module& module) {
  const HostWeight weight(scheme, module.rows, module.columns);
  const FormatTraits& traits = weight.traits();
  if (scheme.in_blocks) {
    return module.rows * (module.columns / traits.block_size()) * traits.gguf.bytes;
  }
  const std::int64_t scale = traits.scale_type     ? size_of(*traits.scale_type)
                             : traits.is_integer() ? 2
                                                   : 4;
  const std::int64_t shift = scheme.shift == GroupShift::offset       ? scale
                             : scheme.shift == GroupShift::zero_point ? 1
                                                                      : 0;
  return module.rows * ceil_div(module.columns * traits.code_bits, 8) +
         module.rows * weight.groups() * (scale + shift) +
         (traits.has_global_scale ? 4 * module.rows : 0) +
         (scheme.reordered ? 4 * module.columns : 0);
}

}  // namespace

Quantization::Quantization(const ModelDescription& model, const SchemeRule& stored,
                           const ModelOptions& options)
    : round_activations_(options.round_activations) {
  const SchemeRule asked = rule_of_options(options);
  if (stored && asked) {
    fail_invalid("the checkpoint is already quantised, so it cannot be quantised to {}",
                 to_string(*options.quantize));
  }
  const SchemeRule& rule = stored ? stored : asked;
  if (!rule) {
    return;
  }
  for (const Module& module : list_modules(model)) {
    const std::optional<Scheme> scheme = find_scheme(rule, module, model);
    if (!scheme) {
      continue;
    }
    const FormatTraits& traits = traits_of(scheme->format);
    if (traits.partial_groups || module.columns % traits.group_size == 0) {
      schemes_.emplace(module.name, *scheme);
    } else if (scheme->expected) {
      fail_unsupported("{} has {} inputs, but {} needs a multiple of {}", module.name,
                       module.columns, traits.name, traits.group_size);
    }
  }
}

const Scheme* Quantization::find(const std::string& module) const {
  const auto found = schemes_.find(module);
  return found == schemes_.end() ? nullptr : &found->second;
}

const Scheme* Quantization::find_expected(const std::string& module) const {
  const Scheme* scheme = find(module);
  return scheme != nullptr && scheme->expected ? scheme : nullptr;
}

void Quantization::predict(const ModelDescription& model, DType dense, ModelInfo& info) const {
  // Gates and ups of which only one is quantised (see Linear), and the expansions of latents.
  std::set<std::string> widened;
  for (const LayerDescription& layer : model.layers) {
    if (layer.mixer.latent) {
      widened.insert(layer.mixer.latent->expansion.parts.front().name);
    }
    if (layer.feed_forward && layer.feed_forward->gate) {
      const auto& gate = layer.feed_forward->gate;
      const std::string& up = layer.feed_forward->up.parts.front().name;
      if (!find_expected(gate->parts.front().name) != !find_expected(up)) {
        widened.insert({up, gate->parts.front().name});
      }
    }
  }
  const bool shares_table =
      model.tied_embeddings &&
      (find_expected(model.input.tokens.name) || !find_expected(model.unembedding->parts[0].name));
  std::set<WeightFormat> formats;
  std::int64_t table_bytes = 0;
  info.weight_bytes = model.parameters() * size_of(dense);
  for (const Module& module : list_modules(model)) {
    const std::int64_t elements = module.rows * module.columns;
    std::int64_t bytes = elements * size_of(dense);
    // parameters() leaves out a tied head and a classifier.
    const bool is_counted =
        module.kind != ModuleKind::head || (model.unembedding && !model.tied_embeddings);
    if (!is_counted && (shares_table || !model.unembedding)) {
      continue;
    }
    info.weight_bytes -= is_counted ? bytes : 0;
    if (widened.contains(module.name)) {
      bytes = elements * size_of(info.dtype);
    } else if (const Scheme* scheme = find_expected(module.name)) {
      bytes = packed_bytes(*scheme, module);
      formats.insert(scheme->format);
    }
    info.weight_bytes += bytes;
    info.expert_bytes += module.is_routed ? bytes : 0;
    const bool is_shared = shares_table && module.name == model.input.tokens.name;
    table_bytes += module.kind == ModuleKind::table && !is_shared ? bytes : 0;
  }
  info.weight_bytes_per_step = info.weight_bytes - table_bytes - idle_expert_bytes(info);
  info.quantization = join_formats(formats);
}

std::int64_t idle_expert_bytes(const ModelInfo& info) {
  return info.experts == 0
             ? 0
             : info.expert_bytes / info.experts * (info.experts - info.active_experts);
}

std::string join_formats(const std::set<WeightFormat>& formats) {
  std::string text;
  for (const WeightFormat format : formats) {
    text.append(text.empty() ? "" : "+").append(to_string(format));
  }
  return text;
}

}  // namespace treadle::engine
