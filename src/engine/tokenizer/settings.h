// The settings that transformers hands to a tokenizer class.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/tokenizer/added_tokens.h"
#include "text/json.h"

namespace treadle::engine::tokenizer {

/// Layers of JSON objects: a class's defaults, tokenizer_config.json, special_tokens_map.json. The
/// last layer that has a key decides it, even with null.
class Settings {
 public:
  explicit Settings(std::vector<Json> layers) : layers_(std::move(layers)) {}

  /// Nothing if the key is absent or null.
  std::optional<Json> find(std::string_view key) const;
  bool flag_or(std::string_view key, bool fallback) const;
  /// The text of a token such as "unk_token", which must be set.
  std::string token(std::string_view key) const;

  /// bos_token and the like, by name, in the order in which new ones get their ids.
  std::vector<std::pair<std::string, AddedToken>> named_tokens() const;
  /// The special tokens that have no name.
  std::vector<AddedToken> extra_tokens() const;

 private:
  std::vector<Json> layers_;
};

}  // namespace treadle::engine::tokenizer
