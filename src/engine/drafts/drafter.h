// A source of drafts: guesses at a sequence's next tokens, which one step then verifies.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "engine/generation/scheduler.h"

namespace treadle::engine {

/// What a drafter keeps about one sequence. It must be destroyed before its drafter.
class DraftRecord {
 public:
  virtual ~DraftRecord() = default;
};

/// A share of successes, in which older trials count for less and less.
struct Tally {
  void fade(double factor) {
    successes *= factor;
    trials *= factor;
  }
  /// As if there had been `weight` more trials, which went as `prior` says.
  double chance(double prior, double weight = 2) const {
    return (successes + weight * prior) / (trials + weight);
  }

  double successes = 0;
  double trials = 0;
};

/// warm_up() and recorded_graphs() are for any thread, the rest for the generator's.
class Drafter {
 public:
  struct Order {
    Sequence* sequence;
    std::int64_t count;
  };

  virtual ~Drafter() = default;

  /// Fills `chances` with the chance of each further draft to be right, if those before it are.
  virtual void estimate(Sequence& sequence, std::span<double> chances) = 0;
  /// Gives each sequence up to `count` drafts. Each has been estimated, and has no unread token.
  virtual void draft(std::span<const Order> orders) = 0;
  /// The first `right` of so many drafts were right.
  virtual void learn(Sequence& /*sequence*/, std::int64_t /*drafts*/, std::int64_t /*right*/) {}
  /// If chances can be learnt only by drafting: the tokens that must be read before a draft.
  virtual std::optional<std::int64_t> backlog(const Sequence& /*sequence*/) const { return {}; }

  virtual void warm_up() {}
  virtual std::int64_t recorded_graphs() const { return 0; }
  /// After a failure, once no sequence is left.
  virtual void reset() {}
};

}  // namespace treadle::engine
