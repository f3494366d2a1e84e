#include "engine/grammar/grammar.h"

#include <algorithm>
#include <string>

#include "core/fail.h"
#include "engine/grammar/regex.h"
#include "text/json.h"
#include "text/utf8.h"

namespace treadle::engine::grammar {
namespace {

/// Surrogates come only in pairs, which count as one character.
constexpr std::string_view kAnyEscape =
    R"(\\(["\\/bfnrt]|u(([0-9a-cefA-CEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2})"
    R"(|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})))";

const CharSet& needing_escapes() {
  static const CharSet set{{0, 0x1F}, {'"', '"'}, {'\\', '\\'}};
  return set;
}

bool has_all_plain(const CharSet& set) {
  if (set.back().last != all_characters().back().last) {
    return false;
  }
  for (const CharRange& gap : complement(set)) {
    for (char32_t letter = gap.first; letter <= gap.last; ++letter) {
      if (is_plain(letter)) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace

Rule GrammarBuilder::declare() {
  budget.spend(20);
  nodes_.emplace_back();
  return static_cast<Rule>(nodes_.size() - 1);
}

Rule GrammarBuilder::with_edge(const Edge& edge) {
  const Rule rule = declare();
  nodes_[rule].edges.push_back(edge);
  return rule;
}

void GrammarBuilder::add_alternative(Rule rule, Rule alternative) {
  budget.spend(4);
  nodes_[rule].edges.push_back({.next = alternative});
}

Rule GrammarBuilder::literal(std::string_view bytes, Rule next) {
  for (auto each = bytes.rbegin(); each != bytes.rend(); ++each) {
    const auto byte = static_cast<unsigned char>(*each);
    next = with_edge({.kind = Edge::Kind::bytes, .next = next, .low = byte, .high = byte});
  }
  return next;
}

Rule GrammarBuilder::token(std::int32_t id) {
  return with_edge({.kind = Edge::Kind::token, .low = id});
}

Rule GrammarBuilder::sequence(std::initializer_list<Rule> parts) {
  Rule next = kDone;
  for (auto part = std::rbegin(parts); part != std::rend(parts); ++part) {
    next = next == kDone ? *part : with_edge({.next = next, .callee = *part});
  }
  return next;
}

Rule GrammarBuilder::choice(std::initializer_list<Rule> alternatives) {
  const Rule rule = declare();
  for (const Rule alternative : alternatives) {
    add_alternative(rule, alternative);
  }
  return rule;
}

Rule GrammarBuilder::repeat(Rule body, std::int32_t least, std::int32_t most) {
  return least > most
             ? declare()
             : with_edge({.kind = Edge::Kind::repeat, .callee = body, .low = least, .high = most});
}

/// Splits the range until, in each part, every byte of the encoding runs over a range of its own.
void GrammarBuilder::add_utf8(Rule rule, char32_t first, char32_t last) {
  const auto split_after = [&](char32_t middle) {
    add_utf8(rule, first, middle);
    add_utf8(rule, middle + 1, last);
  };
  for (const char32_t longest : {0x7F, 0x7FF, 0xFFFF}) {
    if (first <= longest && longest < last) {
      return split_after(longest);
    }
  }
  for (const char32_t tail : {0x3F, 0xFFF, 0x3FFFF}) {
    if (last > 0x7F && (first & ~tail) != (last & ~tail)) {
      if ((first & tail) != 0) {
        return split_after(first | tail);
      }
      if ((last & tail) != tail) {
        return split_after((last & ~tail) - 1);
      }
    }
  }
  std::string low;
  std::string high;
  append_utf8_char(low, first);
  append_utf8_char(high, last);
  Edge edge{.kind = Edge::Kind::bytes};
  for (std::size_t index = low.size(); index-- > 0;) {
    edge.low = static_cast<unsigned char>(low[index]);
    edge.high = static_cast<unsigned char>(high[index]);
    if (index > 0) {
      edge.next = with_edge(edge);
    }
  }
  nodes_[rule].edges.push_back(edge);
}

/// Where only some characters may stand, each has just its usual spelling.
void GrammarBuilder::add_escapes(Rule rule, const CharSet& set) {
  if (set == all_characters()) {
    return add_alternative(rule,
                           text(compile_regex(kAnyEscape, Match::whole, budget), Spelling::raw));
  }
  std::vector<std::string> escapes;
  for (const CharRange& range : common(set, needing_escapes())) {
    for (char32_t letter = range.first; letter <= range.last; ++letter) {
      append_json_char(escapes.emplace_back(), letter);
    }
  }
  if (!escapes.empty()) {
    add_alternative(rule, text(one_of(escapes, budget), Spelling::raw));
  }
}

Rule GrammarBuilder::character(const CharSet& set, Spelling spelling) {
  const auto [place, is_new] = characters_.try_emplace({set, spelling});
  if (is_new) {
    const Rule rule = place->second = declare();
    const bool escapes = spelling == Spelling::escaped;
    for (const CharRange& range : escapes ? common(set, complement(needing_escapes())) : set) {
      add_utf8(rule, range.first, range.last);
    }
    if (escapes) {
      add_escapes(rule, set);
    }
  }
  return place->second;
}

Rule GrammarBuilder::text(const Dfa& dfa, Spelling spelling, std::int32_t most) {
  const std::vector<std::int32_t> needed =
      most == kUnbounded ? std::vector<std::int32_t>() : characters_needed(dfa, budget);
  const auto start = static_cast<Rule>(nodes_.size());
  for (std::size_t count = 0; count < dfa.states.size(); ++count) {
    declare();
  }
  Rule rule = start;
  for (const Dfa::State& state : dfa.states) {
    budget.spend(4 * state.edges.size());
    std::map<Rule, CharSet> by_target;
    for (const auto& [range, target] : state.edges) {
      by_target[start + target].push_back(range);
    }
    for (const auto& [target, set] : by_target) {
      Edge edge{.next = target, .callee = character(set, spelling)};
      if (most != kUnbounded) {
        // There must be room to end the text after it.
        edge.kind = Edge::Kind::count;
        edge.high = most - needed[target - start] - 1;
      }
      if (edge.high < 0) {
        continue;
      }
      Node& node = nodes_[rule];
      node.edges.push_back(edge);
      if (target == rule && has_all_plain(set)) {
        node.takes_plain_text = true;
        std::swap(node.edges.front(), node.edges.back());
      }
    }
    if (state.accepts) {
      add_alternative(rule, kDone);
    }
    ++rule;
  }
  return start;
}

Rule GrammarBuilder::any_string(std::int32_t least, std::int32_t most) {
  const Rule rule = repeat(character(all_characters(), Spelling::escaped), least, most);
  nodes_[rule].takes_plain_text = least <= most;
  return rule;
}

Grammar GrammarBuilder::finish(Rule start) && {
  // An edge is sound once what it calls and what follows it are, and so then is its node.
  std::vector<char> is_sound(nodes_.size());
  const auto is_usable = [&](const Edge& edge) {
    const bool may_skip = edge.kind == Edge::Kind::repeat && edge.low == 0;
    return is_sound[edge.next] != 0 && (may_skip || is_sound[edge.callee] != 0);
  };
  std::vector<std::vector<std::pair<Rule, const Edge*>>> users(nodes_.size());
  for (Rule rule = 0; rule < std::ssize(nodes_); ++rule) {
    for (const Edge& edge : nodes_[rule].edges) {
      users[edge.next].emplace_back(rule, &edge);
      users[edge.callee].emplace_back(rule, &edge);
    }
  }
  is_sound[kDone] = 1;
  for (std::vector<Rule> pending{kDone}; !pending.empty();) {
    const Rule sound = pending.back();
    pending.pop_back();
    for (const auto& [rule, edge] : users[sound]) {
      if (is_sound[rule] == 0 && is_usable(*edge)) {
        is_sound[rule] = 1;
        pending.push_back(rule);
      }
    }
  }
  if (is_sound[start] == 0) {
    fail_invalid("no output can satisfy the constraint");
  }
  for (Node& node : nodes_) {
    std::erase_if(node.edges, [&](const Edge& edge) { return !is_usable(edge); });
  }
  return {std::move(nodes_), start};
}

}  // namespace treadle::engine::grammar
