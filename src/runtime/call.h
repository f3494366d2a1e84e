// The way from an operation's arguments to a running kernel, the same for every operation.
#pragma once

#include <bit>
#include <string>

#include "backends/backend.h"
#include "core/overlap.h"
#include "treadle/tensor.h"

namespace treadle::runtime {

/// A kernel, and all that it was prepared for.
struct PlanState {
  backend::Device* device = nullptr;
  const backend::ForcedConfig* forced = nullptr;
  std::vector<std::int64_t> key;
  std::vector<std::uint8_t> alignments;
  std::vector<std::string> tensor_descriptions;
  backend::KernelPtr kernel;  ///< Null for empty work.
};

/// Checks a call's arguments and prepares its kernel, or returns null for empty work. It refers to
/// a callable without owning it.
class Preparer {
 public:
  template <typename Callable>
  Preparer(const Callable& callable)
      : callable_(&callable), invoke_([](const void* erased, backend::Device& device) {
          return (*static_cast<const Callable*>(erased))(device);
        }) {}

  backend::KernelPtr operator()(backend::Device& device) const {
    return invoke_(callable_, device);
  }

 private:
  const void* callable_;
  backend::KernelPtr (*invoke_)(const void*, backend::Device&);
};

/// The arguments of one call: its tensors, added in the order of the spec's slots, and its options.
/// Their types, shapes, strides, alignments and values make the key of its plan, so a Preparer may
/// depend on those and nothing else. The tensors must outlive the call.
///
/// A call borrows its thread's storage, so that it does not allocate: a thread has one at a time.
class Call {
 public:
  enum class Presence { required, optional };

  /// `operation` is a string literal.
  explicit Call(const char* operation);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  void input(const char* name, const Tensor& tensor, Presence presence = Presence::required);
  /// `in_place_slots` are those of which this output may be the very same view.
  void output(const char* name, const Tensor& tensor, Presence presence = Presence::required,
              std::initializer_list<int> in_place_slots = {});

  void option(std::int64_t value);
  void real_option(double value) { option(std::bit_cast<std::int64_t>(value)); }
  /// The option of that name. No plan is made with it on a device that cannot keep it.
  void batch_invariant(bool is_wanted);

  /// Runs the call, through the process's cache of plans.
  void run(Stream& stream, const Preparer& prepare);
  /// Makes a plan for calls like this one.
  std::shared_ptr<const PlanState> plan(const Preparer& prepare);
  /// Runs the call with a plan that must fit it.
  void run(const PlanState& plan, Stream& stream, const Buffer& workspace);

 private:
  struct Entry;
  struct Storage;

  void add(const char* name, const Tensor& tensor, Presence presence);
  backend::Device& common_device() const;
  void check_stream(const Stream& stream) const;
  void check_overlaps() const;
  void check_fits(const PlanState& plan) const;
  void check_workspace(const Buffer& workspace, std::int64_t bytes) const;

  const char* operation_;
  Storage& storage_;
  bool batch_invariant_ = false;
};

/// The largest power of two, up to 16, that divides the tensor's address.
int alignment_of(const Tensor& tensor);

}  // namespace treadle::runtime
