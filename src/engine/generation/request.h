// A request's output: the generator's thread writes it, and any thread reads it.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "engine/generation/output_text.h"
#include "engine/generation/sampling.h"
#include "treadle/model.h"

namespace treadle::engine {

class Request {
 public:
  /// `stop_tokens` are sorted. cancel() raises `cancellations`, which requests share.
  Request(std::int64_t prompt_tokens, bool wants_logprobs, std::vector<std::int32_t> stop_tokens,
          std::optional<OutputText> text, std::shared_ptr<std::atomic<bool>> cancellations);

  // For any thread; see Generation.
  Completion read(std::chrono::milliseconds timeout);
  bool wait(std::chrono::milliseconds timeout);
  Completion result();
  void cancel();
  void on_ready(std::function<void()> callback);
  /// Whether this process is a fork of the one that runs the request. It must then never be
  /// destroyed, since its condition variables would wait for threads that are not there.
  bool is_inherited() const { return ::getpid() != process_; }

  // For the generator's thread.
  bool is_cancelled() const { return cancelled_; }
  /// Adds a token, and says whether it is a stop token or completes a stop string.
  bool add(Choice choice, std::int64_t cached_tokens);
  bool is_stop_token(std::int32_t token) const;
  void count_drafts(std::int64_t drafted, std::int64_t accepted);
  void finish(FinishReason reason);
  void fail(std::exception_ptr error);

  /// If the request is for logits: the generator fills these before it finishes, and counts rows.
  std::vector<float> logits;
  std::atomic<std::size_t> logits_done = 0;

 private:
  using Clock = std::chrono::steady_clock;

  bool has_ended() const { return output_.finish_reason != FinishReason::none || error_; }
  bool has_unread_tokens() const { return tokens_read_ < output_.tokens.size(); }
  std::unique_lock<std::mutex> lock_for_reader();
  /// Wakes the readers, and unlocks.
  void announce(std::unique_lock<std::mutex> lock);

  const pid_t process_ = ::getpid();
  const bool wants_logprobs_;
  const std::vector<std::int32_t> stop_tokens_;
  const Clock::time_point submitted_ = Clock::now();
  const std::shared_ptr<std::atomic<bool>> cancellations_;
  std::atomic<bool> cancelled_ = false;
  std::optional<OutputText> text_;

  std::mutex mutex_;
  // Two, so that a thread that waits for the end is not woken by each token.
  std::condition_variable progressed_;
  std::condition_variable ended_;
  std::function<void()> on_ready_;
  Completion output_;
  std::exception_ptr error_;
  std::size_t text_read_ = 0;
  std::size_t tokens_read_ = 0;
};

}  // namespace treadle::engine
