// Chooses each step's tokens: continuous batching, chunked prefill, prefix reuse and preemption.
// It knows nothing of devices, except that they run steps in order.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/generation/cache.h"
#include "engine/generation/sampling.h"
#include "engine/grammar/matcher.h"

namespace treadle::engine {

class DraftRecord;
class Request;

struct Sequence {
  /// Those known, and those that a step has been told to choose.
  std::int64_t length() const { return std::ssize(tokens) + unread; }
  /// The token at a position, or the draft for it.
  std::int32_t token_at(std::int64_t position) const {
    return position < std::ssize(tokens) ? tokens[position] : drafts[position - std::ssize(tokens)];
  }

  // The owner sets these.
  std::shared_ptr<Request> request;
  std::vector<std::int32_t> tokens;  ///< The prompt, then what Scheduler::append() adds.
  std::int64_t max_length = 0;       ///< No step chooses a token beyond this.
  Sampling sampling;
  bool wants_logits = false;  ///< Of every token, and no new token.
  Holding cache;
  /// If the output is constrained: it has had every token that has been read.
  std::optional<grammar::Matcher> matcher{};
  /// Guesses at what follows `tokens`, for the next step to verify. See Scheduler::draft_limit().
  std::vector<std::int32_t> drafts{};
  bool takes_drafts = true;
  /// What the source of drafts keeps about the sequence, until it ends.
  std::shared_ptr<DraftRecord> draft_record{};

  // The scheduler sets these.
  bool ended = false;
  bool is_long = false;  ///< Beyond SchedulerLimits::short_context.
  std::int64_t prompt_length = 0;
  std::int64_t cached = -1;  ///< The tokens found in the cache at the first admission.
  std::int64_t unread = 0;
  std::int64_t last_row = 0;  ///< The row that chooses the latest of the unread tokens.
};
using SequencePtr = std::shared_ptr<Sequence>;

struct Step {
  /// The tokens [start, start + count) of a sequence. The last `rows` of them need logits.
  struct Entry {
    std::int64_t end() const { return start + count; }
    /// How many of the sequence's tokens come before the one that a row chooses.
    std::int64_t length_at(std::int64_t row) const { return end() - rows + row + 1; }

    SequencePtr sequence;
    std::int64_t start = 0;
    std::int64_t count = 0;
    std::int64_t first_row = 0;
    std::int64_t rows = 0;
    /// If not -1, the one token is not yet known: this row of the step before chooses it.
    std::int64_t source_row = -1;
    /// How many of the last tokens are drafts. Each adds a row.
    std::int64_t drafts = 0;
  };

  std::vector<Entry> entries;
  std::int64_t tokens = 0;
  std::int64_t rows = 0;
  std::int64_t drafts = 0;
  StateMoves moves;
  /// Whether every entry decodes, and neighbours begin with so many of the same pages that reading
  /// those once pays.
  bool shares_prefixes = false;
};

struct SchedulerLimits {
  /// Bounds both the sequences and the rows of a step. No more than `max_step_tokens`.
  std::int64_t max_batch = 0;
  std::int64_t max_step_tokens = 0;
  /// Unless it is 0, a sequence that outgrows this is computed again: see Rotation.
  std::int64_t short_context = 0;
  /// As in Profile.
  std::int64_t min_shared_tokens = 0;
  std::int64_t max_drafts = 0;
  /// Bounds the rows of a step with drafts instead of `max_batch`.
  std::int64_t max_rows = 0;
};

/// First come, first served: when pages run out, the latest sequence gives up its own, and is
/// computed again later. When schedule() is called, only the latest step may have unread tokens,
/// and none if it has drafts or the next is to have some.
class Scheduler {
 public:
  Scheduler(Cache& cache, const SchedulerLimits& limits) : cache_(cache), limits_(limits) {}

  /// The cache must have room for the whole sequence.
  void add(SequencePtr sequence);
  /// The next step. It is empty only if nothing can be done before the latest one has been read.
  Step schedule();
  /// Gives a sequence the earliest of its unread tokens.
  void append(Sequence& sequence, std::int32_t token);
  /// For an entry with drafts, before its tokens are appended: keeps the first `right` of them, and
  /// makes one more token than that unread.
  void keep_drafts(const Step::Entry& entry, std::int64_t right);
  /// Takes a sequence out, and frees its pages, even while a step on it is under way.
  void end(Sequence& sequence);
  /// Ends the sequences for which `should_end` is true.
  void end_if(const std::function<bool(Sequence&)>& should_end);
  /// Ends a sequence whose K/V is not sound, so that nobody shares it. If some of that came from
  /// another sequence or from drafts, a copy that takes neither has its place, and the result is
  /// true.
  bool end_or_retry(Sequence& sequence);

  /// How many drafts the next step has room for. None while a prompt is under way or could start,
  /// or a request waits for memory.
  std::int64_t draft_room() const;
  /// How many of them one of running_sequences() may have. The step drops those that get no page.
  std::int64_t draft_limit(const Sequence& sequence) const;
  std::span<const SequencePtr> running_sequences() const { return running_; }

  std::int64_t running() const { return std::ssize(running_); }
  std::int64_t waiting() const { return std::ssize(waiting_); }
  std::int64_t preemptions() const { return preemptions_; }

 private:
  bool becomes_long(Sequence& sequence) const;
  void restart_long_sequences();
  bool grow(Sequence& sequence);
  bool admit(Sequence& sequence);
  void add_entry(const SequencePtr& sequence, std::int64_t reserved, Step& step);
  void add_drafts(Step& step);
  void group_by_prefix(Step& step) const;

  Cache& cache_;
  SchedulerLimits limits_;
  std::vector<SequencePtr> running_;  // Oldest first.
  std::deque<SequencePtr> waiting_;
  std::int64_t preemptions_ = 0;
};

}  // namespace treadle::engine
