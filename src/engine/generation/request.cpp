#include "engine/generation/request.h"

#include <algorithm>
#include <utility>

#include "core/fail.h"

namespace treadle::engine {
namespace {

/// Keeps a deadline inside the clock's range.
std::chrono::milliseconds bounded(std::chrono::milliseconds timeout) {
  return std::clamp<std::chrono::milliseconds>(timeout, {}, std::chrono::hours(24 * 365 * 50));
}

/// For a list that has an entry for each token, or none at all.
template <typename Value>
std::vector<Value> from(std::size_t first, const std::vector<Value>& values) {
  return {values.begin() + static_cast<std::ptrdiff_t>(std::min(first, values.size())),
          values.end()};
}

}  // namespace

Request::Request(std::int64_t prompt_tokens, bool wants_logprobs,
                 std::vector<std::int32_t> stop_tokens, std::optional<OutputText> text,
                 std::shared_ptr<std::atomic<bool>> cancellations)
    : wants_logprobs_(wants_logprobs),
      stop_tokens_(std::move(stop_tokens)),
      cancellations_(std::move(cancellations)),
      text_(std::move(text)),
      output_{.prompt_tokens = prompt_tokens} {}

/// In a forked process nobody will write the request again, nor release a lock that they held.
std::unique_lock<std::mutex> Request::lock_for_reader() {
  if (!is_inherited()) {
    return std::unique_lock(mutex_);
  }
  std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || !has_ended()) {
    fail_invalid(
        "this generation was under way when the process was forked, and goes on only in the "
        "parent");
  }
  return lock;
}

Completion Request::read(std::chrono::milliseconds timeout) {
  auto lock = lock_for_reader();
  progressed_.wait_for(lock, bounded(timeout), [&] { return has_unread_tokens() || has_ended(); });
  if (error_ && !has_unread_tokens()) {
    std::rethrow_exception(error_);
  }
  Completion piece{.text = output_.text.substr(text_read_),
                   .tokens = from(tokens_read_, output_.tokens),
                   .logprobs = from(tokens_read_, output_.logprobs),
                   .finish_reason = output_.finish_reason,
                   .prompt_tokens = output_.prompt_tokens,
                   .cached_tokens = output_.cached_tokens,
                   .prefill_seconds = output_.prefill_seconds,
                   .decode_seconds = output_.decode_seconds,
                   .top_logprobs = from(tokens_read_, output_.top_logprobs),
                   .drafted_tokens = output_.drafted_tokens,
                   .accepted_tokens = output_.accepted_tokens};
  text_read_ = output_.text.size();
  tokens_read_ = output_.tokens.size();
  return piece;
}

bool Request::wait(std::chrono::milliseconds timeout) {
  auto lock = lock_for_reader();
  return has_ended() || (timeout.count() > 0 &&
                         ended_.wait_for(lock, bounded(timeout), [&] { return has_ended(); }));
}

Completion Request::result() {
  auto lock = lock_for_reader();
  ended_.wait(lock, [&] { return has_ended(); });
  if (error_) {
    std::rethrow_exception(error_);
  }
  return output_;
}

void Request::cancel() {
  if (is_inherited()) {
    return;
  }
  const std::lock_guard lock(mutex_);
  if (!has_ended()) {
    cancelled_ = true;
    *cancellations_ = true;
  }
}

void Request::on_ready(std::function<void()> callback) {
  auto lock = lock_for_reader();
  if (!has_unread_tokens() && !has_ended()) {
    std::swap(on_ready_, callback);
  } else if (callback) {
    lock.unlock();
    callback();
  }
}

void Request::announce(std::unique_lock<std::mutex> lock) {
  const std::function<void()> callback = std::exchange(on_ready_, nullptr);
  progressed_.notify_all();
  if (has_ended()) {
    ended_.notify_all();
  }
  lock.unlock();
  try {
    if (callback) {
      callback();
    }
  } catch (...) {
    // That abandons this request alone.
    cancel();
    fail(std::current_exception());
  }
}

bool Request::add(Choice choice, std::int64_t cached_tokens) {
  const auto [token, logprob] = choice.chosen;
  const bool is_stop = is_stop_token(token);
  const std::string text = text_ ? text_->push(token, is_stop) : "";
  const double seconds = std::chrono::duration<double>(Clock::now() - submitted_).count();
  std::unique_lock lock(mutex_);
  if (output_.tokens.empty()) {
    output_.prefill_seconds = seconds;
    output_.cached_tokens = cached_tokens;
  }
  output_.decode_seconds = seconds - output_.prefill_seconds;
  output_.text += text;
  output_.tokens.push_back(token);
  if (wants_logprobs_) {
    output_.logprobs.push_back(logprob);
  }
  if (!choice.likeliest.empty()) {
    output_.top_logprobs.push_back(std::move(choice.likeliest));
  }
  announce(std::move(lock));
  return is_stop || (text_ && text_->has_stopped());
}

bool Request::is_stop_token(std::int32_t token) const {
  return std::ranges::binary_search(stop_tokens_, token);
}

void Request::count_drafts(std::int64_t drafted, std::int64_t accepted) {
  const std::lock_guard lock(mutex_);
  output_.drafted_tokens += drafted;
  output_.accepted_tokens += accepted;
}

void Request::finish(FinishReason reason) {
  std::string text;
  try {
    text = text_ ? text_->finish() : "";
  } catch (const Error&) {
    fail(std::current_exception());
    return;
  }
  std::unique_lock lock(mutex_);
  output_.text += text;
  output_.finish_reason = text_ && text_->has_stopped() ? FinishReason::stop : reason;
  announce(std::move(lock));
}

void Request::fail(std::exception_ptr error) {
  std::unique_lock lock(mutex_);
  error_ = std::move(error);
  announce(std::move(lock));
}

}  // namespace treadle::engine
