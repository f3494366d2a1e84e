#include "server/metrics.h"

#include <fmt/format.h>

#include <algorithm>

#include "server/replies.h"

namespace treadle::server {

void Histogram::add(double seconds) {
  ++counts_[std::ranges::lower_bound(kBounds, seconds) - kBounds.begin()];
  sum_ += seconds;
}

void Histogram::write(std::string_view name, std::string_view labels, std::string& text) const {
  std::int64_t total = 0;
  for (std::size_t index = 0; index < counts_.size(); ++index) {
    total += counts_[index];
    text += fmt::format("treadle_{}_bucket{{{},le=\"{}\"}} {}\n", name, labels,
                        index < kBounds.size() ? fmt::to_string(kBounds[index]) : "+Inf", total);
  }
  text += fmt::format("treadle_{0}_sum{{{1}}} {2}\ntreadle_{0}_count{{{1}}} {3}\n", name, labels,
                      sum_, total);
}

std::string to_prometheus(const MetricsSnapshot& snapshot) {
  using Generator = MetricsSnapshot::Generator;
  std::string text;
  const auto declare = [&](std::string_view name, std::string_view help) {
    const std::string_view type = name.ends_with("_total")     ? "counter"
                                  : name.ends_with("_seconds") ? "histogram"
                                                               : "gauge";
    text += fmt::format("# HELP treadle_{0} {1}\n# TYPE treadle_{0} {2}\n", name, help, type);
  };
  const auto label = [](const Generator& each) { return "model=" + json_string(each.name); };
  const auto values = [&](std::string_view name, std::string_view help, auto part, auto field) {
    declare(name, help);
    for (const Generator& each : snapshot.generators) {
      text += fmt::format("treadle_{}{{{}}} {}\n", name, label(each), each.*part.*field);
    }
  };
  const auto times = [&](std::string_view name, std::string_view help, auto field) {
    declare(name, help);
    for (const Generator& each : snapshot.generators) {
      (each.metrics.*field).write(name, label(each), text);
    }
  };

  declare("requests_total", "Requests that have ended; status 499 if the client left.");
  for (const auto& [key, count] : snapshot.requests) {
    text += fmt::format("treadle_requests_total{{route=\"{}\",status=\"{}\"}} {}\n", key.first,
                        key.second, count);
  }
  declare("connections", "Open connections.");
  text += fmt::format("treadle_connections {}\n", snapshot.connections);
  declare("queue_length", "Completions and other requests that count against --max-queue.");
  text += fmt::format("treadle_queue_length {}\n", snapshot.queued);

  const auto stats = &Generator::stats;
  values("running_sequences", "Sequences in the batch.", stats, &ModelStats::running_requests);
  values("waiting_sequences", "Sequences not yet in it.", stats, &ModelStats::waiting_requests);
  values("cache_tokens", "The K/V cache's size.", stats, &ModelStats::cache_tokens);
  values("free_cache_tokens", "What no sequence holds.", stats, &ModelStats::free_cache_tokens);
  values("steps_total", "Steps of the engine.", stats, &ModelStats::steps);
  values("preemptions_total", "Sequences that gave up pages.", stats, &ModelStats::preemptions);
  values("drafted_tokens_total", "Drafts verified.", stats, &ModelStats::drafted_tokens);
  values("accepted_tokens_total", "Those that were right.", stats, &ModelStats::accepted_tokens);
  const auto own = &Generator::metrics;
  values("prompt_tokens_total", "Tokens of prompts.", own, &ModelMetrics::prompt_tokens);
  values("cached_tokens_total", "Those found in the cache.", own, &ModelMetrics::cached_tokens);
  values("generated_tokens_total", "Tokens generated.", own, &ModelMetrics::generated_tokens);
  times("time_to_first_token_seconds", "From submission.", &ModelMetrics::first_token);
  times("time_per_token_seconds", "Each completion's mean.", &ModelMetrics::per_token);
  return text;
}

}  // namespace treadle::server
