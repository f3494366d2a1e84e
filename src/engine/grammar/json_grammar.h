// The grammar of the values that obey a JSON Schema.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "engine/grammar/grammar.h"
#include "text/json.h"

namespace treadle::engine::grammar {

/// How some models' tool calls depart from JSON.
struct Notation {
  /// If given, strings stand between two of these without escapes, and keys are bare.
  std::optional<Rule> quote;
  /// Whether the value, if it is a string, has neither quotes nor escapes.
  bool is_bare = false;
  /// What a string without escapes cannot contain.
  std::string delimiter;
};

/// Whatever the rule matches is valid. Of the spellings of a valid value it matches the usual ones:
/// properties come in the schema's order, and white space is limited.
Rule add_json(const Json& schema, std::string_view reference, const Notation& notation,
              GrammarBuilder& builder);

}  // namespace treadle::engine::grammar
