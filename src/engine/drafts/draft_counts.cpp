#include "engine/drafts/draft_counts.h"

#include <algorithm>
#include <cmath>
#include <tuple>

namespace treadle::engine {
namespace {

/// The estimates are rough, so drafts must promise this much.
constexpr double kLeastGain = 1.02;
/// Quantised products of several rows also use narrower arithmetic.
constexpr double kDearestToken = 0.25;
/// A larger model is taken to cost this, since it was named for drafts and should make them.
constexpr double kDearestRound = 1.0 / 3;
/// Likewise for a model whose whole step is hardly longer than the pause.
constexpr double kDearestPause = 0.2;

double bytes_of_step(const ModelInfo& model, const Profile& profile) {
  return static_cast<double>(model.weight_bytes_per_step + model.layers * profile.layer_cost_bytes);
}

}  // namespace

DraftCosts DraftCosts::of(const ModelInfo& model, const ModelInfo* drafter,
                          const Profile& profile) {
  const double bytes = bytes_of_step(model, profile);
  const double narrowing =
      2 * static_cast<double>(model.parameters) / static_cast<double>(model.weight_bytes);
  DraftCosts costs{
      .token = std::min(profile.token_cost * narrowing, kDearestToken),
      .pause = std::min(static_cast<double>(profile.pause_cost_bytes) / bytes, kDearestPause)};
  if (model.experts > 0) {
    costs.experts = static_cast<double>(model.expert_bytes) / bytes;
    costs.active_experts =
        static_cast<double>(model.active_experts) / static_cast<double>(model.experts);
  }
  if (profile.pads_shapes) {
    costs.padding = profile.row_buckets();
  }
  if (drafter != nullptr) {
    costs.round = std::min(bytes_of_step(*drafter, profile) / bytes, kDearestRound);
  }
  return costs;
}

double DraftCosts::step(std::int64_t tokens) const {
  const auto count = static_cast<double>(tokens);
  const double further_experts =
      experts > 0 ? 1 - std::pow(1 - active_experts, count) - active_experts : 0;
  // A row of padding passes the products, but attends to nothing.
  const double half_of_padding =
      padding ? static_cast<double>(padding->round_up(tokens) - tokens) / 2 : 0;
  return 1 + token * (count + half_of_padding - 1) + experts * further_experts;
}

std::vector<std::int64_t> choose_draft_counts(std::span<DraftChance> chances,
                                              std::int64_t sequences, std::int64_t room,
                                              const DraftCosts& costs) {
  // A draft is never likelier than the one before it, so it comes after that one.
  std::ranges::sort(chances, [](const DraftChance& left, const DraftChance& right) {
    return std::tuple(-left.chance, left.depth, left.sequence) <
           std::tuple(-right.chance, right.depth, right.sequence);
  });
  std::int64_t deepest = 0;
  for (const DraftChance& draft : chances) {
    deepest = std::max(deepest, draft.depth);
  }

  // Each depth costs a round, so for each depth the likeliest drafts within it are tried.
  double best_rate = kLeastGain * static_cast<double>(sequences) / costs.step(sequences);
  std::int64_t best_depth = 0;
  std::int64_t best_drafts = 0;
  for (std::int64_t depth = costs.round > 0 ? 1 : deepest; depth <= deepest; ++depth) {
    auto tokens = static_cast<double>(sequences);
    std::int64_t drafts = 0;
    for (const DraftChance& draft : chances) {
      if (draft.depth > depth || drafts == room) {
        continue;
      }
      tokens += draft.chance;
      ++drafts;
      const double rounds = static_cast<double>(depth) + costs.token * static_cast<double>(drafts);
      const double rate =
          tokens / (costs.step(sequences + drafts) + costs.pause + costs.round * rounds);
      if (rate > best_rate) {
        best_rate = rate;
        best_depth = depth;
        best_drafts = drafts;
      }
    }
  }

  std::vector<std::int64_t> counts(sequences);
  for (const DraftChance& draft : chances) {
    if (draft.depth <= best_depth && best_drafts-- > 0) {
      ++counts[draft.sequence];
    }
  }
  return counts;
}

}  // namespace treadle::engine
