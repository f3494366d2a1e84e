#include "engine/generation/stop_strings.h"

#include <algorithm>
#include <utility>

#include "core/fail.h"
#include "text/utf8.h"

namespace treadle::engine {

StopStrings::StopStrings(std::vector<std::string> stops) : stops_(std::move(stops)) {
  // Every request's text is searched on the one thread that serves them all.
  constexpr std::size_t kMaxStops = 256;
  constexpr std::size_t kMaxStopBytes = 1024;
  if (stops_.size() > kMaxStops) {
    fail_invalid("there are {} stop strings, more than the limit of {}", stops_.size(), kMaxStops);
  }
  for (const std::string& stop : stops_) {
    if (stop.size() > kMaxStopBytes) {
      fail_invalid("a stop string has {} bytes, more than the limit of {}", stop.size(),
                   kMaxStopBytes);
    }
    if (stop.empty()) {
      fail_invalid("a stop string must not be empty");
    }
    if (valid_utf8_size(stop) < stop.size()) {
      fail_invalid("a stop string must be UTF-8");
    }
  }
}

std::string StopStrings::push(std::string_view piece) {
  return take(piece, true);
}

std::string StopStrings::push_unseen(std::string_view piece) {
  return take(piece, false);
}

bool StopStrings::any_contains(std::string_view piece) const {
  return std::ranges::any_of(
      stops_, [&](const std::string& stop) { return stop.find(piece) != std::string::npos; });
}

std::string StopStrings::take(std::string_view piece, bool is_seen) {
  if (found_) {
    return {};
  }
  held_ += piece;
  seen_.resize(held_.size(), is_seen);
  std::size_t end = std::string::npos;
  for (const std::string& stop : stops_) {
    end = std::min(end, held_.find(stop));
  }
  found_ = end != std::string::npos;
  if (!found_) {
    const auto goes_on = [&](std::string_view stop) {
      return stop.starts_with(std::string_view(held_).substr(end));
    };
    end = 0;
    while (end < held_.size() && std::none_of(stops_.begin(), stops_.end(), goes_on)) {
      ++end;
    }
  }
  return release(end);
}

std::string StopStrings::release(std::size_t count) {
  std::string text;
  for (std::size_t index = 0; index < count; ++index) {
    if (seen_[index]) {
      text += held_[index];
    }
  }
  held_.erase(0, count);
  seen_.erase(seen_.begin(), seen_.begin() + static_cast<std::ptrdiff_t>(count));
  return text;
}

std::string StopStrings::finish() {
  return release(found_ ? 0 : held_.size());
}

}  // namespace treadle::engine
