// The lists by which a quantisation config names modules.
#pragma once

#include <cstddef>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "engine/tokenizer/pattern.h"
#include "text/json.h"

namespace treadle::engine {

/// The most regular expressions and wildcards in one config. Each is tried on every module.
inline constexpr std::size_t kMaxModulePatterns = 1024;

/// Compiles the patterns of one config.
class ModulePatterns {
 public:
  /// Matches at the start of a name, like Python's re.match. `origin` is for messages.
  tokenizer::Pattern regex(std::string_view source, const Json& origin);

 private:
  std::size_t count_ = 0;
};

/// Modules that are named whole or in part, as in "lm_head", "mlp.gate" or "model.layers.0*".
class ModuleSet {
 public:
  /// Adds a list's entries. Null adds none.
  void add(const std::optional<Json>& list);
  bool contains(std::string_view module) const;

 private:
  std::set<std::string, std::less<>> paths_;
  std::vector<tokenizer::Pattern> wildcards_;
  ModulePatterns patterns_;
};

}  // namespace treadle::engine
