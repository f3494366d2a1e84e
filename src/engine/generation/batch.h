// Turns the scheduler's steps into tensors on the device.
//
// All that a usual step needs is one block of words, and so one copy in each direction. The tokens
// that it chooses stay in that block, where the next step finds them before the host has seen them.
#pragma once

#include <cstdint>

#include "engine/generation/scheduler.h"
#include "engine/generation/step_words.h"
#include "treadle/layers.h"

namespace treadle::engine {

/// A step's sizes, padding included, and where it is staged.
struct BatchShape {
  /// Whether each token has a row, and each sequence at most `span` tokens. The block is then laid
  /// out for just these sizes, and otherwise for the largest.
  bool decodes = false;
  std::int64_t tokens = 0;
  std::int64_t sequences = 0;
  std::int64_t rows = 0;
  int turn = 0;                  ///< Which image of the StepWords.
  bool shares_prefixes = false;  ///< As in Step.
  std::int64_t span = 1;         ///< With 1, each draft counts as a sequence of its own.

  auto operator<=>(const BatchShape&) const = default;
};

/// The methods that take a stream only put calls on it, and are for any thread.
class Batch {
 public:
  Batch(const Cache& cache, const SchedulerLimits& limits, std::int64_t max_context,
        Stream& stream);

  /// Writes a step's tokens and pages on the host.
  void write(const Step& step, const BatchShape& shape) const;
  /// Adds each row's temperature, filters and seed, which a greedy step does without.
  void write_draws(const Step& step, const BatchShape& shape) const;

  /// Copies what was written to the device.
  void send(const BatchShape& shape, Stream& stream) const;
  /// Looks up the step's ids, and gives all that the backbone reads.
  BackboneInputs inputs(const BatchShape& shape, Stream& stream) const;
  /// i32 [tokens, 1]: the ids that inputs() has looked up.
  const Tensor& ids() const { return ids_; }
  /// For each row, which of the step's tokens it follows; -1 for padding.
  Tensor row_tokens(const BatchShape& shape) const;
  /// Where the rows' choices go; with `draws`, also what write_draws() wrote.
  SampleOptions sample_options(const BatchShape& shape, bool draws) const;
  /// Copies the choices to the host.
  void fetch(const BatchShape& shape, Stream& stream) const;

  /// A row's choice, once fetch() has run.
  TokenLogprob choice(int turn, std::int64_t row) const;

 private:
  struct Layout;
  Layout layout_of(const BatchShape& shape) const;

  const Cache& cache_;
  std::int64_t max_rows_;
  std::int64_t max_tokens_;
  std::int64_t table_width_;
  /// A sequence's row of the page table, and then that of the sliding layers' if there are any.
  std::int64_t table_stride_;
  StepWords words_;
  Tensor ids_;
};

}  // namespace treadle::engine
