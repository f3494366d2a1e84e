// Decides which sequences get drafts, and how many, by their chances and by the load.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "engine/drafts/draft_counts.h"
#include "engine/drafts/drafter.h"
#include "engine/generation/decoder.h"

namespace treadle::engine {

struct DraftSource {
  /// The small model. Without one, drafts are looked up.
  std::optional<Decoder> decoder{};
  DraftCosts costs{};
  /// Its part of the bytes of a token in both models' caches.
  double cache_part = 0;
};

class Speculation {
 public:
  /// After the generator's own cache has taken its part of the profile's share of memory.
  /// `vocabulary` and `max_context` are the generator's.
  Speculation(DraftSource source, const Profile& profile, const ModelOptions& options,
              std::int64_t vocabulary, std::int64_t max_context);

  Drafter& drafter() const { return *drafter_; }

  /// The drafts that the next step should have, as far as the tokens that have been read tell.
  std::vector<Drafter::Order> plan(const Scheduler& scheduler);
  /// Gives the sequences their drafts. None may have an unread token.
  void draft(std::span<const Drafter::Order> orders);

 private:
  void add_trial(std::span<const SequencePtr> running, std::span<const std::int64_t> limits,
                 std::vector<Drafter::Order>& orders);

  std::unique_ptr<Drafter> drafter_;
  DraftCosts costs_;
  std::int64_t vocabulary_;
  /// What may be spent on a draft that is not expected to pay, to learn whether they now would.
  double trial_budget_ = 0;
};

}  // namespace treadle::engine
