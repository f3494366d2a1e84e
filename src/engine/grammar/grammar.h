// A context-free grammar over bytes and special tokens, as a network of nodes that call each other.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/grammar/dfa.h"

namespace treadle::engine::grammar {

/// A node's number. As a rule, it matches what leads from that node to kDone.
using Rule = std::int32_t;
inline constexpr Rule kDone = 0;

/// The characters that no string or free text treats specially. Most tokens have only these.
constexpr bool is_plain(char32_t letter) {
  return letter >= ' ' && letter != '"' && letter != '\\' && letter != '<' && letter != '[';
}

struct Edge {
  enum class Kind : std::uint8_t {
    bytes,   ///< One from `low` to `high`.
    token,   ///< The special token `low`.
    call,    ///< What `callee` matches.
    repeat,  ///< The same, from `low` to `high` times. It is its node's only edge.
    count,   ///< A call that is counted, and may follow at most `high` others in a row.
  };

  Kind kind = Kind::call;
  Rule next = kDone;
  Rule callee = kDone;
  std::int32_t low = 0;
  std::int32_t high = 0;
};

struct Node {
  std::vector<Edge> edges;
  /// Whether any run of plain characters may follow by the first edge, as far as a count allows.
  bool takes_plain_text = false;
};

/// Every edge leads to kDone in the end, so whatever has been matched can be completed.
struct Grammar {
  std::vector<Node> nodes;
  Rule start = kDone;
};

/// How characters are written: as they are, or as inside a JSON string.
enum class Spelling { raw, escaped };

class GrammarBuilder {
 public:
  /// A rule that matches nothing, until it is given alternatives.
  Rule declare();
  void add_alternative(Rule rule, Rule alternative);

  Rule literal(std::string_view bytes, Rule next = kDone);
  Rule token(std::int32_t id);
  Rule sequence(std::initializer_list<Rule> parts);
  Rule choice(std::initializer_list<Rule> alternatives);
  Rule repeat(Rule body, std::int32_t least, std::int32_t most);
  /// Of at most `most` characters. They are counted as they come, so any bound costs the same.
  Rule text(const Dfa& dfa, Spelling spelling, std::int32_t most = kUnbounded);
  /// The inside of a JSON string of so many characters.
  Rule any_string(std::int32_t least, std::int32_t most);

  /// Throws if `start` matches nothing.
  Grammar finish(Rule start) &&;

  Budget budget;

 private:
  Rule with_edge(const Edge& edge);
  Rule character(const CharSet& set, Spelling spelling);
  void add_utf8(Rule rule, char32_t first, char32_t last);
  void add_escapes(Rule rule, const CharSet& set);

  std::vector<Node> nodes_{1};
  std::map<std::pair<CharSet, Spelling>, Rule> characters_;
};

}  // namespace treadle::engine::grammar
