// The strings and the numbers that obey several schemas at once, as automata.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

#include "engine/grammar/regex.h"
#include "engine/grammar/schema.h"

namespace treadle::engine::grammar {

using Schemas = std::vector<const Schema*>;

class Scalars {
 public:
  explicit Scalars(Budget& budget) : budget_(budget) {}

  /// Compiled once, and kept as long as this object.
  const Dfa& regex(std::string_view pattern, Match match);

  /// The strings that have the patterns, the formats and the least length; the most is left to the
  /// caller. The first gives nothing if only lengths are asked.
  std::optional<Dfa> patterned(const Schemas& schemas);
  Dfa strings(const Schemas& schemas);
  /// The spellings of the numbers that obey.
  Dfa numbers(const Schemas& schemas, bool allows_fractions);
  /// Whether a string or a number obeys the keywords for its type.
  bool allow(const Schemas& schemas, const Json& value);

 private:
  const Dfa* format_of(const Schema& schema);

  Budget& budget_;
  std::map<std::pair<std::string, Match>, Dfa> compiled_;
};

Bounds joint(const Schemas& schemas, Bounds Schema::* member);

}  // namespace treadle::engine::grammar
