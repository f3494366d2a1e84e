// The tokenizer classes of transformers. Each keeps only the vocabulary and merges of a
// tokenizer.json, and builds the other parts anew from its settings.
#pragma once

#include <string_view>

#include "engine/tokenizer/blueprint.h"
#include "engine/tokenizer/settings.h"
#include "text/json.h"

namespace treadle::engine::tokenizer {

struct TokenizerClass {
  std::string_view name;
  /// The type of model that it builds.
  std::string_view model;
  /// A JSON object of the settings that it has unless told otherwise.
  std::string_view defaults;
  /// Null if the file stays as it is.
  void (*rebuild)(const Settings& settings, Blueprint& blueprint) = nullptr;
};

/// The class that AutoTokenizer chooses. One that is not known here is refused.
const TokenizerClass& choose_class(const Json& tokenizer_config, const Json& model_config,
                                   const Blueprint& file);

/// Replaces the expression that splits words with the one that fix_mistral_regex stands for.
void fix_mistral_regex(Blueprint& blueprint);

}  // namespace treadle::engine::tokenizer
