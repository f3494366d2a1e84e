// Runs the scheduler's steps on the device: pads each to one of a few shapes, and replays the
// graphs that were recorded for that shape.
#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <vector>

#include "engine/buckets.h"
#include "engine/generation/batch.h"
#include "engine/generation/cache.h"
#include "engine/generation/decoder.h"
#include "engine/generation/graph_cache.h"
#include "engine/generation/sampler.h"
#include "engine/profile.h"

namespace treadle::engine {

/// warm_up() and recorded_graphs() are for any thread, the rest for one at a time.
class Runner {
 public:
  /// Sizes the cache by `options` and by the memory that is left.
  Runner(Decoder decoder, const Profile& profile, const ModelOptions& options);
  ~Runner();

  Cache& cache() { return cache_; }
  SchedulerLimits limits() const;
  std::int64_t max_context() const { return max_context_; }
  bool overlaps_steps() const { return profile_.overlaps_steps; }

  void warm_up();
  std::int64_t recorded_graphs() const { return graphs_.size(); }

  struct Ticket {
    int turn;
    SamplingNeeds needs;
    Event done;
  };
  /// Queues a step that is not empty. The one before the latest must have been waited for.
  /// If it has constrained rows, `read_earlier_tokens` is called once the device has its layers to
  /// run, and must bring their matchers up to date.
  Ticket launch(const Step& step, const std::function<void()>& read_earlier_tokens);
  /// Waits for the latest step, and copies rows of its logits.
  void download_logits(std::int64_t first_row, std::int64_t rows, float* target);
  void wait(const Ticket& ticket);
  /// What a step chose in one of an entry's rows: from wait() until the next launch but one.
  Choice choice(const Ticket& ticket, const Step::Entry& entry, std::int64_t row = 0) const;
  /// After a failure: waits until the device has let go of the staging memory.
  void drain() noexcept;

 private:
  /// What one graph does. A decode step is one piece of work. Any other is a load, a body and, if
  /// it has rows, a head, so that their shapes add up instead of multiplying.
  struct Work {
    enum class Kind { decode, load, body, head };
    /// Leaves out what the kind does not depend on.
    Work(Kind kind, const BatchShape& shape, bool draws = false);

    Kind kind;
    BatchShape shape;
    bool draws;

    auto operator<=>(const Work&) const = default;
  };

  BatchShape shape_of(const Step& step) const;
  BatchShape verifying_shape(std::int64_t sequences, std::int64_t rows, int turn) const;
  std::vector<Work> all_work() const;
  bool is_recorded(const Work& work) const;
  void run(const Work& work);
  void put(const Work& work, Stream& stream) const;

  Decoder decoder_;
  Profile profile_;
  Stream stream_;
  BackboneState state_;
  /// f32, [max_rows, vocabulary].
  Tensor logits_;
  Cache cache_;
  std::int64_t max_context_;
  Batch batch_;
  Sampler sampler_;
  Buckets token_buckets_;
  Buckets sequence_buckets_;
  Buckets row_buckets_;
  int turn_ = 0;
  GraphCache<Work> graphs_;
};

}  // namespace treadle::engine
