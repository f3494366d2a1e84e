// Follows an output through a grammar, and says which tokens may come next.
#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <vector>

#include "engine/grammar/vocabulary.h"

namespace treadle::engine::grammar {

struct Grammar;
class Automaton;

/// One way to have come this far: a node, its count of repeats or calls, and the calls to return
/// from.
struct Position {
  std::int32_t node = 0;
  std::int32_t count = 0;
  std::int32_t stack = 0;

  auto operator<=>(const Position&) const = default;
};

/// A value: to try tokens that may be taken back, advance a copy. Copies share what has been worked
/// out about the grammar, so only one thread may advance any of them.
class Matcher {
 public:
  /// `stop_tokens` are allowed exactly where the output may end.
  Matcher(Grammar grammar, std::shared_ptr<const Vocabulary> vocabulary,
          std::vector<std::int32_t> stop_tokens);

  const Mask& mask() const { return *mask_; }
  /// Takes a token that the mask allows, other than a stop token, and makes the next mask. Throws
  /// if the grammar is too ambiguous to follow, or the vocabulary cannot spell what must come.
  void advance(std::int32_t token);
  bool may_end() const;
  bool must_end() const { return may_end() && positions_.size() == 1; }
  /// Whether what the copies share has grown too large to be kept for later requests.
  bool is_bloated() const;

 private:
  std::shared_ptr<Automaton> automaton_;
  std::vector<Position> positions_;
  std::shared_ptr<const Mask> mask_;
};

}  // namespace treadle::engine::grammar
