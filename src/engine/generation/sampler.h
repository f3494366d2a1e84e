// Chooses a step's tokens from its logits.
//
// A temperature and filters have the same size in every step, so that choice is part of a step's
// graph. Penalties, biases and top log-probabilities come with lists of any length. A step that has
// them replays the greedy graph, and then chooses again with calls that are not recorded. So they
// need no graphs of their own, and cost nothing in a step without them. The masks of constrained
// output go the same way.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/generation/batch.h"
#include "engine/generation/masks.h"

namespace treadle::engine {

/// What the rows of a step ask for between them.
struct SamplingNeeds {
  static SamplingNeeds of(const Step& step);
  bool has_lists() const { return penalizes || masks || top > 0; }

  bool draws = false;      ///< A temperature, or a log-probability.
  bool penalizes = false;  ///< A penalty or a bias.
  bool masks = false;      ///< A constraint.
  std::int64_t top = 0;    ///< The length of each row's list of the likeliest tokens.
};

/// The const methods that take a stream are for any thread.
class Sampler {
 public:
  Sampler(const Batch& batch, std::int64_t max_rows, Device device, bool batch_invariant);

  /// Chooses without lists, from logits [rows, vocabulary], and copies the choices to the host.
  void choose(const Tensor& logits, const BatchShape& shape, bool draws, Stream& stream) const;
  /// The same with lists, which it writes and sends first. It cannot be recorded for later steps.
  void choose_with_lists(const Tensor& logits, const Step& step, const BatchShape& shape,
                         const SamplingNeeds& needs, Stream& stream);
  /// Makes the calls of choose_with_lists() on a stream that records, to have them compiled.
  void rehearse_lists(const Tensor& logits, Stream& stream) const;

  /// The first `count` of a row's likeliest tokens, once its step has run.
  std::vector<TokenLogprob> likeliest(int turn, const SamplingNeeds& needs, std::int64_t row,
                                      std::int64_t count) const;

 private:
  struct Layout;

  void write_lists(const Step& step, const BatchShape& shape, const Layout& at) const;
  void add_penalties(const StepWords& lists, const Layout& at, const BatchShape& shape,
                     SampleOptions& options, Stream& stream) const;
  void choose_and_list(const Tensor& logits, const BatchShape& shape, std::int64_t top,
                       SampleOptions options, Stream& stream) const;

  const Batch& batch_;
  bool batch_invariant_;
  /// The penalties and their lists. It grows as they do.
  StepWords lists_;
  Masks masks_;
  /// The likeliest tokens of all rows, then their log-probabilities from `top_logprobs_` on.
  std::int64_t top_logprobs_;
  StepWords top_;
};

}  // namespace treadle::engine
