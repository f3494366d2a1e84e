#include "engine/quantization/methods.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <utility>
#include <vector>

#include "core/fail.h"
#include "engine/quantization/module_set.h"
#include "engine/quantization/packings.h"

namespace treadle::engine {
namespace {

/// A method's keys. Some tools write them both into config.json and into a file of their own.
struct Settings {
  /// The first of `keys` that is given. Where the files differ on a plain value, it is refused.
  std::optional<Json> find(std::initializer_list<std::string_view> keys) const {
    for (const std::string_view key : keys) {
      const auto usual = main.find(key);
      const auto own = beside ? beside->find(key) : std::nullopt;
      if (usual && own && !own->is_object() && !own->is_array() && usual->dump() != own->dump()) {
        usual->reject(fmt::format("is {}, but {} is {}", usual->dump(), own->where(), own->dump()));
      }
      // config.json sorts the keys of objects, whose order may count.
      if (usual || own) {
        return own ? own : usual;
      }
    }
    return std::nullopt;
  }

  Json at(std::initializer_list<std::string_view> keys) const {
    const auto found = find(keys);
    return found ? *found : main.at(*keys.begin());
  }

  bool flag(std::string_view key, bool fallback) const {
    const auto found = find({key});
    return found ? found->as_bool() : fallback;
  }

  /// Refuses any of these keys that holds more than false or an empty list or object.
  void refuse(std::initializer_list<std::string_view> keys) const {
    for (const std::string_view key : keys) {
      const auto value = find({key});
      const std::string text = value ? value->dump() : "false";
      if (text != "false" && text != "[]" && text != "{}") {
        fail_unsupported("{} is not supported", value->where());
      }
    }
  }

  Json main;
  std::optional<Json> beside{};
};

[[noreturn]] void fail_choice(const Json& value, std::string_view supported) {
  fail_unsupported("{}: {} is not supported, only {}", value.where(), value.dump(), supported);
}

/// Which of `names` the value is, in either case. If it is not given, the first.
std::string_view read_choice(const std::optional<Json>& value,
                             std::initializer_list<std::string_view> names) {
  const auto is_same = [](unsigned char left, unsigned char right) {
    return std::tolower(left) == std::tolower(right);
  };
  for (const std::string_view name : names) {
    if (!value || std::ranges::equal(value->as_string(), name, is_same)) {
      return name;
    }
  }
  fail_choice(*value, fmt::format("{}", fmt::join(names.begin(), names.end(), ", ")));
}

WeightFormat read_integer_format(const Json& bits) {
  if (bits.as_int() != 4 && bits.as_int() != 8) {
    fail_choice(bits, "4 or 8 bits");
  }
  return bits.as_int() == 4 ? WeightFormat::int4 : WeightFormat::int8;
}

std::int64_t read_group_size(const std::optional<Json>& value) {
  const std::int64_t size = value ? value->as_int() : 128;
  if (!is_integer_group_size(size)) {
    fail_choice(*value, "groups of 32, 64, 128 or a whole row");
  }
  return size;
}

void expect_integer(const std::optional<Json>& value, std::int64_t expected) {
  if (value && value->as_int() != expected) {
    fail_choice(*value, fmt::to_string(expected));
  }
}

Scheme read_fp8_blocks(const Json& sizes) {
  if (sizes.size() != 2 || sizes.at(std::size_t{0}).as_int() != 128 ||
      sizes.at(1).as_int() != 128) {
    fail_choice(sizes, "blocks of [128, 128]");
  }
  return {.format = WeightFormat::fp8_block, .packing = unpack_fp8};
}

GroupShift zero_points_unless(bool symmetric) {
  return symmetric ? GroupShift::none : GroupShift::zero_point;
}

/// One scheme for the products of the layers, except those that the config lists.
SchemeRule uniform_rule(const Scheme& scheme, const Settings& settings) {
  ModuleSet excluded;
  excluded.add(settings.find({"modules_to_not_convert"}));
  excluded.add(settings.find({"ignored_layers"}));
  return [=](const Module& module) -> std::optional<Scheme> {
    Scheme own = scheme;
    own.expected = module.kind == ModuleKind::layer && !excluded.contains(module.name);
    return module.kind == ModuleKind::table ? std::nullopt : std::optional(own);
  };
}

SchemeRule read_awq(const Settings& settings) {
  expect_integer(settings.find({"bits", "w_bit"}), 4);
  for (const std::string_view key : {"version", "format", "checkpoint_format"}) {
    read_choice(settings.find({key}), {"gemm"});
  }
  if (const auto backend = settings.find({"backend"});
      backend && backend->as_string() == "llm-awq") {
    fail_choice(*backend, "AutoAWQ's packing");
  }
  read_choice(settings.find({"pack_dtype"}), {"int32"});
  settings.refuse({"dynamic", "rotation", "adapter"});
  return uniform_rule({.format = WeightFormat::int4,
                       .group_size = read_group_size(settings.find({"group_size", "q_group_size"})),
                       .packing = unpack_awq,
                       .shift = zero_points_unless(!settings.flag("zero_point", true))},
                      settings);
}

/// Applies the keys that GPTQ lets a module have for itself.
Scheme override_gptq(Scheme scheme, const Settings& settings) {
  settings.refuse({"is_marlin_format", "rotation", "adapter", "activation"});
  read_choice(settings.find({"pack_dtype"}), {"int32"});
  if (const auto format = settings.find({"checkpoint_format", "format"})) {
    const bool is_first = read_choice(format, {"gptq", "gptq_v2"}) == "gptq";
    scheme.packing = is_first ? unpack_gptq_v1 : unpack_gptq_v2;
  }
  if (const auto bits = settings.find({"bits"})) {
    scheme.format = read_integer_format(*bits);
  }
  if (const auto size = settings.find({"group_size"})) {
    scheme.group_size = read_group_size(size);
  }
  scheme.shift = zero_points_unless(settings.flag("sym", scheme.shift == GroupShift::none));
  scheme.reordered = settings.flag("desc_act", scheme.reordered) && scheme.group_size != kWholeRow;
  return scheme;
}

SchemeRule read_gptq(const Settings& settings) {
  const Scheme usual = override_gptq(
      {.format = read_integer_format(settings.at({"bits"})), .packing = unpack_gptq_v1}, settings);
  ModulePatterns patterns;
  std::vector<std::pair<tokenizer::Pattern, Scheme>> overrides;
  if (const auto dynamic = settings.find({"dynamic"})) {
    for (const Json& entry : dynamic->members()) {
      const bool excludes = entry.key().starts_with("-:");
      const std::size_t start = excludes || entry.key().starts_with("+:") ? 2 : 0;
      Scheme scheme = excludes ? usual : override_gptq(usual, {entry});
      scheme.expected = !excludes;
      overrides.emplace_back(patterns.regex(entry.key().substr(start), entry), scheme);
    }
  }
  std::optional<ModuleSet> included;
  if (const auto lists = settings.find({"modules_in_block_to_quantize"})) {
    included.emplace();
    for (const Json& list : lists->elements()) {
      included->add(list);
    }
  }
  const bool has_head = settings.flag("lm_head", false);
  return [=](const Module& module) -> std::optional<Scheme> {
    const auto own = std::ranges::find_if(
        overrides, [&](const auto& each) { return each.first.occurs_in(module.name); });
    Scheme scheme = own == overrides.end() ? usual : own->second;
    const bool is_included =
        included ? included->contains(module.name) : module.kind == ModuleKind::layer;
    scheme.expected &= module.kind == ModuleKind::head ? has_head : is_included;
    return module.kind == ModuleKind::table ? std::nullopt : std::optional(scheme);
  };
}

SchemeRule read_fp8(const Settings& settings) {
  read_choice(settings.find({"fmt"}), {"e4m3"});
  read_choice(settings.find({"scale_fmt"}), {"float", "ue8m0"});
  read_choice(settings.find({"activation_scheme"}), {"dynamic", "static"});
  settings.refuse({"modules_to_convert"});
  const auto blocks = settings.find({"weight_block_size"});
  return uniform_rule(blocks ? read_fp8_blocks(*blocks)
                             : Scheme{.format = WeightFormat::fp8, .packing = unpack_fp8},
                      settings);
}

/// As gpt-oss is published. It has a packing only for stacks of experts.
SchemeRule read_mxfp4(const Settings& /*settings*/) {
  return [](const Module& module) {
    const Scheme scheme{.format = WeightFormat::mxfp4, .packing = unpack_compressed_fp4};
    return module.is_routed ? std::optional(scheme) : std::nullopt;
  };
}

Scheme read_compressed_floats(const Settings& weights, std::string_view strategy) {
  if (!weights.flag("symmetric", true)) {
    fail_choice(weights.at({"symmetric"}), "symmetric floats");
  }
  const auto bits = weights.find({"num_bits"});
  if (bits && bits->as_int() == 4) {
    const Json size = weights.at({"group_size"});
    if (size.as_int() != 16 && size.as_int() != 32) {
      fail_choice(size, "16 for nvfp4 or 32 for mxfp4");
    }
    return {.format = size.as_int() == 16 ? WeightFormat::nvfp4 : WeightFormat::mxfp4,
            .packing = unpack_compressed_fp4};
  }
  expect_integer(bits, 8);
  if (strategy.ends_with("group")) {
    fail_choice(weights.at({"group_size"}), "fp8 by tensor, channel or block");
  }
  return strategy == "block" ? read_fp8_blocks(weights.at({"block_structure"}))
                             : Scheme{.format = WeightFormat::fp8, .packing = unpack_fp8};
}

Scheme read_compressed_weights(const Settings& weights) {
  weights.refuse({"dynamic", "sub_block_structure"});
  const auto size = weights.find({"group_size"});
  const auto named = weights.find({"strategy"});
  const std::string_view strategy =
      !named && size && size->as_int() > 0
          ? "group"
          : read_choice(named, {"tensor", "channel", "group", "tensor_group", "block"});
  if (read_choice(weights.find({"type"}), {"int", "float"}) == "float") {
    return read_compressed_floats(weights, strategy);
  }
  if (strategy == "block" || strategy == "tensor_group") {
    fail_choice(*named, "integers by tensor, channel or group");
  }
  const auto bits = weights.find({"num_bits"});
  const auto order = weights.find({"actorder"});
  return {
      .format = bits ? read_integer_format(*bits) : WeightFormat::int8,
      .group_size = strategy == "group" ? read_group_size(weights.at({"group_size"})) : kWholeRow,
      .packing = unpack_compressed_integers,
      .shift = zero_points_unless(weights.flag("symmetric", true)),
      // Writers disagree on what `true` means, so then the tensors decide.
      .reordered = order && order->is_string() &&
                   (order->as_string() == "group" || order->as_string() == "dynamic")};
}

/// compressed-tensors' targets: a module's name, a pattern after "re:", or a class.
template <typename Value>
class Targets {
 public:
  void add(const Json& list, const Value& value, ModulePatterns& patterns) {
    for (const Json& entry : list.elements()) {
      const std::string target(entry.as_string());
      if (target.starts_with("re:")) {
        by_pattern_.insert_or_assign(target,
                                     std::pair(patterns.regex(target.substr(3), entry), value));
      } else {
        by_name_.insert_or_assign(target, value);
      }
    }
  }

  /// A name wins over a pattern, which wins over a class. Patterns go in alphabetical order.
  std::optional<Value> find(const Module& module) const {
    if (const auto named = by_name_.find(module.name); named != by_name_.end()) {
      return named->second;
    }
    for (const auto& [source, entry] : by_pattern_) {
      if (entry.first.occurs_in(module.name)) {
        return entry.second;
      }
    }
    const auto found = by_name_.find(module.kind == ModuleKind::table ? "Embedding" : "Linear");
    return found == by_name_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  std::map<std::string, Value> by_name_;
  std::map<std::string, std::pair<tokenizer::Pattern, Value>> by_pattern_;
};

SchemeRule read_compressed_tensors(const Settings& settings) {
  settings.refuse({"transform_config", "moe_sparsity_config"});
  if (const auto sparsity = settings.find({"sparsity_config"})) {
    read_choice(sparsity->find("format"), {"dense"});
  }
  ModulePatterns patterns;
  Targets<std::optional<Scheme>> targets;
  const auto groups = settings.find({"config_groups"});
  for (const Json& group : groups.value_or(Json::parse("{}", "")).members()) {
    std::optional<Scheme> scheme;
    if (const auto weights = group.find("weights")) {
      const auto format = group.find("format");
      read_choice(format ? format : settings.find({"format"}),
                  {"pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
                   "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"});
      scheme = read_compressed_weights({*weights});
    }
    targets.add(group.at("targets"), scheme, patterns);
  }
  Targets<bool> ignored;
  if (const auto list = settings.find({"ignore"})) {
    ignored.add(*list, true, patterns);
  }
  return [=](const Module& module) {
    std::optional<Scheme> scheme = targets.find(module).value_or(std::nullopt);
    if (scheme) {
      scheme->expected = !ignored.find(module);
    }
    return scheme;
  };
}

Scheme read_modelopt_algorithm(const Settings& settings) {
  const std::string_view algorithm = read_choice(
      settings.at({"quant_algo"}), {"NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN"});
  if (algorithm.starts_with("FP8")) {
    return {.format = WeightFormat::fp8, .packing = unpack_fp8};
  }
  expect_integer(settings.find({"group_size"}), 16);
  return {.format = WeightFormat::nvfp4, .packing = unpack_modelopt_nvfp4};
}

SchemeRule read_modelopt(const Settings& settings) {
  const Scheme usual = read_modelopt_algorithm(settings);
  settings.refuse({"pre_quant_scale", "has_zero_point"});
  ModuleSet excluded;
  excluded.add(settings.find({"exclude_modules", "ignore"}));
  return [=](const Module& module) {
    Scheme scheme = usual;
    scheme.expected = module.kind != ModuleKind::table && !excluded.contains(module.name);
    return std::optional(scheme);
  };
}

Scheme read_mlx_module(const Json& settings) {
  const std::string_view mode = read_choice(settings.find("mode"), {"affine", "mxfp4", "nvfp4"});
  const auto bits = settings.find("bits");
  const auto size = settings.find("group_size");
  if (mode == "affine") {
    return {.format = bits ? read_integer_format(*bits) : WeightFormat::int4,
            .group_size = size ? read_group_size(size) : 64,
            .packing = unpack_mlx,
            .shift = GroupShift::offset};
  }
  const Scheme scheme{.format = parse_weight_format(mode), .packing = unpack_mlx};
  expect_integer(bits, 4);
  expect_integer(size, scheme.group_size);
  Settings{settings}.refuse({"global_scale"});
  return scheme;
}

SchemeRule read_mlx(const Settings& settings) {
  settings.at({"bits"});
  const Scheme usual = read_mlx_module(settings.main);
  std::map<std::string, Scheme, std::less<>> overrides;
  for (const Json& entry : settings.main.members()) {
    if (entry.is_object() || entry.is_bool()) {
      Scheme scheme = entry.is_object() ? read_mlx_module(entry) : usual;
      scheme.expected = entry.is_object() || entry.as_bool();
      constexpr std::string_view kDecoder = "language_model.";
      const std::size_t start = entry.key().starts_with(kDecoder) ? kDecoder.size() : 0;
      overrides.insert_or_assign(std::string(entry.key().substr(start)), scheme);
    }
  }
  return [=](const Module& module) {
    const auto own = overrides.find(module.is_routed ? module.stack : module.name);
    Scheme scheme = own == overrides.end() ? usual : own->second;
    scheme.expected &= module.columns % scheme.group_size == 0;
    return std::optional(scheme);
  };
}

struct Method {
  /// The config's quant_method.
  std::string_view name;
  SchemeRule (*read)(const Settings& settings);
  /// The tool's own file of settings. Old checkpoints have nothing else.
  std::string_view file{};
};

constexpr Method kMethods[] = {
    {"awq", read_awq},
    {"compressed-tensors", read_compressed_tensors},
    {"fbgemm_fp8", read_fp8},
    {"fp8", read_fp8},
    {"gptq", read_gptq, "quantize_config.json"},
    {"modelopt", read_modelopt, "hf_quant_config.json"},
    {"mxfp4", read_mxfp4},
};

const Method& find_method(const Json& name) {
  std::string known;
  for (const Method& method : kMethods) {
    if (method.name == name.as_string()) {
      return method;
    }
    known += fmt::format("{}, ", method.name);
  }
  fail_unsupported("{}: weights quantised by {} are not supported; Treadle reads {}and MLX's",
                   name.where(), name.as_string(), known);
}

/// ModelOpt nests its keys.
Json unwrap(const Json& settings) {
  return settings.find("quantization").value_or(settings);
}

}  // namespace

SchemeRule read_scheme_rule(const Json& config, const SettingsFinder& find_settings) {
  const auto settings = Settings{config}.find({"quantization_config", "compression_config"});
  const auto name = settings ? settings->find("quant_method") : std::nullopt;
  if (const auto mlx = config.find("quantization")) {
    return read_mlx({*mlx});
  }
  if (name) {
    const Method& method = find_method(*name);
    const auto beside = method.file.empty() ? std::nullopt : find_settings(method.file);
    return method.read({unwrap(*settings), beside ? std::optional(unwrap(*beside)) : std::nullopt});
  }
  for (const Method& method : kMethods) {
    if (const auto own = method.file.empty() ? std::nullopt : find_settings(method.file)) {
      const auto own_name = own->find("quant_method");
      return (own_name ? find_method(*own_name) : method).read({unwrap(*own)});
    }
  }
  if (settings) {
    fail_unsupported("{} names no quant_method", settings->where());
  }
  return nullptr;
}

}  // namespace treadle::engine
