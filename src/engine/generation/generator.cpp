#include "engine/generation/generator.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

#include "core/fail.h"

namespace treadle::engine {
namespace {

constexpr std::int64_t kMaxCompletions = 1024;
constexpr std::chrono::milliseconds kProgressInterval(50);

std::uint64_t random_seed() {
  std::random_device source;
  return (std::uint64_t{source()} << 32) | source();
}

Error why_nothing_was_chosen(const Sequence& sequence) {
  if (sequence.matcher) {
    grammar::Mask left = sequence.matcher->mask();
    for (const TokenBias& bias : sequence.sampling.bias_after(std::ssize(sequence.tokens))) {
      if (std::isinf(bias.value)) {
        grammar::set_allowed(left, bias.token, false);
      }
    }
    if (std::ranges::count(left, 0) == std::ssize(left)) {
      return {ErrorCode::invalid_argument,
              "logit_bias and the checkpoint's settings ban all that the constraint allows next"};
    }
  }
  return {ErrorCode::device_failure,
          fmt::format("the logits after {} tokens are not finite: the weights are damaged, or the "
                      "activations overflow their type (try the dtype bf16 or f32)",
                      sequence.tokens.size())};
}

/// Gives the latest token to the constraint, if there is one, and says whether nothing may follow.
bool completes_constraint(Sequence& sequence) {
  if (!sequence.matcher) {
    return false;
  }
  sequence.matcher->advance(sequence.tokens.back());
  return sequence.matcher->must_end();
}

Profile with_part_of_cache(Profile profile, double part) {
  profile.cache_share *= part;
  return profile;
}

}  // namespace

Generator::Generator(Decoder decoder, GenerationConfig config, std::optional<Tokenizer> tokenizer,
                     const Profile& profile, const ModelOptions& options, DraftSource drafts)
    : vocabulary_(decoder.head.vocabulary()),
      model_context_(decoder.backbone.description().max_context),
      config_(std::move(config)),
      tokenizer_(std::move(tokenizer)),
      profile_(profile),
      reuses_prefixes_(options.reuse_prefixes),
      next_seed_(random_seed()),
      runner_(std::move(decoder), with_part_of_cache(profile, 1 - drafts.cache_part), options),
      scheduler_(runner_.cache(), runner_.limits()) {
  if (profile.max_drafts > 0) {
    speculation_.emplace(std::move(drafts), profile, options, vocabulary_, max_context());
  }
  stats_.cache_tokens = runner_.cache().capacity_tokens();
  stats_.free_cache_tokens = stats_.cache_tokens;
  thread_ = std::thread([this] { serve(); });
}

Generator::~Generator() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

ModelStats Generator::stats() const {
  const std::lock_guard lock(mutex_);
  ModelStats stats = stats_;
  stats.waiting_requests += std::ssize(arrivals_);
  stats.recorded_graphs =
      runner_.recorded_graphs() + (speculation_ ? speculation_->drafter().recorded_graphs() : 0);
  return stats;
}

void Generator::warm_up() {
  runner_.warm_up();
  if (speculation_) {
    speculation_->drafter().warm_up();
  }
}

std::string Generator::context_note() const {
  return max_context() < model_context_
             ? fmt::format(" (the model allows {}; max_context or the K/V cache is smaller)",
                           model_context_)
             : "";
}

/// `room` is the number of tokens that must fit after the prompt.
void Generator::check_prompt(std::span<const std::int32_t> prompt, std::int64_t room) const {
  if (prompt.empty()) {
    fail_invalid("the prompt has no tokens");
  }
  if (std::ssize(prompt) + room > max_context()) {
    fail_invalid("the prompt has {} tokens, but the context holds {}{}{}", prompt.size(),
                 max_context(), room > 0 ? ", with the answer" : "", context_note());
  }
  for (std::size_t index = 0; index < prompt.size(); ++index) {
    if (prompt[index] < 0 || prompt[index] >= vocabulary_) {
      fail_invalid("token {} of the prompt has the id {}, but the model's ids are from 0 to {}",
                   index, prompt[index], vocabulary_ - 1);
    }
  }
}

/// The completions of one request share their prompt even if requests do not.
std::optional<PrefixId> Generator::root_for(std::int64_t completions) {
  if (reuses_prefixes_) {
    return kEmptyPrefix;
  }
  return completions > 1 ? std::optional(next_private_root_++) : std::nullopt;
}

std::shared_ptr<Request> Generator::submit(std::span<const std::int32_t> prompt,
                                           const GenerateOptions& options) {
  if (options.n != 1) {
    fail_invalid("n is {}, but this call gives one completion; submit_all gives several",
                 options.n);
  }
  return submit_all(prompt, options).front();
}

std::vector<std::shared_ptr<Request>> Generator::submit_all(std::span<const std::int32_t> prompt,
                                                            const GenerateOptions& options) {
  check_prompt(prompt, 1);
  if (options.max_tokens < 0) {
    fail_invalid("max_tokens must not be negative, but is {}", options.max_tokens);
  }
  if (options.n < 1 || options.n > kMaxCompletions) {
    fail_invalid("n must be from 1 to {}, but is {}", kMaxCompletions, options.n);
  }
  const std::int64_t length = std::ssize(prompt);
  const Stops stops = config_.stops(options, vocabulary_);
  if (!stops.strings.empty() && !tokenizer_) {
    fail_invalid("stop strings need a tokenizer, and this model has none");
  }
  Sequence pattern{.tokens = {prompt.begin(), prompt.end()},
                   .max_length = length + std::min(options.max_tokens, max_context() - length),
                   .sampling = config_.sampling(options, length, vocabulary_),
                   .cache = {.root = root_for(options.n)},
                   .matcher = constraints_.matcher_for(options, stops.tokens)};
  const bool is_whole = pattern.matcher && pattern.matcher->must_end();
  config_.check_lengths(length, pattern.max_length);
  pattern.sampling.seed = options.seed.value_or(next_seed_.fetch_add(kMaxCompletions));

  std::vector<std::shared_ptr<Request>> requests;
  std::vector<SequencePtr> sequences;
  for (; std::ssize(requests) < options.n; ++pattern.sampling.seed) {
    std::optional<OutputText> text;
    if (tokenizer_) {
      text.emplace(*tokenizer_, options.max_tokens > 0 ? prompt : prompt.last(0), stops.strings,
                   options.keep_special_tokens);
    }
    pattern.request = requests.emplace_back(std::make_shared<Request>(
        length, pattern.sampling.logprobs, stops.tokens, std::move(text), cancellations_));
    if (options.max_tokens == 0 || is_whole) {
      pattern.request->finish(is_whole ? FinishReason::stop : FinishReason::length);
    } else {
      sequences.push_back(std::make_shared<Sequence>(pattern));
    }
  }
  // Each is admitted after the one before it, whose pages it therefore finds.
  enqueue(sequences);
  return requests;
}

std::vector<float> Generator::logits(std::span<const std::int32_t> ids,
                                     const LogitsOptions& options) {
  check_prompt(ids, 0);
  const auto request = std::make_shared<Request>(
      std::ssize(ids), false, std::vector<std::int32_t>(), std::nullopt, cancellations_);
  request->logits.reserve(ids.size() * vocabulary_);
  const auto sequence =
      std::make_shared<Sequence>(Sequence{.request = request,
                                          .tokens = {ids.begin(), ids.end()},
                                          .wants_logits = true,
                                          .cache = {.root = root_for(1), .borrows = false}});
  enqueue({&sequence, 1});
  try {
    while (options.on_progress && !request->wait(kProgressInterval)) {
      options.on_progress(request->logits_done);
    }
  } catch (...) {
    request->cancel();
    throw;
  }
  request->result();
  return std::move(request->logits);
}

void Generator::enqueue(std::span<const SequencePtr> sequences) {
  {
    const std::lock_guard lock(mutex_);
    arrivals_.insert(arrivals_.end(), sequences.begin(), sequences.end());
  }
  wake_.notify_one();
}

void Generator::serve() {
  while (take_arrivals()) {
    try {
      advance();
    } catch (...) {
      // Pages were published for steps that may not have run.
      runner_.drain();
      in_flight_.reset();
      end_all(FinishReason::none, std::current_exception());
      runner_.cache().clear();
      if (speculation_) {
        speculation_->drafter().reset();
      }
    }
    report();
  }
  end_all(FinishReason::cancelled, nullptr);
  report();
}

/// Sleeps while there is nothing to do. False when the generator is to stop.
bool Generator::take_arrivals() {
  const bool is_busy = in_flight_ || scheduler_.running() + scheduler_.waiting() > 0;
  std::unique_lock lock(mutex_);
  wake_.wait(lock, [&] { return is_busy || stopping_ || !arrivals_.empty(); });
  for (SequencePtr& sequence : arrivals_) {
    scheduler_.add(std::move(sequence));
  }
  stats_.waiting_requests += std::ssize(arrivals_);
  arrivals_.clear();
  // Under the lock, so that each request that has raised the flag is among those just taken.
  has_cancellations_ = cancellations_->exchange(false);
  return !stopping_;
}

/// Queues the next step, and only then waits for the one before it, so the device never idles.
/// Only drafts interrupt that: they follow the latest tokens, and decide where the next step
/// starts.
void Generator::advance() {
  if (has_cancellations_) {
    scheduler_.end_if([&](Sequence& sequence) {
      const bool is_cancelled = sequence.request->is_cancelled();
      if (is_cancelled) {
        endings_.push_back({sequence.request, FinishReason::cancelled});
      }
      return is_cancelled;
    });
  }
  if (speculation_) {
    if (const std::vector<Drafter::Order> orders = speculation_->plan(scheduler_);
        !orders.empty()) {
      if (const std::optional<Flight> earlier = std::exchange(in_flight_, std::nullopt)) {
        complete(*earlier);
        return;
      }
      speculation_->draft(orders);
    }
  }
  std::optional<Flight> flight;
  if (Step step = scheduler_.schedule(); !step.entries.empty()) {
    flight = launch(std::move(step));
  }
  if (profile_.overlaps_steps && !(flight && flight->step.drafts > 0)) {
    std::swap(flight, in_flight_);
  }
  if (flight) {
    complete(*flight);
  }
}

Generator::Flight Generator::launch(Step step) {
  Runner::Ticket ticket = runner_.launch(step, [this] {
    if (const std::optional<Flight> earlier = std::exchange(in_flight_, std::nullopt)) {
      complete(*earlier);
    }
  });
  ++steps_;
  // There is one buffer of logits, which the next step overwrites.
  for (const Step::Entry& entry : step.entries) {
    Sequence& sequence = *entry.sequence;
    if (sequence.wants_logits) {
      std::vector<float>& logits = sequence.request->logits;
      logits.resize(entry.end() * vocabulary_);
      runner_.download_logits(entry.first_row, entry.rows, &logits[entry.start * vocabulary_]);
      sequence.request->logits_done = entry.end();
      if (entry.end() == sequence.length()) {
        endings_.push_back({sequence.request, FinishReason::length});
        scheduler_.end(sequence);
      }
    }
  }
  return {std::move(step), std::move(ticket)};
}

void Generator::complete(const Flight& flight) {
  runner_.wait(flight.ticket);
  for (const Step::Entry& entry : flight.step.entries) {
    Sequence& sequence = *entry.sequence;
    if (entry.drafts > 0) {
      verify(flight.ticket, entry);
    } else if (entry.rows > 0 && !sequence.wants_logits && !sequence.ended) {
      accept(sequence, runner_.choice(flight.ticket, entry));
    }
  }
}

/// Each row has chosen as a plain step would have, if the drafts before it were right. So the rows
/// count up to the first whose choice is not its draft.
void Generator::verify(const Runner::Ticket& ticket, const Step::Entry& entry) {
  Sequence& sequence = *entry.sequence;
  const auto chosen = [&](std::int64_t row) {
    return runner_.choice(ticket, entry, row).chosen.token;
  };
  std::int64_t right = 0;
  while (right < entry.drafts && chosen(right) == sequence.drafts[right]) {
    ++right;
  }
  if (chosen(right) < 0) {
    // A wrong draft may have overflowed, and spoilt the tokens before it.
    scheduler_.end_or_retry(sequence);
    return;
  }
  speculation_->drafter().learn(sequence, entry.drafts, right);
  scheduler_.keep_drafts(entry, right);
  std::int64_t row = 0;
  for (; row <= right && !sequence.ended; ++row) {
    accept(sequence, runner_.choice(ticket, entry, row));
  }
  sequence.request->count_drafts(entry.drafts, std::min(row, right));
  drafted_tokens_ += entry.drafts;
  accepted_tokens_ += std::min(row, right);
}

void Generator::accept(Sequence& sequence, Choice choice) {
  Ending ending{sequence.request};
  if (choice.chosen.token < 0) {
    if (!scheduler_.end_or_retry(sequence)) {
      ending.error = std::make_exception_ptr(why_nothing_was_chosen(sequence));
      endings_.push_back(std::move(ending));
    }
    return;
  }
  scheduler_.append(sequence, choice.chosen.token);
  try {
    if (sequence.request->add(std::move(choice), sequence.cached) ||
        completes_constraint(sequence)) {
      ending.reason = FinishReason::stop;
    } else if (std::ssize(sequence.tokens) == sequence.max_length) {
      ending.reason = FinishReason::length;
    } else {
      return;
    }
  } catch (const Error&) {
    // The tokenizer or the constraint refuses this request's text, which is no reason to end the
    // others.
    ending.error = std::current_exception();
  }
  endings_.push_back(std::move(ending));
  scheduler_.end(sequence);
}

void Generator::end_all(FinishReason reason, const std::exception_ptr& error) {
  scheduler_.end_if([&](Sequence& sequence) {
    endings_.push_back({sequence.request, reason, error});
    return true;
  });
}

void Generator::report() {
  {
    const std::lock_guard lock(mutex_);
    stats_.running_requests = scheduler_.running();
    stats_.waiting_requests = scheduler_.waiting();
    stats_.free_cache_tokens = runner_.cache().free_tokens();
    stats_.steps = steps_;
    stats_.drafted_tokens = drafted_tokens_;
    stats_.accepted_tokens = accepted_tokens_;
    stats_.preemptions = scheduler_.preemptions();
  }
  for (const Ending& ending : endings_) {
    if (ending.error) {
      ending.request->fail(ending.error);
    } else {
      ending.request->finish(ending.reason);
    }
  }
  endings_.clear();
}

}  // namespace treadle::engine
