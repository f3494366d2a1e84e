// Selects the cases, runs them on threads, and reports.
#include "selftest/selftest.h"

#include <fnmatch.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "core/fail.h"
#include "selftest/harness.h"
#include "treadle/experimental.h"

namespace treadle::selftest {
namespace {

using Clock = std::chrono::steady_clock;

/// A case that runs this long is named, in case it hangs.
constexpr double kSlowSeconds = 20.0;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// The value of `key` in "key=value,key=value", or nothing.
std::string setting_of(const std::string& settings, const std::string& key) {
  const std::size_t found = ("," + settings).find("," + key + "=");
  if (found == std::string::npos) {
    return {};
  }
  const std::size_t start = found + key.size() + 1;
  return settings.substr(start, settings.find(',', start) - start);
}

bool is_selected(const std::string& name, const std::vector<std::string>& filters) {
  bool has_inclusion = false;
  bool included = false;
  for (const std::string& filter : filters) {
    const bool excludes = filter.starts_with('!');
    const std::string pattern = filter.substr(excludes ? 1 : 0);
    const std::string folder = pattern + (pattern.ends_with('/') ? "*" : "/*");
    const bool matches = fnmatch(pattern.c_str(), name.c_str(), 0) == 0 ||
                         fnmatch(folder.c_str(), name.c_str(), 0) == 0;
    if (excludes && matches) {
      return false;
    }
    has_inclusion = has_inclusion || !excludes;
    included = included || matches;
  }
  return included || !has_inclusion;
}

/// Whether a case forces a choice that the run forces otherwise.
bool conflicts(const std::string& own, const std::string& forced) {
  return std::ranges::any_of(std::initializer_list<const char*>{"route", "family", "splits"},
                             [&](const char* key) {
                               const std::string mine = setting_of(own, key);
                               const std::string theirs = setting_of(forced, key);
                               return !mine.empty() && !theirs.empty() && mine != theirs;
                             });
}

std::vector<Case> select_cases(DeviceKind kind, const Options& options) {
  Suite suite{.device_kind = kind};
  add_tensor_cases(suite);
  add_matmul_cases(suite);
  add_quantized_cases(suite);
  add_elementwise_cases(suite);
  add_route_cases(suite);
  add_experts_cases(suite);
  add_fp8_cases(suite);
  add_attention_cases(suite);
  add_layer_cases(suite);
  add_append_cases(suite);
  add_recurrent_cases(suite);
  add_sample_cases(suite);
  add_invariance_cases(suite);
  add_runtime_cases(suite);

  std::vector<Case> selected;
  int number = 0;
  for (Case& candidate : suite.cases) {
    if (candidate.size > options.size || !is_selected(candidate.name, options.filters) ||
        conflicts(candidate.force, options.force) ||
        number++ % options.shard_count != options.shard) {
      continue;
    }
    if (!options.force.empty()) {
      candidate.force = options.force + (candidate.force.empty() ? "" : ",") + candidate.force;
    }
    selected.push_back(std::move(candidate));
  }
  return selected;
}

enum class Verdict { passed, failed, skipped };

struct Outcome {
  Verdict verdict = Verdict::passed;
  std::string message;
  std::vector<Launch> launches;
  bool device_lost = false;
};

bool still_works(Device device) {
  try {
    Stream stream(device);
    const Tensor probe = Tensor::empty({1}, DType::i32, stream);
    std::int32_t value = 0;
    download(probe, &value, stream);
    return true;
  } catch (const Error&) {
    return false;
  }
}

/// `stream` is reused from case to case, but not after one that may have left a fault in it.
Outcome run_case(const Case& test, Device device, Size size, std::optional<Stream>& stream) {
  Outcome outcome{.verdict = Verdict::failed};
  std::optional<Context> context;
  try {
    if (!stream) {
      stream.emplace(device);
    }
    context.emplace(Context{device, *stream, size, Random(hash(test.name)), {}, test.force});
    const experimental::ForceConfig forced(test.force);
    test.body(*context);
    stream->synchronize();
    outcome.verdict = Verdict::passed;
  } catch (const Failure& failure) {
    outcome.message = failure.message;
  } catch (const Skip& skip) {
    outcome = {Verdict::skipped, skip.reason};
  } catch (const Error& error) {
    outcome.message = error.what();
    if (error.code() == ErrorCode::unsupported && !test.force.empty()) {
      outcome.verdict = Verdict::skipped;
    }
    outcome.device_lost = error.code() == ErrorCode::device_failure && !still_works(device);
  } catch (const std::exception& error) {
    outcome.message = error.what();
  }
  if (context) {
    outcome.launches = std::move(context->launches);
  }
  if (outcome.verdict == Verdict::failed) {
    stream.reset();
  }
  return outcome;
}

class Runner {
 public:
  Runner(Device device, const Options& options, std::vector<Case> cases, std::FILE* report)
      : device_(device), options_(options), cases_(std::move(cases)), report_(report) {}

  Summary run() {
    std::vector<std::thread> workers;
    workers.reserve(options_.jobs);
    active_workers_ = options_.jobs;
    for (int job = 0; job < options_.jobs; ++job) {
      workers.emplace_back([this] { work(); });
    }
    watch();
    for (std::thread& worker : workers) {
      worker.join();
    }
    summary_.skipped += static_cast<int>(cases_.size() - next_);
    for (const auto& [route, ran] : forced_routes_) {
      if (!ran && summary_.suspects.empty()) {
        print(fmt::format("FAIL route={} was forced, but never ran", route));
        ++summary_.failed;
      }
    }
    print_summary();
    return summary_;
  }

 private:
  struct Running {
    Clock::time_point start;
    bool named = false;
  };

  void print(const std::string& line) const {
    std::fputs((line + "\n").c_str(), report_);
    std::fflush(report_);
  }

  void print_summary() const {
    print(fmt::format("{} passed, {} failed, {} skipped", summary_.passed, summary_.failed,
                      summary_.skipped));
  }

  void work() {
    std::optional<Stream> stream;
    std::unique_lock lock(mutex_);
    while (next_ < cases_.size() && summary_.suspects.empty()) {
      const Case& test = cases_[next_++];
      running_[&test] = {Clock::now()};
      if (options_.verbose) {
        print("run  " + test.name);
      }
      lock.unlock();
      const Outcome outcome = run_case(test, device_, options_.size, stream);
      lock.lock();
      record(test, outcome);
      running_.erase(&test);
    }
    --active_workers_;
    worker_ended_.notify_all();
  }

  void record(const Case& test, const Outcome& outcome) {
    const std::string route = setting_of(test.force, "route");
    if (!route.empty()) {
      forced_routes_[route] |= std::ranges::any_of(
          outcome.launches, [&](const Launch& launch) { return launch.route == route; });
    }
    if (outcome.device_lost && !summary_.suspects.empty()) {
      ++summary_.skipped;
      return;
    }
    const char* label = "ok  ";
    if (outcome.verdict == Verdict::passed) {
      ++summary_.passed;
    } else if (outcome.verdict == Verdict::skipped) {
      ++summary_.skipped;
      label = "skip";
    } else {
      ++summary_.failed;
      label = "FAIL";
    }
    if (outcome.verdict == Verdict::failed || options_.verbose) {
      std::string text =
          fmt::format("{} {} ({:.2f} s)", label, test.name, seconds_since(running_[&test].start));
      for (const Launch& launch : outcome.launches) {
        text += fmt::format("\n     {} {} {}x{}x{} {}", launch.kernel, launch.route, launch.grid[0],
                            launch.grid[1], launch.grid[2], launch.config);
      }
      print(outcome.message.empty() ? text : text + "\n     " + outcome.message);
    }
    if (outcome.device_lost) {
      print("The device no longer works, so the run ends here. These cases were running:");
      for (const auto& [suspect, progress] : running_) {
        summary_.suspects.push_back(suspect->name);
        print("     " + suspect->name);
      }
    }
  }

  /// Names slow cases until the workers have ended.
  void watch() {
    std::unique_lock lock(mutex_);
    while (active_workers_ > 0) {
      worker_ended_.wait_for(lock, std::chrono::seconds(1));
      for (auto& [test, progress] : running_) {
        const double seconds = seconds_since(progress.start);
        if (options_.timeout_seconds > 0 && seconds > options_.timeout_seconds) {
          give_up();
        }
        if (seconds > kSlowSeconds && !progress.named) {
          progress.named = true;
          print(fmt::format("still running after {:.0f} s: {}", seconds, test->name));
        }
      }
    }
  }

  /// A thread that hangs cannot be stopped, so the process ends.
  [[noreturn]] void give_up() {
    for (const auto& [test, progress] : running_) {
      print(fmt::format("FAIL {} has not ended after {:.1f} s", test->name,
                        seconds_since(progress.start)));
      ++summary_.failed;
    }
    summary_.skipped += static_cast<int>(cases_.size() - next_);
    print_summary();
    std::_Exit(1);
  }

  const Device device_;
  const Options& options_;
  const std::vector<Case> cases_;
  std::FILE* const report_;

  std::mutex mutex_;
  std::condition_variable worker_ended_;
  std::size_t next_ = 0;
  int active_workers_ = 0;
  std::map<const Case*, Running> running_;
  std::map<std::string, bool> forced_routes_;  ///< Whether each has run.
  Summary summary_;
};

}  // namespace

Summary run(Device device, const Options& options, std::FILE* report) {
  if (options.jobs < 1 || options.jobs > 1024) {
    fail_invalid("selftest: expected 1 to 1024 jobs, got {}", options.jobs);
  }
  if (options.shard < 0 || options.shard >= options.shard_count) {
    fail_invalid("selftest: expected a shard from 0 to {}, got {}", options.shard_count - 1,
                 options.shard);
  }
  Options effective = options;
  const char* environment = std::getenv("TREADLE_FORCE_CONFIG");
  if (effective.force.empty() && environment != nullptr) {
    effective.force = environment;
  }
  const experimental::ForceConfig checked_settings(effective.force);

  std::vector<Case> cases = select_cases(device.info().kind, effective);
  if (cases.empty()) {
    fail_invalid("selftest: no case of this size matches the filters");
  }
  if (options.list) {
    for (const Case& test : cases) {
      std::fputs((test.name + "\n").c_str(), report);
    }
    return {};
  }
  if (options.jobs > 1) {
    // Neighbours share kernels: apart, they do not all wait for one compilation.
    std::vector<Case> shuffled;
    for (const std::int64_t index : Random(0).permutation(std::ssize(cases))) {
      shuffled.push_back(std::move(cases[index]));
    }
    cases = std::move(shuffled);
  }
  return Runner(device, effective, std::move(cases), report).run();
}

}  // namespace treadle::selftest
