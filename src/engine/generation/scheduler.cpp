#include "engine/generation/scheduler.h"

#include <algorithm>
#include <utility>

namespace treadle::engine {
namespace {

bool has_work(const Sequence& sequence) {
  return sequence.wants_logits ? sequence.cache.tokens < sequence.length()
                               : sequence.length() < sequence.max_length;
}

}  // namespace

void Scheduler::add(SequencePtr sequence) {
  sequence->prompt_length = sequence->length();
  becomes_long(*sequence);
  waiting_.push_back(std::move(sequence));
}

Step Scheduler::schedule() {
  Step step;
  step.entries.reserve(running_.size());
  const std::int64_t earlier_preemptions = preemptions_;
  restart_long_sequences();
  for (std::int64_t index = 0; index < running(); ++index) {
    if (has_work(*running_[index]) && grow(*running_[index])) {
      add_entry(running_[index], running() - index - 1, step);
    }
  }
  // A sequence that was just preempted may still have an unread token.
  while (preemptions_ == earlier_preemptions && !waiting_.empty() &&
         running() < limits_.max_batch && step.rows < limits_.max_batch &&
         step.tokens < limits_.max_step_tokens && admit(*waiting_.front())) {
    running_.push_back(std::move(waiting_.front()));
    waiting_.pop_front();
    add_entry(running_.back(), 0, step);
  }
  add_drafts(step);
  if (StatePool* states = cache_.states()) {
    step.moves = states->take_moves();
  }
  group_by_prefix(step);
  return step;
}

/// True once for each sequence that has outgrown the short context. Its keys then differ from those
/// of the same tokens in a short one, so it gets a root that none of those has.
bool Scheduler::becomes_long(Sequence& sequence) const {
  if (sequence.is_long || limits_.short_context == 0 ||
      sequence.length() <= limits_.short_context) {
    return false;
  }
  sequence.is_long = true;
  if (sequence.cache.root) {
    *sequence.cache.root += kFirstPrivateRoot / 2;
  }
  return true;
}

void Scheduler::restart_long_sequences() {
  for (std::int64_t index = running() - 1; index >= 0; --index) {
    if (has_work(*running_[index]) && becomes_long(*running_[index])) {
      cache_.release(running_[index]->cache);
      waiting_.push_front(std::move(running_[index]));
      running_.erase(running_.begin() + index);
      ++preemptions_;
    }
  }
}

/// In a step that only decodes, makes neighbours of the sequences that begin with the same pages.
void Scheduler::group_by_prefix(Step& step) const {
  const auto cache_of = [](const Step::Entry& entry) -> const Holding& {
    return entry.sequence->cache;
  };
  const auto decodes = [](const Step::Entry& entry) {
    return entry.count == 1 && entry.rows == 1 && !entry.sequence->wants_logits;
  };
  if (limits_.min_shared_tokens == 0 || !std::ranges::all_of(step.entries, decodes) ||
      std::ranges::none_of(step.entries, &Holding::has_borrowed, cache_of)) {
    return;
  }
  std::ranges::sort(step.entries, [&](const Step::Entry& left, const Step::Entry& right) {
    return cache_of(left).pages < cache_of(right).pages;
  });
  std::int64_t shared_pages = 0;
  for (std::int64_t row = 0; row < std::ssize(step.entries); ++row) {
    Step::Entry& entry = step.entries[row];
    entry.first_row = entry.sequence->last_row = row;
    if (row > 0) {
      const std::vector<std::int32_t>& pages = cache_of(entry).pages;
      shared_pages +=
          std::ranges::mismatch(pages, cache_of(step.entries[row - 1]).pages).in1 - pages.begin();
    }
  }
  step.shares_prefixes = shared_pages * cache_.page_size() >= limits_.min_shared_tokens;
}

/// Finds a running sequence the page for its next token, at the cost of later sequences. False if
/// it had to give way itself.
bool Scheduler::grow(Sequence& sequence) {
  while (!cache_.reserve(sequence.cache, sequence.length())) {
    waiting_.push_front(std::move(running_.back()));
    running_.pop_back();
    cache_.release(waiting_.front()->cache);
    waiting_.front()->drafts.clear();
    ++preemptions_;
    if (waiting_.front().get() == &sequence) {
      return false;
    }
  }
  return true;
}

/// Gives a waiting sequence pages for all its tokens, if that leaves one for each running sequence.
bool Scheduler::admit(Sequence& sequence) {
  if (!cache_.share(sequence.cache, sequence.tokens, running())) {
    return false;
  }
  if (sequence.cached < 0) {
    sequence.cached = sequence.cache.tokens;
  }
  return true;
}

/// Takes as many tokens as leave one, and one row, for each of `reserved` more sequences.
void Scheduler::add_entry(const SequencePtr& sequence, std::int64_t reserved, Step& step) {
  Step::Entry entry{.sequence = sequence, .start = sequence->cache.tokens, .first_row = step.rows};
  const std::int64_t left = sequence->length() - entry.start;
  entry.count = std::min(
      {left, limits_.max_step_tokens - step.tokens - reserved, cache_.step_limit(sequence->cache)});
  if (sequence->wants_logits) {
    entry.count = std::min(entry.count, limits_.max_batch - step.rows - reserved);
    entry.rows = entry.count;
  } else if (entry.count == left) {
    entry.rows = 1;
    entry.source_row = sequence->unread > 0 ? sequence->last_row : -1;
    sequence->last_row = entry.first_row;
    ++sequence->unread;
  }
  // Otherwise add_drafts() does this.
  if (sequence->drafts.empty()) {
    cache_.append(sequence->cache, entry.count, sequence->tokens);
  }
  step.tokens += entry.count;
  step.rows += entry.rows;
  step.entries.push_back(std::move(entry));
}

std::int64_t Scheduler::draft_room() const {
  if (!waiting_.empty() && running() < limits_.max_batch) {
    return 0;
  }
  std::int64_t room = limits_.max_rows;
  for (const SequencePtr& sequence : running_) {
    const std::int64_t left = sequence->length() - sequence->cache.tokens;
    if (sequence->length() == sequence->prompt_length || left > 1 + limits_.max_drafts) {
      return 0;
    }
    room -= left;
  }
  return std::max<std::int64_t>(room, 0);
}

std::int64_t Scheduler::draft_limit(const Sequence& sequence) const {
  // There are several after a state has gone back.
  const std::int64_t left = sequence.length() - sequence.cache.tokens;
  std::int64_t limit =
      std::min({1 + limits_.max_drafts - left, cache_.guess_limit(sequence.cache) - left,
                sequence.max_length - sequence.length() - 1});
  if (limits_.short_context > 0 && !sequence.is_long) {
    limit = std::min(limit, limits_.short_context - sequence.length());
  }
  return sequence.takes_drafts ? std::max<std::int64_t>(limit, 0) : 0;
}

/// Last, so that drafts get only the pages and states that nothing else needs.
void Scheduler::add_drafts(Step& step) {
  for (Step::Entry& entry : step.entries) {
    Sequence& sequence = *entry.sequence;
    entry.first_row += step.drafts;
    sequence.last_row = entry.first_row;
    const std::int64_t count = std::ssize(sequence.drafts);
    if (count == 0) {
      continue;
    }
    if (cache_.reserve(sequence.cache, entry.end() + count) &&
        cache_.begin_guesses(sequence.cache)) {
      entry.drafts = count;
    } else {
      sequence.drafts.clear();
    }
    entry.count += entry.drafts;
    entry.rows += entry.drafts;
    step.drafts += entry.drafts;
    cache_.append(sequence.cache, entry.count, sequence.tokens);
  }
  step.tokens += step.drafts;
  step.rows += step.drafts;
}

void Scheduler::keep_drafts(const Step::Entry& entry, std::int64_t right) {
  Sequence& sequence = *entry.sequence;
  cache_.take_back(sequence.cache, entry.end() - entry.drafts + right);
  sequence.unread += right;
  sequence.drafts.clear();
}

void Scheduler::append(Sequence& sequence, std::int32_t token) {
  sequence.tokens.push_back(token);
  --sequence.unread;
  // The token may fill a page that a step under way is writing.
  cache_.append(sequence.cache, 0, sequence.tokens);
}

void Scheduler::end(Sequence& sequence) {
  sequence.ended = true;
  sequence.draft_record = nullptr;
  cache_.release(sequence.cache);
  const auto is_it = [&](const SequencePtr& other) { return other.get() == &sequence; };
  if (std::erase_if(running_, is_it) == 0) {
    waiting_.erase(std::find_if(waiting_.begin(), waiting_.end(), is_it));
  }
}

void Scheduler::end_if(const std::function<bool(Sequence&)>& should_end) {
  const auto ends = [&](const SequencePtr& sequence) {
    sequence->ended = should_end(*sequence);
    if (sequence->ended) {
      sequence->draft_record = nullptr;
      cache_.release(sequence->cache);
    }
    return sequence->ended;
  };
  std::erase_if(running_, ends);
  std::erase_if(waiting_, ends);
}

// A token whose V is infinite spoils the K/V of the tokens before it in the same step, since a
// masked weight of 0 times infinity is NaN. So a sound prefix may have been shared in a bad state.
bool Scheduler::end_or_retry(Sequence& sequence) {
  cache_.roll_back(sequence.cache);
  const bool retries = sequence.cache.has_borrowed || !sequence.drafts.empty();
  if (retries) {
    // A copy, since a step under way may still hold a token for the original.
    const SequencePtr copy = waiting_.emplace_front(std::make_shared<Sequence>(sequence));
    copy->cache.borrows = false;
    copy->unread = 0;
    copy->cached = 0;
    copy->drafts.clear();
    copy->takes_drafts = false;
    copy->draft_record = nullptr;
  }
  end(sequence);
  return retries;
}

}  // namespace treadle::engine
