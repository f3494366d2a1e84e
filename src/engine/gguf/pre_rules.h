// How each byte-level BPE splits a text into words. A GGUF file has only the rule's name.
#pragma once

#include <array>
#include <string_view>

#include "text/json.h"

namespace treadle::engine::gguf {

struct PreRule {
  /// The values of tokenizer.ggml.pre, with a space between them.
  std::string_view names;
  /// Each splits the pieces of the one before into its matches and what lies between them. Those
  /// that are not needed are empty.
  std::array<std::string_view, 6> patterns;
  /// Whether a word that is a token stays whole, whatever the merges would make of it.
  bool ignores_merges = false;
  /// Whether a text starts with the begin token, if the file does not say.
  bool adds_begin = false;
};

/// The rule that a file's keys name. Refuses an unknown one by its name.
const PreRule& find_pre_rule(const Json& keys);

}  // namespace treadle::engine::gguf
