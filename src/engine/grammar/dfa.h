// Sets of strings, as deterministic automata over code points.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace treadle::engine::grammar {

/// A count of characters or items that has no limit.
inline constexpr std::int32_t kUnbounded = INT32_MAX;

/// Bounds the time and memory of one compilation. It counts work, so it refuses the same input on
/// any machine.
class Budget {
 public:
  void spend(std::size_t units);

 private:
  std::size_t spent_ = 0;
};

struct CharRange {
  char32_t first = 0;
  char32_t last = 0;

  auto operator<=>(const CharRange&) const = default;
};
using CharSet = std::vector<CharRange>;

/// Sorted, merged, and without surrogates.
CharSet normalized(const CharSet& set);
CharSet complement(const CharSet& set);
CharSet common(const CharSet& left, const CharSet& right);
inline CharSet all_characters() {
  return complement({});
}

/// It starts in state 0. A state's edges are sorted, and do not overlap.
struct Dfa {
  struct Edge {
    CharRange range;
    std::int32_t target = 0;
  };
  struct State {
    std::vector<Edge> edges;
    bool accepts = false;
  };

  bool matches(std::string_view text) const;

  std::vector<State> states;
};

Dfa one_of(std::span<const std::string> texts, Budget& budget);
Dfa both(const Dfa& left, const Dfa& right, Budget& budget);
Dfa without(const Dfa& left, const Dfa& right, Budget& budget);
Dfa with_length(const Dfa& dfa, std::int32_t least, std::int32_t most, Budget& budget);
/// For each state, the fewest characters from there to an accepting one; or kUnbounded.
std::vector<std::int32_t> characters_needed(const Dfa& dfa, Budget& budget);

/// Builds the automaton of a machine whose state is a few numbers. `alphabet` is sorted.
using Registers = std::array<std::int32_t, 4>;
Dfa explore(std::string_view alphabet, const std::function<Registers(Registers, char)>& step,
            const std::function<bool(const Registers&)>& accepts, Budget& budget);

}  // namespace treadle::engine::grammar
