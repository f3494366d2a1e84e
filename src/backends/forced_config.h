#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace treadle::backend {

/// Choices that experimental::ForceConfig overrides. Instances are interned and never freed, so an
/// address identifies the settings.
class ForcedConfig {
 public:
  /// Parses "key=value,key=value".
  static const ForcedConfig& intern(std::string_view settings);
  /// This thread's settings; at first those of TREADLE_FORCE_CONFIG.
  static const ForcedConfig& current();
  static void set_current(const ForcedConfig& config);

  /// These settings, except that those in `pinned` take the place of any with their keys.
  const ForcedConfig& with(std::string_view pinned) const;

  std::optional<std::string_view> text(std::string_view key) const;
  /// The key's value, or `chosen` if it is not forced. Throws if it is no integer.
  int integer_or(std::string_view key, int chosen) const;

 private:
  std::vector<std::pair<std::string, std::string>> settings_;
};

}  // namespace treadle::backend
