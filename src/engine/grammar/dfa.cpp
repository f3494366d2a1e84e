#include "engine/grammar/dfa.h"

#include <algorithm>
#include <map>

#include "core/fail.h"
#include "text/utf8.h"

namespace treadle::engine::grammar {
namespace {

constexpr std::size_t kMaxWork = 20'000'000;
constexpr std::size_t kWorkOfAState = 40;
constexpr char32_t kLastCharacter = 0x10FFFF;
constexpr CharRange kSurrogates{0xD800, 0xDFFF};

using Connect = std::function<void(CharRange, const Registers&)>;

/// Numbers the states that can be reached from all zeros. `visit` connects one state to the next
/// ones in the order of their characters, and says whether it accepts.
Dfa reach(const std::function<bool(const Registers&, const Connect&)>& visit, Budget& budget) {
  std::vector<Registers> found(1);
  std::map<Registers, std::int32_t> numbers{{found[0], 0}};
  Dfa dfa;
  while (dfa.states.size() < found.size()) {
    budget.spend(kWorkOfAState);
    const Registers from = found[dfa.states.size()];
    Dfa::State& state = dfa.states.emplace_back();
    state.accepts = visit(from, [&](CharRange range, const Registers& to) {
      budget.spend(4);
      const auto [place, is_new] = numbers.try_emplace(to, found.size());
      if (is_new) {
        found.push_back(to);
      }
      if (!state.edges.empty() && state.edges.back().target == place->second &&
          state.edges.back().range.last + 1 == range.first) {
        state.edges.back().range.last = range.last;
      } else {
        state.edges.push_back({range, place->second});
      }
    });
  }
  return dfa;
}

/// Runs two automata side by side. If `subtracts`, the right one may have failed, as state -1.
Dfa product(const Dfa& left, const Dfa& right, bool subtracts, Budget& budget) {
  const Dfa::State failed;
  return reach(
      [&](const Registers& at, const Connect& connect) {
        const Dfa::State& other = at[1] < 0 ? failed : right.states[at[1]];
        budget.spend(left.states[at[0]].edges.size() + other.edges.size());
        auto next = other.edges.begin();
        for (const auto& [range, target] : left.states[at[0]].edges) {
          for (char32_t first = range.first; first <= range.last;) {
            while (next != other.edges.end() && next->range.last < first) {
              ++next;
            }
            const bool is_shared = next != other.edges.end() && next->range.first <= first;
            const char32_t last =
                std::min<char32_t>(range.last, next == other.edges.end() ? range.last
                                               : is_shared               ? next->range.last
                                                                         : next->range.first - 1);
            if (is_shared || subtracts) {
              connect({first, last}, {target, is_shared ? next->target : -1});
            }
            first = last + 1;
          }
        }
        return left.states[at[0]].accepts && other.accepts != subtracts;
      },
      budget);
}

}  // namespace

void Budget::spend(std::size_t units) {
  spent_ += units;
  if (spent_ > kMaxWork) {
    fail_invalid("the constraint is too complex: compiling it takes more than {} steps", kMaxWork);
  }
}

CharSet complement(const CharSet& set) {
  CharSet taken = set;
  taken.push_back(kSurrogates);
  std::sort(taken.begin(), taken.end());
  CharSet rest;
  char32_t first = 0;
  for (const CharRange& range : taken) {
    if (range.first > first) {
      rest.push_back({first, range.first - 1});
    }
    first = std::max<char32_t>(first, range.last + 1);
  }
  if (first <= kLastCharacter) {
    rest.push_back({first, kLastCharacter});
  }
  return rest;
}

CharSet normalized(const CharSet& set) {
  return complement(complement(set));
}

CharSet common(const CharSet& left, const CharSet& right) {
  CharSet outside = complement(left);
  for (const CharRange& range : complement(right)) {
    outside.push_back(range);
  }
  return complement(outside);
}

bool Dfa::matches(std::string_view text) const {
  const State* state = states.data();
  while (!text.empty()) {
    const Utf8Char next = first_utf8_char(text);
    text.remove_prefix(next.size);
    const auto edge =
        std::partition_point(state->edges.begin(), state->edges.end(),
                             [&](const Edge& each) { return each.range.last < next.code_point; });
    if (edge == state->edges.end() || edge->range.first > next.code_point) {
      return false;
    }
    state = &states[edge->target];
  }
  return state->accepts;
}

Dfa one_of(std::span<const std::string> texts, Budget& budget) {
  // UTF-8 sorts as its code points do, so each text follows the latest edges, and then adds its
  // own.
  std::vector<std::string_view> sorted(texts.begin(), texts.end());
  std::sort(sorted.begin(), sorted.end());
  Dfa trie{{{}}};
  for (std::string_view text : sorted) {
    std::int32_t state = 0;
    while (!text.empty()) {
      const auto [letter, size] = first_utf8_char(text);
      text.remove_prefix(size);
      std::vector<Dfa::Edge>& edges = trie.states[state].edges;
      if (!edges.empty() && edges.back().range.first == letter) {
        state = edges.back().target;
      } else {
        budget.spend(kWorkOfAState / 4);
        state = static_cast<std::int32_t>(trie.states.size());
        edges.push_back({{letter, letter}, state});
        trie.states.emplace_back();
      }
    }
    trie.states[state].accepts = true;
  }
  return trie;
}

Dfa both(const Dfa& left, const Dfa& right, Budget& budget) {
  return product(left, right, false, budget);
}

Dfa without(const Dfa& left, const Dfa& right, Budget& budget) {
  return product(left, right, true, budget);
}

Dfa with_length(const Dfa& dfa, std::int32_t least, std::int32_t most, Budget& budget) {
  return reach(
      [&](const Registers& at, const Connect& connect) {
        const std::int32_t length = most == kUnbounded ? std::min(at[1] + 1, least) : at[1] + 1;
        for (const auto& [range, target] : dfa.states[at[0]].edges) {
          if (length <= most) {
            connect(range, {target, length});
          }
        }
        return dfa.states[at[0]].accepts && at[1] >= least;
      },
      budget);
}

std::vector<std::int32_t> characters_needed(const Dfa& dfa, Budget& budget) {
  std::vector<std::int32_t> needed(dfa.states.size(), kUnbounded);
  std::vector<std::vector<std::int32_t>> sources(dfa.states.size());
  std::vector<std::int32_t> nearest_first;
  for (std::int32_t state = 0; state < std::ssize(dfa.states); ++state) {
    budget.spend(dfa.states[state].edges.size());
    for (const Dfa::Edge& edge : dfa.states[state].edges) {
      sources[edge.target].push_back(state);
    }
    if (dfa.states[state].accepts) {
      needed[nearest_first.emplace_back(state)] = 0;
    }
  }
  for (std::size_t index = 0; index < nearest_first.size(); ++index) {
    const std::int32_t state = nearest_first[index];
    for (const std::int32_t source : sources[state]) {
      if (needed[source] == kUnbounded) {
        needed[nearest_first.emplace_back(source)] = needed[state] + 1;
      }
    }
  }
  return needed;
}

Dfa explore(std::string_view alphabet, const std::function<Registers(Registers, char)>& step,
            const std::function<bool(const Registers&)>& accepts, Budget& budget) {
  return reach(
      [&](const Registers& at, const Connect& connect) {
        for (const char letter : alphabet) {
          connect({static_cast<char32_t>(letter), static_cast<char32_t>(letter)}, step(at, letter));
        }
        return accepts(at);
      },
      budget);
}

}  // namespace treadle::engine::grammar
