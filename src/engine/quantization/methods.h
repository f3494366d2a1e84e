// The quantisation configs of the tools that publish checkpoints.
#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "engine/quantization/scheme.h"
#include "text/json.h"

namespace treadle::engine {

/// How a module is stored if it is quantised. Nothing if it cannot be.
using SchemeRule = std::function<std::optional<Scheme>(const Module& module)>;
/// Gives a file of settings that lies beside config.json, if the model has it.
using SettingsFinder = std::function<std::optional<Json>(std::string_view file)>;

/// The rule of a model's config.json, or null if it is not quantised. Refuses by name a method or a
/// setting that is not supported, as the rule may for a module.
SchemeRule read_scheme_rule(const Json& config, const SettingsFinder& find_settings);

}  // namespace treadle::engine
