#include "engine/drafts/speculation.h"

#include <algorithm>
#include <utility>

#include "engine/drafts/lookup_drafter.h"
#include "engine/drafts/model_drafter.h"
#include "engine/generation/request.h"

namespace treadle::engine {
namespace {

/// Of the time of the steps without drafts.
constexpr double kShareOfTrials = 0.01;
/// Less likely drafts are not even weighed.
constexpr double kLeastChance = 0.05;

std::unique_ptr<Drafter> make_drafter(DraftSource source, Profile profile,
                                      const ModelOptions& options, std::int64_t max_context) {
  if (!source.decoder) {
    return std::make_unique<LookupDrafter>();
  }
  const double left =
      profile.commits_on_touch ? 1 : 1 - profile.cache_share * (1 - source.cache_part);
  profile.cache_share *= source.cache_part / left;
  profile.max_drafts = 0;
  profile.batch_invariant = false;
  return std::make_unique<ModelDrafter>(
      *std::move(source.decoder), profile,
      ModelOptions{.max_context = max_context, .cache_tokens = options.cache_tokens});
}

}  // namespace

Speculation::Speculation(DraftSource source, const Profile& profile, const ModelOptions& options,
                         std::int64_t vocabulary, std::int64_t max_context)
    : costs_(source.costs), vocabulary_(vocabulary) {
  drafter_ = make_drafter(std::move(source), profile, options, max_context);
}

std::vector<Drafter::Order> Speculation::plan(const Scheduler& scheduler) {
  const std::span<const SequencePtr> running = scheduler.running_sequences();
  const std::int64_t room = scheduler.draft_room();
  if (room == 0 || running.empty()) {
    return {};
  }
  std::vector<std::int64_t> limits;
  std::vector<DraftChance> chances;
  std::vector<double> own;
  for (std::int64_t index = 0; index < std::ssize(running); ++index) {
    own.resize(scheduler.draft_limit(*running[index]));
    if (!own.empty()) {
      drafter_->estimate(*running[index], own);
    }
    limits.push_back(std::ranges::find(own, 0.0) - own.begin());
    double chance = 1;
    for (std::int64_t depth = 1; depth <= limits.back(); ++depth) {
      chance *= own[depth - 1];
      if (chance >= kLeastChance) {
        chances.push_back({index, depth, chance});
      }
    }
  }

  const std::vector<std::int64_t> counts =
      choose_draft_counts(chances, std::ssize(running), room, costs_);
  std::vector<Drafter::Order> orders;
  for (std::size_t index = 0; index < running.size(); ++index) {
    if (counts[index] > 0) {
      orders.push_back({running[index].get(), counts[index]});
    }
  }
  if (orders.empty()) {
    add_trial(running, limits, orders);
  }
  return orders;
}

/// Orders one draft for the sequence where it costs least, once the budget allows that.
void Speculation::add_trial(std::span<const SequencePtr> running,
                            std::span<const std::int64_t> limits,
                            std::vector<Drafter::Order>& orders) {
  trial_budget_ += kShareOfTrials * costs_.step(std::ssize(running));
  double cheapest = trial_budget_;
  for (std::size_t index = 0; index < running.size(); ++index) {
    if (const auto backlog =
            limits[index] > 0 ? drafter_->backlog(*running[index]) : std::nullopt) {
      // It takes a step to catch up, and one to draft.
      const double cost = costs_.pause + costs_.token +
                          costs_.round * (2 + costs_.token * static_cast<double>(*backlog));
      if (cost < cheapest) {
        cheapest = cost;
        orders = {{running[index].get(), 1}};
      }
    }
  }
}

void Speculation::draft(std::span<const Drafter::Order> orders) {
  trial_budget_ = 0;
  drafter_->draft(orders);
  for (const Drafter::Order& order : orders) {
    // A stop token comes as the step's own choice, and so needs no draft.
    std::vector<std::int32_t>& drafts = order.sequence->drafts;
    const auto is_useless = [&](std::int32_t token) {
      return token >= vocabulary_ || order.sequence->request->is_stop_token(token);
    };
    drafts.erase(std::ranges::find_if(drafts, is_useless), drafts.end());
  }
}

}  // namespace treadle::engine
