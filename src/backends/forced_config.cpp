#include "backends/forced_config.h"

#include <charconv>
#include <cstdlib>
#include <map>

#include "core/fail.h"
#include "core/fork.h"

namespace treadle::backend {
namespace {

thread_local const ForcedConfig* current_config = nullptr;

}  // namespace

const ForcedConfig& ForcedConfig::intern(std::string_view settings) {
  ForcedConfig parsed;
  for (std::string_view rest = settings; !rest.empty();) {
    const std::string_view setting = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(rest.size(), setting.size() + 1));
    const std::size_t equals = setting.find('=');
    if (equals == 0 || equals == std::string_view::npos) {
      fail_invalid("forced config: expected key=value, got '{}' in '{}'", setting, settings);
    }
    parsed.settings_.emplace_back(setting.substr(0, equals), setting.substr(equals + 1));
  }
  const std::lock_guard lock(fork_safe_mutex());
  static auto& interned = *new std::map<std::string, ForcedConfig>;
  return interned.try_emplace(std::string(settings), std::move(parsed)).first->second;
}

const ForcedConfig& ForcedConfig::current() {
  if (current_config == nullptr) {
    const char* settings = std::getenv("TREADLE_FORCE_CONFIG");
    current_config = &intern(settings == nullptr ? "" : settings);
  }
  return *current_config;
}

void ForcedConfig::set_current(const ForcedConfig& config) {
  current_config = &config;
}

const ForcedConfig& ForcedConfig::with(std::string_view pinned) const {
  // The first setting with a key is the one that counts.
  std::string settings(pinned);
  for (const auto& [name, value] : settings_) {
    settings += fmt::format(",{}={}", name, value);
  }
  return intern(settings);
}

std::optional<std::string_view> ForcedConfig::text(std::string_view key) const {
  for (const auto& [name, value] : settings_) {
    if (name == key) {
      return value;
    }
  }
  return std::nullopt;
}

int ForcedConfig::integer_or(std::string_view key, int chosen) const {
  const std::optional<std::string_view> value = text(key);
  if (!value) {
    return chosen;
  }
  int number = 0;
  const char* last = value->data() + value->size();
  const auto [end, error] = std::from_chars(last - value->size(), last, number);
  if (error != std::errc() || end != last) {
    fail_invalid("forced config: {} must be an integer, got '{}'", key, *value);
  }
  return number;
}

}  // namespace treadle::backend
