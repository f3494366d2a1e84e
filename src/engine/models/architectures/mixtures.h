// What the mixtures of experts share.
#pragma once

#include <string>
#include <string_view>

#include "engine/models/description.h"
#include "text/json.h"

namespace treadle::engine {

/// Experts with the usual router and names, for a layer that has a dense network to take their
/// sizes and activation from. `module` ends with a dot, and has `gate` and `experts`.
ExpertsDescription describe_experts(const Json& config, const LayerDescription& layer,
                                    const std::string& module, std::string_view width_key);

/// Puts Qwen's experts in place of the dense networks that the config does not keep. With
/// `has_shared`, a gated shared expert stands beside them.
void add_qwen_experts(const Json& config, bool has_shared, ModelDescription& model);

}  // namespace treadle::engine
