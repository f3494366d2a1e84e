// Drafts from a small model, which has a cache of its own and runs on the generator's thread.
#pragma once

#include <vector>

#include "engine/drafts/drafter.h"
#include "engine/generation/runner.h"

namespace treadle::engine {

/// The model reads a sequence only once drafts are wanted for it. It chooses with the request's own
/// settings and random numbers, so that it tends to draw the same token as the model that it
/// serves.
class ModelDrafter final : public Drafter {
 public:
  /// `profile` and `options` size its steps and its cache.
  ModelDrafter(Decoder decoder, const Profile& profile, const ModelOptions& options);

  void estimate(Sequence& sequence, std::span<double> chances) override;
  void draft(std::span<const Order> orders) override;
  void learn(Sequence& sequence, std::int64_t drafts, std::int64_t right) override;
  std::optional<std::int64_t> backlog(const Sequence& sequence) const override;

  void warm_up() override { runner_.warm_up(); }
  std::int64_t recorded_graphs() const override { return runner_.recorded_graphs(); }
  void reset() override;

 private:
  class Record;
  struct Flight {
    Step step;
    Runner::Ticket ticket;
  };

  static Record& record_of(const Sequence& sequence);
  Tally& common_tally(const Sequence& sequence) {
    return sequence.matcher ? constrained_tally_ : free_tally_;
  }
  bool follow(const Sequence& sequence);
  bool read_ahead(const SequencePtr& shadow, std::int64_t most_left);
  void add_entry(const SequencePtr& shadow, std::int64_t count, Step& step);
  void run(Step step);
  void finish_flight();

  std::int64_t vocabulary_;
  Runner runner_;
  Cache& cache_ = runner_.cache();
  SchedulerLimits limits_ = runner_.limits();
  std::optional<Flight> in_flight_;
  /// Of all sequences' drafts: apart for those with a constraint, which the model does not see.
  Tally free_tally_;
  Tally constrained_tally_;
};

}  // namespace treadle::engine
