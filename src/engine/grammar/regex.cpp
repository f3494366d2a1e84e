#include "engine/grammar/regex.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <map>

#include "core/fail.h"
#include "text/json.h"
#include "text/utf8.h"

namespace treadle::engine::grammar {
namespace {

constexpr int kMaxGroupDepth = 64;
constexpr std::int32_t kMaxRepeat = 100'000;

struct Term {
  enum class Kind { sequence, choice, repeat, characters, start, end };

  Kind kind = Kind::sequence;
  std::vector<Term> parts{};
  CharSet characters{};
  std::int32_t least = 0;
  std::int32_t most = kUnbounded;
};
using Kind = Term::Kind;

Term anything() {
  return {Kind::repeat, {{.kind = Kind::characters, .characters = all_characters()}}};
}

class Parser {
 public:
  Parser(std::string_view pattern, Budget& budget)
      : pattern_(pattern), rest_(pattern), budget_(budget) {}

  bool take(std::string_view text) {
    const bool is_next = rest_.starts_with(text);
    rest_.remove_prefix(is_next ? text.size() : 0);
    return is_next;
  }

  [[noreturn]] void refuse(std::string_view problem) const {
    fail_invalid("the pattern {} {}, at byte {}",
                 JsonWriter().string(pattern_.substr(0, 200)).text(), problem,
                 pattern_.size() - rest_.size());
  }

  /// Up to the end of the pattern at depth 0, and else through the closing parenthesis.
  Term alternatives(int depth) {
    if (depth > kMaxGroupDepth) {
      refuse(fmt::format("nests more than {} groups", kMaxGroupDepth));
    }
    Term choice{Kind::choice, {Term()}};
    while (!rest_.empty() && rest_.front() != ')') {
      budget_.spend(50);
      if (take("|")) {
        choice.parts.emplace_back();
      } else {
        choice.parts.back().parts.push_back(repeated(atom(depth)));
      }
    }
    if (take(")") != (depth > 0)) {
      refuse("has a parenthesis without its partner");
    }
    return choice;
  }

 private:
  char32_t next() {
    if (rest_.empty()) {
      refuse("ends too early");
    }
    const auto [letter, size] = first_utf8_char(rest_);
    rest_.remove_prefix(size);
    return letter;
  }

  Term atom(int depth) {
    if (take("(")) {
      return group(depth);
    }
    if (take("^") || take("\\A")) {
      return {Kind::start};
    }
    if (take("$") || take("\\Z") || take("\\z")) {
      return {Kind::end};
    }
    if (std::string_view("*+?").find(rest_.front()) != std::string_view::npos) {
      refuse("has a quantifier with nothing to repeat");
    }
    return {.kind = Kind::characters,
            .characters = take(".")   ? complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}})
                          : take("[") ? bracketed()
                                      : normalized(single(false))};
  }

  Term group(int depth) {
    if (take("?=") || take("?!") || take("?<=") || take("?<!")) {
      refuse("has a look-around, which is supported only as a look-ahead right after a leading ^");
    }
    if (take("?<") || take("?P<")) {
      while (next() != '>') {
      }
    } else if (!take("?:") && take("?")) {
      refuse("has flags or a kind of group that is not supported");
    }
    return alternatives(depth + 1);
  }

  std::optional<std::uint32_t> number(int base, std::size_t most_digits = 9) {
    std::uint32_t value = 0;
    const char* first = rest_.data();
    const auto [end, error] =
        std::from_chars(first, first + std::min(most_digits, rest_.size()), value, base);
    rest_.remove_prefix(end - first);
    return error == std::errc() ? std::optional(value) : std::nullopt;
  }

  Term repeated(Term term) {
    Term repeat{Kind::repeat};
    if (take("+")) {
      repeat.least = 1;
    } else if (take("?")) {
      repeat.most = 1;
    } else if (!take("*") && !take_counts(repeat)) {
      return term;
    }
    take("?");  // A lazy quantifier matches the same texts.
    repeat.parts.push_back(std::move(term));
    return repeat;
  }

  bool take_counts(Term& repeat) {
    // Any other brace stands for itself.
    if (rest_.size() < 2 || rest_[0] != '{' ||
        ((rest_[1] < '0' || rest_[1] > '9') && rest_[1] != ',')) {
      return false;
    }
    take("{");
    repeat.least = static_cast<std::int32_t>(number(10).value_or(0));
    repeat.most =
        take(",") ? static_cast<std::int32_t>(number(10).value_or(kUnbounded)) : repeat.least;
    if (!take("}") || repeat.least > repeat.most ||
        (repeat.most == kUnbounded ? repeat.least : repeat.most) > kMaxRepeat) {
      refuse(fmt::format("needs counts in order, up to {}, and a closing brace", kMaxRepeat));
    }
    return true;
  }

  CharSet bracketed() {
    const bool is_negated = take("^");
    CharSet set;
    while (!take("]")) {
      budget_.spend(20);
      if (rest_.starts_with("[:")) {
        refuse("has a POSIX class, which is not supported");
      }
      CharSet part = single(true);
      const auto is_one = [](const CharSet& each) {
        return each.size() == 1 && each[0].first == each[0].last;
      };
      if (is_one(part) && !rest_.starts_with("-]") && take("-")) {
        const CharSet last = single(true);
        if (!is_one(last) || last[0].last < part[0].first) {
          refuse("has a range that is out of order");
        }
        part[0].last = last[0].last;
      }
      set.insert(set.end(), part.begin(), part.end());
    }
    return is_negated ? complement(set) : normalized(set);
  }

  /// One character, or an escape.
  CharSet single(bool is_in_brackets) {
    char32_t letter = next();
    if (letter != '\\') {
      return {{letter, letter}};
    }
    letter = next();
    constexpr std::u32string_view kNames = U"nrtfv0";
    constexpr std::u32string_view kMeanings(U"\n\r\t\f\v\0", 6);
    if (const CharSet set = named_class(letter | 0x20U); !set.empty()) {
      return letter >= 'a' ? set : complement(set);
    }
    if (const std::size_t index = kNames.find(letter); index != std::u32string_view::npos) {
      letter = kMeanings[index];
    } else if (letter == 'x' || letter == 'u') {
      letter = code_point(letter == 'x' ? 2 : 4);
    } else if (letter == 'b' && is_in_brackets) {
      letter = '\b';
    } else if (letter < 0x80 && std::isalnum(static_cast<int>(letter)) != 0) {
      refuse(fmt::format("has the escape \\{}, which is not supported", static_cast<char>(letter)));
    }
    return {{letter, letter}};
  }

  static CharSet named_class(char32_t name) {
    switch (name) {
      case 'd':
        return {{'0', '9'}};
      case 'w':
        return {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
      case 's':
        return {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680},
                {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F},
                {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
      default:
        return {};
    }
  }

  char32_t code_point(std::size_t digits) {
    const bool is_braced = take("{");
    const std::size_t before = rest_.size();
    const std::uint32_t value = number(16, is_braced ? 6 : digits).value_or(UINT32_MAX);
    if (value > 0x10FFFF || (is_braced ? !take("}") : before - rest_.size() != digits)) {
      refuse("has a malformed code point");
    }
    if (value >= 0xD800 && value < 0xDC00 && take("\\u")) {
      const std::uint32_t low = number(16, 4).value_or(0);
      if (low < 0xDC00 || low > 0xDFFF) {
        refuse("has half of a surrogate pair");
      }
      return 0x10000 + ((value - 0xD800) << 10U) + (low - 0xDC00);
    }
    return value;
  }

  std::string_view pattern_;
  std::string_view rest_;
  Budget& budget_;
};

/// Thompson's construction, and the subset construction on it.
class Nfa {
 public:
  explicit Nfa(Budget& budget) : budget_(budget) {}

  Dfa determinize(const Term& term) {
    const std::int32_t start = add(term, kAccept);
    // The first state is kept apart, since only there can ^ be passed.
    std::vector<Nodes> sets{closure({start}, true, false)};
    std::map<Nodes, std::int32_t> numbers;
    Dfa dfa;
    while (dfa.states.size() < sets.size()) {
      const Nodes set = std::move(sets[dfa.states.size()]);
      const Nodes at_end = closure(set, dfa.states.empty(), true);
      Dfa::State& state = dfa.states.emplace_back();
      state.accepts = !at_end.empty() && at_end.front() == kAccept;
      const std::vector<char32_t> bounds = bounds_of(set);
      for (std::size_t index = 0; index + 1 < bounds.size(); ++index) {
        const Nodes next = closure(after(set, bounds[index]), false, false);
        if (!next.empty()) {
          const auto [place, is_new] = numbers.try_emplace(next, sets.size());
          if (is_new) {
            sets.push_back(next);
          }
          state.edges.push_back({{bounds[index], bounds[index + 1] - 1}, place->second});
        }
      }
    }
    return dfa;
  }

 private:
  using Nodes = std::vector<std::int32_t>;
  static constexpr std::int32_t kAccept = 0;

  struct Node {
    /// Characters or an anchor to pass; null for a plain fork.
    const Term* condition = nullptr;
    Nodes next;
    std::uint32_t visit = 0;
  };

  std::int32_t add_node(const Term* condition, Nodes next) {
    budget_.spend(20);
    nodes_.push_back({condition, std::move(next)});
    return static_cast<std::int32_t>(nodes_.size() - 1);
  }

  /// The node from which `term` leads to `next`.
  std::int32_t add(const Term& term, std::int32_t next) {
    budget_.spend(1);
    Nodes starts;
    switch (term.kind) {
      case Kind::sequence:
        for (auto part = term.parts.rbegin(); part != term.parts.rend(); ++part) {
          next = add(*part, next);
        }
        return next;
      case Kind::choice:
        for (const Term& part : term.parts) {
          starts.push_back(add(part, next));
        }
        return starts.size() == 1 ? starts[0] : add_node(nullptr, starts);
      case Kind::repeat:
        return add_repeat(term, next);
      default:
        return add_node(&term, {next});
    }
  }

  std::int32_t add_repeat(const Term& term, std::int32_t next) {
    std::int32_t start = next;
    if (term.most == kUnbounded) {
      start = add_node(nullptr, {next});
      const std::int32_t body = add(term.parts[0], start);
      nodes_[start].next.push_back(body);
    } else {
      for (std::int32_t count = term.least; count < term.most; ++count) {
        start = add_node(nullptr, {add(term.parts[0], start), next});
      }
    }
    for (std::int32_t count = 0; count < term.least; ++count) {
      start = add(term.parts[0], start);
    }
    return start;
  }

  /// The nodes that wait for a character or for the end, sorted.
  Nodes closure(Nodes pending, bool is_at_start, bool is_at_end) {
    ++visit_;
    Nodes waiting;
    while (!pending.empty()) {
      budget_.spend(2);
      const std::int32_t index = pending.back();
      pending.pop_back();
      Node& node = nodes_[index];
      if (node.visit == visit_) {
        continue;
      }
      node.visit = visit_;
      const Kind kind = node.condition != nullptr ? node.condition->kind : Kind::choice;
      if (index == kAccept || kind == Kind::characters || (kind == Kind::end && !is_at_end)) {
        waiting.push_back(index);
      } else if (kind != Kind::start || is_at_start) {
        pending.insert(pending.end(), node.next.begin(), node.next.end());
      }
    }
    std::sort(waiting.begin(), waiting.end());
    return waiting;
  }

  std::span<const CharRange> ranges_of(std::int32_t node) {
    const Term* condition = nodes_[node].condition;
    const auto ranges = condition != nullptr ? condition->characters : std::span<const CharRange>();
    budget_.spend(1 + ranges.size());
    return ranges;
  }

  /// Between two of these, all characters lead to the same nodes.
  std::vector<char32_t> bounds_of(const Nodes& set) {
    std::vector<char32_t> bounds;
    for (const std::int32_t node : set) {
      for (const CharRange& range : ranges_of(node)) {
        bounds.insert(bounds.end(), {range.first, range.last + 1});
      }
    }
    std::sort(bounds.begin(), bounds.end());
    bounds.erase(std::unique(bounds.begin(), bounds.end()), bounds.end());
    return bounds;
  }

  Nodes after(const Nodes& set, char32_t letter) {
    Nodes next;
    for (const std::int32_t node : set) {
      for (const CharRange& range : ranges_of(node)) {
        if (range.first <= letter && letter <= range.last) {
          next.push_back(nodes_[node].next[0]);
        }
      }
    }
    return next;
  }

  Budget& budget_;
  std::vector<Node> nodes_{1};
  std::uint32_t visit_ = 0;
};

Dfa to_dfa(std::vector<Term> sequence, Budget& budget) {
  return Nfa(budget).determinize({Kind::sequence, std::move(sequence)});
}

}  // namespace

Dfa compile_regex(std::string_view pattern, Match match, Budget& budget) {
  Parser parser(pattern, budget);
  const bool looks_ahead = pattern.starts_with("^(?=") || pattern.starts_with("^(?!");
  std::vector<std::pair<bool, Dfa>> conditions;
  for (bool has_more = looks_ahead && parser.take("^"); has_more;) {
    const bool is_wanted = parser.take("(?=");
    has_more = is_wanted || parser.take("(?!");
    if (has_more) {
      conditions.emplace_back(is_wanted, to_dfa({parser.alternatives(1), anything()}, budget));
    }
  }
  const Term body = parser.alternatives(0);
  if (looks_ahead && body.parts.size() > 1) {
    parser.refuse("has a look-ahead in one of several alternatives, which is not supported");
  }
  const bool is_whole = match == Match::whole;
  Dfa dfa =
      to_dfa({is_whole || looks_ahead ? Term() : anything(), body, is_whole ? Term() : anything()},
             budget);
  for (const auto& [is_wanted, condition] : conditions) {
    dfa = is_wanted ? both(dfa, condition, budget) : without(dfa, condition, budget);
  }
  // The product with "anything" merges neighbouring edges.
  return both(dfa, to_dfa({anything()}, budget), budget);
}

Dfa text_without(std::span<const std::string> markers, Budget& budget) {
  Term choice{Kind::choice};
  for (std::string_view marker : markers) {
    Term& letters = choice.parts.emplace_back();
    while (!marker.empty()) {
      const auto [letter, size] = first_utf8_char(marker);
      marker.remove_prefix(size);
      letters.parts.push_back({.kind = Kind::characters, .characters = {{letter, letter}}});
    }
  }
  return without(to_dfa({anything()}, budget), to_dfa({anything(), choice, anything()}, budget),
                 budget);
}

}  // namespace treadle::engine::grammar
