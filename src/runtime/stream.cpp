#include "treadle/stream.h"

#include "backends/recording.h"
#include "core/fail.h"
#include "runtime/access.h"
#include "runtime/stream_state.h"
#include "treadle/experimental.h"

namespace treadle {

using runtime::Access;
using runtime::StreamState;

bool Event::done() const {
  return event_->done();
}

void Event::synchronize() const {
  event_->synchronize();
}

double Event::seconds_since(const Event& earlier) const {
  if (&event_->device() != &earlier.event_->device()) {
    fail_invalid("Event::seconds_since: expected events of one device, got {} and {}",
                 event_->device().info().name, earlier.event_->device().info().name);
  }
  earlier.synchronize();
  synchronize();
  return event_->seconds_since(*earlier.event_);
}

Stream::Stream(Device device)
    : state_(std::make_shared<StreamState>(Access::backend(device),
                                           Access::backend(device).create_stream())) {}

Stream Stream::borrow(Device device, void* native_handle) {
  backend::Device& owner = Access::backend(device);
  return Stream(std::make_shared<StreamState>(owner, owner.borrow_stream(native_handle)));
}

Device Stream::device() const {
  return Access::handle(state_->device());
}

void* Stream::native_handle() const {
  return state_->native_handle();
}

void Stream::synchronize() {
  state_->synchronize();
}

void Stream::check() {
  state_->check();
}

Event Stream::record_event() {
  return Event(state_->with_backend("Stream::record_event",
                                    [](backend::Stream& stream) { return stream.record_event(); }));
}

void Stream::wait(const Event& event) {
  const backend::Device& source = event.event_->device();
  if (source.info().kind != state_->device().info().kind) {
    fail_invalid("Stream::wait: a stream on {} cannot wait for an event of {}; synchronize() it",
                 state_->device().info().name, source.info().name);
  }
  state_->with_backend("Stream::wait",
                       [&](backend::Stream& stream) { stream.wait(*event.event_); });
}

std::vector<Launch> Stream::trace(const std::function<void()>& calls) {
  std::vector<Launch> launches;
  std::vector<Launch>* const outer = state_->exchange_trace(&launches);
  try {
    calls();
  } catch (...) {
    state_->exchange_trace(outer);
    throw;
  }
  state_->exchange_trace(outer);
  if (outer != nullptr) {
    outer->insert(outer->end(), launches.begin(), launches.end());
  }
  return launches;
}

Graph Graph::record(Device device, const std::function<void(Stream&)>& calls) {
  backend::Device& owner = Access::backend(device);
  const auto recorder = std::make_shared<StreamState>(owner);
  Stream stream = Access::handle(recorder);
  const backend::RecordingScope scope;
  calls(stream);

  auto state = std::make_shared<runtime::GraphState>();
  state->device = &owner;
  state->recording = recorder->finish_recording();
  if (!state->recording->steps.empty()) {
    state->graph = owner.instantiate(state->recording);
  }
  return Graph(std::move(state));
}

void Graph::replay(Stream& stream) const {
  Access::state(stream).replay(*state_);
}

void experimental::share_workspace(Stream& recorder, const Stream& stream) {
  Access::state(recorder).share_workspace(Access::state(stream));
}

}  // namespace treadle
