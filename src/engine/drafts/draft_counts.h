// How many drafts are worth their time.
//
// The costs are estimates from the models' sizes, not timings. So the same requests get the same
// drafts, however busy the machine is with other work.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "engine/profile.h"

namespace treadle::engine {

/// In units of a plain step for one sequence.
struct DraftCosts {
  /// `drafter` describes the small model, if there is one.
  static DraftCosts of(const ModelInfo& model, const ModelInfo* drafter, const Profile& profile);

  double step(std::int64_t tokens) const;

  double token = 0;
  /// Of reading all experts, and the share of them that one token reads.
  double experts = 0;
  double active_experts = 0;
  /// Of the device's wait for the host: a step's drafts depend on the tokens of the one before.
  double pause = 0;
  /// Of one step of the small model.
  double round = 0;
  /// What a step's rows are padded to, if they are.
  std::optional<Buckets> padding{};
};

/// One draft that could be made.
struct DraftChance {
  std::int64_t sequence = 0;
  std::int64_t depth = 0;  ///< 1 for a sequence's first.
  double chance = 0;       ///< That it and those before it are right.
};

/// For each of a step's sequences, the number of drafts that makes the step's expected tokens
/// cheapest. They add up to `room` at most. Sorts `chances`.
std::vector<std::int64_t> choose_draft_counts(std::span<DraftChance> chances,
                                              std::int64_t sequences, std::int64_t room,
                                              const DraftCosts& costs);

}  // namespace treadle::engine
