// Serves a decoder's requests from one thread of its own.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "engine/drafts/speculation.h"
#include "engine/generation/generation_config.h"
#include "engine/generation/request.h"
#include "engine/generation/runner.h"
#include "engine/generation/scheduler.h"
#include "engine/grammar/constraints.h"

namespace treadle::engine {

/// Thread-safe. Destroying it cancels the requests that are left.
class Generator {
 public:
  /// `drafts` counts only if the profile allows some.
  Generator(Decoder decoder, GenerationConfig config, std::optional<Tokenizer> tokenizer,
            const Profile& profile, const ModelOptions& options, DraftSource drafts = {});
  ~Generator();

  std::int64_t max_context() const { return runner_.max_context(); }
  /// For the end of a message: why the context is shorter than the model's, if it is.
  std::string context_note() const;
  ModelStats stats() const;
  void warm_up();

  std::shared_ptr<Request> submit(std::span<const std::int32_t> prompt,
                                  const GenerateOptions& options);
  std::vector<std::shared_ptr<Request>> submit_all(std::span<const std::int32_t> prompt,
                                                   const GenerateOptions& options);
  std::vector<float> logits(std::span<const std::int32_t> ids, const LogitsOptions& options = {});

 private:
  struct Flight {
    Step step;
    Runner::Ticket ticket;
  };
  /// A request's end, told to its caller once stats() shows its pages as free.
  struct Ending {
    std::shared_ptr<Request> request;
    FinishReason reason = FinishReason::none;
    std::exception_ptr error;
  };

  void check_prompt(std::span<const std::int32_t> prompt, std::int64_t room) const;
  std::optional<PrefixId> root_for(std::int64_t completions);
  void enqueue(std::span<const SequencePtr> sequences);

  // The generator's own thread runs these.
  void serve();
  bool take_arrivals();
  void advance();
  Flight launch(Step step);
  void complete(const Flight& flight);
  void verify(const Runner::Ticket& ticket, const Step::Entry& entry);
  void accept(Sequence& sequence, Choice choice);
  void end_all(FinishReason reason, const std::exception_ptr& error);
  void report();

  const std::int64_t vocabulary_;
  const std::int64_t model_context_;
  const GenerationConfig config_;
  const std::optional<Tokenizer> tokenizer_;
  const Profile profile_;
  const bool reuses_prefixes_;
  const std::shared_ptr<std::atomic<bool>> cancellations_ =
      std::make_shared<std::atomic<bool>>(false);
  std::atomic<std::uint64_t> next_seed_;
  std::atomic<PrefixId> next_private_root_ = kFirstPrivateRoot;

  grammar::Constraints constraints_{tokenizer_, vocabulary_};

  Runner runner_;
  std::optional<Speculation> speculation_;
  Scheduler scheduler_;
  std::optional<Flight> in_flight_;
  std::vector<Ending> endings_;
  bool has_cancellations_ = false;
  std::int64_t steps_ = 0;
  std::int64_t drafted_tokens_ = 0;
  std::int64_t accepted_tokens_ = 0;

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<SequencePtr> arrivals_;
  bool stopping_ = false;
  ModelStats stats_;

  std::thread thread_;
};

}  // namespace treadle::engine
