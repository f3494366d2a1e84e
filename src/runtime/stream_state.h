#pragma once

#include <atomic>
#include <mutex>
#include <unordered_set>

#include "backends/backend.h"
#include "core/fork.h"

namespace treadle::runtime {

struct GraphState {
  backend::Device* device = nullptr;
  std::shared_ptr<const backend::Recording> recording;
  std::shared_ptr<backend::Graph> graph;  ///< Null if nothing was recorded.
};

/// What a Stream refers to: a back end's stream or a graph being recorded, with what is the same on
/// every back end (the lock, the workspace, the trace and the report of faults).
class StreamState : public std::enable_shared_from_this<StreamState> {
 public:
  StreamState(backend::Device& device, std::shared_ptr<backend::Stream> stream);
  /// Records.
  explicit StreamState(backend::Device& device);

  backend::Device& device() const { return device_; }
  void* native_handle() const { return stream_ ? stream_->native_handle() : nullptr; }

  /// Throws in a forked child if the stream is of its parent's GPU.
  void check_process() const;

  std::shared_ptr<backend::Memory> allocate(std::int64_t bytes);
  /// Reports earlier faults, then runs or records `kernel`, which is null for empty work. Without a
  /// workspace in `arguments`, it gets the stream's.
  void submit(const backend::KernelPtr& kernel, backend::Arguments arguments);
  void replay(const GraphState& graph);
  void synchronize();
  void check();

  /// Reports earlier faults, then calls `action` with the back end's stream. A graph cannot record
  /// that, so a recording stream refuses it in the name of `operation`.
  template <typename Action>
  auto with_backend(const char* operation, const Action& action) {
    const auto lock = locked();
    backend::Stream& stream = live_stream(operation);
    report_faults();
    return action(stream);
  }

  /// Sends later launches to `trace`, which may be null, and returns where they went before.
  std::vector<Launch>* exchange_trace(std::vector<Launch>* trace);

  /// Has a recording use the workspace of `owner`.
  void share_workspace(StreamState& owner);
  /// Ends a recording. The stream refuses work from then on.
  std::shared_ptr<backend::Recording> finish_recording();

 private:
  /// Throws, in place of waiting for ever, in a forked child that cannot use the stream.
  std::unique_lock<std::timed_mutex> locked();
  backend::Stream& live_stream(const char* operation) const;
  void report_faults();
  void add_to_trace(const backend::Kernel& kernel);
  void record(const backend::KernelPtr& kernel, const backend::Arguments& arguments);
  const std::shared_ptr<backend::Memory>& own_workspace(std::int64_t bytes);

  backend::Device& device_;
  const std::shared_ptr<backend::Stream> stream_;  ///< Null for a recording stream.
  std::timed_mutex mutex_;
  /// The fork depth of the process that took the lock last, or that made the stream.
  std::atomic<int> locked_at_depth_ = fork_depth();
  /// The last is the one in use. The others stay, since a graph that the caller captured from the
  /// native stream may still point into them.
  std::vector<std::shared_ptr<backend::Memory>> workspaces_;
  std::vector<Launch>* trace_ = nullptr;
  std::shared_ptr<backend::Recording> recording_;
  std::unordered_set<const backend::Memory*> recorded_memory_;
  std::shared_ptr<StreamState> workspace_owner_;  ///< Null if the recording is to have its own.
};

}  // namespace treadle::runtime
