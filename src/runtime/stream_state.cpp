#include "runtime/stream_state.h"

#include <chrono>

#include "core/fail.h"

namespace treadle::runtime {
namespace {

std::string describe_faults(std::uint32_t report) {
  struct Wording {
    backend::Fault fault;
    const char* cause;
    const char* unit;
    const char* effect;
  };
  static constexpr Wording kWordings[] = {
      {backend::kBadPage, "attention met a page id outside its pool in page_table", "sequence",
       "and gave NaN for that sequence (to flash_attn, that is block_table)"},
      {backend::kBadPool, "attention met a pool index outside the list in pool_index", "sequence",
       "and gave NaN for that sequence"},
      {backend::kBadLength,
       "attention met a length that is negative, or beyond its page table row, max_q_len or "
       "max_kv_len, in kv_lens or the starts",
       "sequence",
       "and gave NaN for that sequence (to flash_attn, cache_seqlens and the new keys do not fit "
       "block_table or the cache)"},
      {backend::kBadStarts, "sequence starts ran backwards or outside their tensor", "sequence",
       "and the result holds NaN"},
      {backend::kBadSlot, "append_kv met a slot outside the pool in slots", "token",
       "and did not write that token"},
      {backend::kBadState,
       "gated_delta_rule or causal_conv1d met a slot outside the state in slots", "sequence",
       "and gave NaN for that sequence"},
      {backend::kBadRowId, "gather met an id outside its table in ids", "row",
       "and that row is not valid"},
      {backend::kBadToken, "sample met an id outside the vocabulary in a row's history or bias",
       "row", "and chose -1 there"},
      {backend::kBadExpert, "experts met an id outside the experts in ids", "token",
       "and gave NaN for that token"},
  };
  const std::uint32_t place = report >> backend::kFaultBits;
  std::string text;
  for (const auto& [fault, cause, unit, effect] : kWordings) {
    if ((report & fault) != 0) {
      text += fmt::format("{}{}{}, {}", text.empty() ? "" : "; ", cause,
                          place == 0 ? "" : fmt::format(", at {} {}", unit, place - 1), effect);
    }
  }
  return text;
}

}  // namespace

StreamState::StreamState(backend::Device& device, std::shared_ptr<backend::Stream> stream)
    : device_(device), stream_(std::move(stream)) {}

StreamState::StreamState(backend::Device& device)
    : device_(device), recording_(std::make_shared<backend::Recording>()) {}

std::shared_ptr<backend::Memory> StreamState::allocate(std::int64_t bytes) {
  const auto lock = locked();
  return stream_ ? stream_->allocate(bytes) : device_.allocate(bytes);
}

void StreamState::submit(const backend::KernelPtr& kernel, backend::Arguments arguments) {
  const auto lock = locked();
  report_faults();
  if (!kernel) {
    return;
  }
  if (stream_) {
    const std::int64_t workspace_bytes = kernel->workspace_bytes();
    if (!arguments.workspace && workspace_bytes > 0) {
      arguments.workspace = {own_workspace(workspace_bytes).get(), 0};
    }
    stream_->submit(kernel, arguments);
  } else {
    record(kernel, arguments);
  }
  add_to_trace(*kernel);
}

void StreamState::replay(const GraphState& graph) {
  if (graph.device != &device_) {
    fail_invalid("Graph::replay: the graph was recorded for {}, but the stream is on {}",
                 graph.device->info().name, device_.info().name);
  }
  const auto lock = locked();
  report_faults();
  if (!stream_) {
    for (const backend::Step& step : graph.recording->steps) {
      record(step.kernel, {step.operands, step.workspace});
    }
  } else if (graph.graph) {
    graph.graph->replay(*stream_);
  }
  if (trace_ != nullptr) {
    for (const backend::Step& step : graph.recording->steps) {
      add_to_trace(*step.kernel);
    }
  }
}

void StreamState::synchronize() {
  check_process();
  live_stream("Stream::synchronize").synchronize();
  check();
}

void StreamState::check() {
  const auto lock = locked();
  report_faults();
}

std::vector<Launch>* StreamState::exchange_trace(std::vector<Launch>* trace) {
  const auto lock = locked();
  return std::exchange(trace_, trace);
}

void StreamState::share_workspace(StreamState& owner) {
  if (stream_ || !owner.stream_ || &owner.device_ != &device_) {
    fail_invalid(
        "share_workspace: expected a stream that records, and one of its device that runs");
  }
  const auto lock = locked();
  workspace_owner_ = owner.shared_from_this();
}

std::shared_ptr<backend::Recording> StreamState::finish_recording() {
  const auto lock = locked();
  std::shared_ptr<backend::Recording> recording = std::move(recording_);
  std::int64_t workspace_bytes = 0;
  for (const backend::Step& step : recording->steps) {
    if (!step.workspace) {
      workspace_bytes = std::max(workspace_bytes, step.kernel->workspace_bytes());
    }
  }
  if (workspace_bytes > 0) {
    const auto owner_lock = workspace_owner_ ? workspace_owner_->locked() : decltype(lock)();
    recording->memory.push_back(
        (workspace_owner_ ? *workspace_owner_ : *this).own_workspace(workspace_bytes));
    for (backend::Step& step : recording->steps) {
      if (!step.workspace) {
        step.workspace = {recording->memory.back().get(), 0};
      }
    }
  }
  return recording;
}

void StreamState::check_process() const {
  if (locked_at_depth_ != fork_depth() && device_.info().kind != DeviceKind::cpu) {
    fail_unsupported("{} was opened before this process forked; start the child without fork",
                     device_.info().name);
  }
}

std::unique_lock<std::timed_mutex> StreamState::locked() {
  // Long enough for a thread of this process that has just taken the lock to say so.
  constexpr std::chrono::milliseconds kPatience{250};
  check_process();
  std::unique_lock lock(mutex_, std::defer_lock);
  if (locked_at_depth_ != fork_depth() && !lock.try_lock_for(kPatience) &&
      locked_at_depth_ != fork_depth()) {
    fail_invalid("another thread was using this stream when the process forked; make a new one");
  }
  if (!lock) {
    lock.lock();
  }
  locked_at_depth_.store(fork_depth(), std::memory_order_relaxed);
  return lock;
}

backend::Stream& StreamState::live_stream(const char* operation) const {
  if (!stream_) {
    fail_invalid("{}: a graph can record only operations and replays; call this outside it",
                 operation);
  }
  return *stream_;
}

void StreamState::report_faults() {
  const std::uint32_t faults = stream_ ? stream_->take_faults() : 0;
  if (faults != 0) {
    fail_invalid("earlier work on this stream: {}", describe_faults(faults));
  }
}

void StreamState::add_to_trace(const backend::Kernel& kernel) {
  if (trace_ != nullptr) {
    for (Launch& launch : kernel.launches()) {
      trace_->push_back(std::move(launch));
    }
  }
}

void StreamState::record(const backend::KernelPtr& kernel, const backend::Arguments& arguments) {
  if (!recording_) {
    fail_invalid("Graph::record: its stream cannot be used after the recording has ended");
  }
  const auto keep = [&](const backend::Operand& operand) {
    if (operand && recorded_memory_.insert(operand.memory).second) {
      recording_->memory.push_back(operand.memory->shared_from_this());
    }
  };
  std::for_each(arguments.operands.begin(), arguments.operands.end(), keep);
  keep(arguments.workspace);
  recording_->steps.push_back(
      {kernel, {arguments.operands.begin(), arguments.operands.end()}, arguments.workspace});
}

const std::shared_ptr<backend::Memory>& StreamState::own_workspace(std::int64_t bytes) {
  const std::int64_t held = workspaces_.empty() ? 0 : workspaces_.back()->bytes;
  if (held < bytes) {
    // Doubling bounds what the outgrown ones hold to the size of the last.
    workspaces_.push_back(device_.allocate(std::max(bytes, 2 * held)));
  }
  return workspaces_.back();
}

}  // namespace treadle::runtime
