#include "engine/drafts/model_drafter.h"

#include <algorithm>
#include <utility>

namespace treadle::engine {
namespace {

/// What is assumed at first, and how many trials that counts for. With fewer, a miss or two at the
/// start would end the drafts that could correct the estimate.
constexpr double kFirstChance = 0.7;
constexpr double kFirstTrials = 5;
/// All sequences' trials fade with each new one. A sequence's own fade with each of its tokens, so
/// that it comes back to drafts after a hard passage.
constexpr double kCommonFading = 0.99;
constexpr double kOwnFading = 0.95;
/// The most tokens that a sequence may still have to read in the step that makes its first draft.
constexpr std::int64_t kMostUnreadTokens = 16;

}  // namespace

class ModelDrafter::Record final : public DraftRecord {
 public:
  Record(Cache& cache, std::int64_t length) : faded_until(length), cache_(cache) {}
  ~Record() override { drop_shadow(); }

  /// The pages stay for others to find.
  void drop_shadow() {
    if (shadow) {
      cache_.release(std::exchange(shadow, nullptr)->cache);
    }
  }

  /// The sequence as the small model sees it. Its `drafts` are those that the model chose last.
  SequencePtr shadow;
  Tally tally;
  std::int64_t faded_until;

 private:
  Cache& cache_;
};

ModelDrafter::ModelDrafter(Decoder decoder, const Profile& profile, const ModelOptions& options)
    : vocabulary_(decoder.head.vocabulary()), runner_(std::move(decoder), profile, options) {}

ModelDrafter::Record& ModelDrafter::record_of(const Sequence& sequence) {
  return static_cast<Record&>(*sequence.draft_record);
}

void ModelDrafter::estimate(Sequence& sequence, std::span<double> chances) {
  if (!sequence.draft_record) {
    sequence.draft_record = std::make_shared<Record>(cache_, sequence.length());
  }
  Record& record = record_of(sequence);
  for (; record.faded_until < sequence.length(); ++record.faded_until) {
    record.tally.fade(kOwnFading);
  }
  const std::int64_t context = limits_.short_context > 0
                                   ? std::min(limits_.short_context, runner_.max_context())
                                   : runner_.max_context();
  if (sequence.length() >= context) {
    sequence.takes_drafts = false;
    record.drop_shadow();
  }
  const double chance =
      record.tally.chance(common_tally(sequence).chance(kFirstChance, kFirstTrials));
  for (std::int64_t index = 0; index < std::ssize(chances); ++index) {
    chances[index] = sequence.length() + index < context ? chance : 0;
  }
}

void ModelDrafter::learn(Sequence& sequence, std::int64_t drafts, std::int64_t right) {
  // Drafts after the first wrong one were never tried.
  for (std::int64_t index = 0; index < std::min(drafts, right + 1); ++index) {
    common_tally(sequence).fade(kCommonFading);
    for (Tally* tally : {&common_tally(sequence), &record_of(sequence).tally}) {
      tally->successes += index < right ? 1 : 0;
      tally->trials += 1;
    }
  }
}

std::optional<std::int64_t> ModelDrafter::backlog(const Sequence& sequence) const {
  const SequencePtr& shadow = record_of(sequence).shadow;
  return std::max<std::int64_t>(sequence.length() - (shadow ? shadow->cache.tokens : 0), 0);
}

/// Gives a sequence's shadow its tokens. False if the cache has no room for it.
bool ModelDrafter::follow(const Sequence& sequence) {
  SequencePtr& shadow = record_of(sequence).shadow;
  if (shadow) {
    const auto news = std::span(sequence.tokens).subspan(shadow->tokens.size());
    const std::int64_t right = std::ranges::mismatch(news, shadow->drafts).in1 - news.begin();
    // The last token is read again even if it was guessed, since its logits are wanted.
    cache_.take_back(shadow->cache, std::ssize(shadow->tokens) +
                                        std::min<std::int64_t>(right, std::ssize(news) - 1));
    shadow->tokens.insert(shadow->tokens.end(), news.begin(), news.end());
    shadow->drafts.clear();
    return true;
  }
  Sequence fresh{.tokens = sequence.tokens,
                 .sampling = sequence.sampling,
                 .cache = {.root = sequence.cache.root, .borrows = sequence.cache.borrows},
                 .prompt_length = sequence.prompt_length};
  fresh.sampling.logprobs = false;
  fresh.sampling.top_logprobs = 0;
  if (std::ranges::any_of(fresh.sampling.bias_after(0),
                          [&](const TokenBias& bias) { return bias.token >= vocabulary_; })) {
    fresh.sampling.bias = nullptr;
  }
  if (!cache_.share(fresh.cache, fresh.tokens, 0)) {
    return false;
  }
  shadow = std::make_shared<Sequence>(std::move(fresh));
  return true;
}

/// Runs steps until one more can take the rest, of at most `most_left` tokens, and finds that step
/// its pages. False if they run out.
bool ModelDrafter::read_ahead(const SequencePtr& shadow, std::int64_t most_left) {
  while (cache_.reserve(shadow->cache, shadow->length())) {
    const std::int64_t left = shadow->length() - shadow->cache.tokens;
    const std::int64_t limit = cache_.step_limit(shadow->cache);
    if (left <= std::min(most_left, limit)) {
      return true;
    }
    Step step;
    add_entry(shadow, std::min({left - 1, limit, limits_.max_step_tokens}), step);
    run(std::move(step));
  }
  return false;
}

void ModelDrafter::draft(std::span<const Order> orders) {
  const std::int64_t most_left =
      std::min(kMostUnreadTokens, limits_.max_step_tokens / std::ssize(orders));
  // Long texts are taken up a few at a time, so that no step waits long for them, and few are read
  // in vain if the first drafts turn out wrong.
  std::int64_t budget = limits_.max_step_tokens;
  std::vector<Order> taken;
  for (const Order& order : orders) {
    Sequence& sequence = *order.sequence;
    const std::int64_t unread = *backlog(sequence);
    if (unread > most_left && std::exchange(budget, budget - unread) <= 0) {
      continue;
    }
    Record& record = record_of(sequence);
    // One model may have more rows of padding than the other.
    const auto news =
        std::span(sequence.tokens).subspan(record.shadow ? record.shadow->tokens.size() : 0);
    if (std::ranges::any_of(news, [&](std::int32_t token) { return token >= vocabulary_; })) {
      sequence.takes_drafts = false;
      record.drop_shadow();
    } else if (!news.empty() && follow(sequence) && read_ahead(record.shadow, most_left)) {
      taken.push_back(order);
    }
  }

  for (std::int64_t round = 0;; ++round) {
    Step step;
    for (Order& order : taken) {
      const SequencePtr& shadow = record_of(*order.sequence).shadow;
      const std::int64_t length = std::ssize(shadow->tokens) + round;
      if (round < order.count && cache_.reserve(shadow->cache, length) &&
          (round != 1 || cache_.begin_guesses(shadow->cache))) {
        add_entry(shadow, length - shadow->cache.tokens, step);
      } else {
        order.count = 0;
      }
    }
    if (step.entries.empty()) {
      break;
    }
    run(std::move(step));
  }
  finish_flight();

  for (const Order& order : taken) {
    Record& record = record_of(*order.sequence);
    if (std::ranges::count(record.shadow->drafts, -1) == 0) {
      order.sequence->drafts = record.shadow->drafts;
    } else {
      // The small model's logits were not finite, which need not trouble the request.
      cache_.roll_back(record.shadow->cache);
      record.drop_shadow();
      order.sequence->takes_drafts = false;
    }
  }
}

/// The entry chooses a token if it reaches the end of the shadow's own.
void ModelDrafter::add_entry(const SequencePtr& shadow, std::int64_t count, Step& step) {
  Step::Entry entry{
      .sequence = shadow, .start = shadow->cache.tokens, .count = count, .first_row = step.rows};
  if (entry.end() >= std::ssize(shadow->tokens)) {
    entry.rows = 1;
    entry.source_row = entry.start >= std::ssize(shadow->tokens) ? shadow->last_row : -1;
    shadow->last_row = entry.first_row;
  }
  cache_.append(shadow->cache, count, shadow->tokens);
  step.tokens += count;
  step.rows += entry.rows;
  step.entries.push_back(std::move(entry));
}

/// Queues a step, and then reads the one before it. Each takes its tokens from that one's rows.
void ModelDrafter::run(Step step) {
  if (StatePool* states = cache_.states()) {
    step.moves = states->take_moves();
  }
  if (!runner_.overlaps_steps()) {
    finish_flight();
  }
  Runner::Ticket ticket = runner_.launch(step, {});
  finish_flight();
  in_flight_ = {std::move(step), std::move(ticket)};
}

void ModelDrafter::finish_flight() {
  if (const std::optional<Flight> flight = std::exchange(in_flight_, std::nullopt)) {
    runner_.wait(flight->ticket);
    for (const Step::Entry& entry : flight->step.entries) {
      if (entry.rows > 0) {
        entry.sequence->drafts.push_back(runner_.choice(flight->ticket, entry).chosen.token);
      }
    }
  }
}

void ModelDrafter::reset() {
  runner_.drain();
  in_flight_.reset();
  cache_.clear();
}

}  // namespace treadle::engine
