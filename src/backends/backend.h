// The seam between the operations and a back end. specs.h says what each operation asks for.
//
// A back end never validates: src/ops/ has done so. It throws treadle::Error, `unsupported` with
// the reason when it has no kernel for a spec.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "backends/specs.h"
#include "treadle/device.h"
#include "treadle/launch.h"

namespace treadle {
struct QuantizedLayout;
struct UnpackedWeight;
}  // namespace treadle

namespace treadle::backend {

class Device;
class Stream;
struct AppendSpec;
struct AttentionSpec;
struct ConvolutionSpec;
struct DeltaRuleSpec;
struct ElementwiseSpec;
struct ExpertsSpec;
struct GroupedLinearSpec;
struct QuantizedGatherSpec;
struct QuantizedMatmulSpec;
struct RotateSpec;
struct RoundRowsSpec;
struct RouteSpec;

/// Allocations and workspaces start at a multiple of this.
inline constexpr std::int64_t kAllocationAlignment = 256;

/// A Buffer's memory. It is always held by a shared_ptr, so a stream can keep it alive.
class Memory : public std::enable_shared_from_this<Memory> {
 public:
  Memory(Device& device, std::byte* address, std::byte* host_address, std::int64_t bytes)
      : device(device), address(address), host_address(host_address), bytes(bytes) {}
  virtual ~Memory() = default;

  Device& device;
  std::byte* const address;       ///< Distinct among live allocations: overlap is judged by it.
  std::byte* const host_address;  ///< Null if the host cannot address it.
  const std::int64_t bytes;
};

/// Where a tensor's element [0, ..., 0] is. `memory` is null for a tensor that was not given.
struct Operand {
  Memory* memory = nullptr;
  std::int64_t byte_offset = 0;

  explicit operator bool() const { return memory != nullptr; }
  template <typename Element = std::byte>
  Element* address() const {
    return memory == nullptr ? nullptr : reinterpret_cast<Element*>(memory->address + byte_offset);
  }
  Operand advanced(std::int64_t bytes) const { return {memory, byte_offset + bytes}; }
};

struct Arguments {
  std::span<const Operand> operands;  ///< Indexed by the spec's Slot enum; all slots are there.
  Operand workspace;                  ///< Kernel::workspace_bytes() of any contents.

  const Operand& operator[](std::size_t slot) const { return operands[slot]; }
};

/// A prepared operation. It is immutable, and may run on several streams at once.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual std::int64_t workspace_bytes() const { return 0; }
  virtual std::vector<Launch> launches() const = 0;
  /// Puts the work on `stream`, which is of the back end's own type. Does not allocate, compile,
  /// build strings, read back or synchronise.
  virtual void run(Stream& stream, const Arguments& arguments) const = 0;
};
using KernelPtr = std::shared_ptr<const Kernel>;

/// What kernels find wrong in device memory.
enum Fault : std::uint32_t {
  kBadPage = 1,      ///< A page id outside its pool.
  kBadLength = 2,    ///< A length that is negative, beyond its table row or beyond its bound.
  kBadStarts = 4,    ///< Starts that run backwards or leave their tensor.
  kBadSlot = 8,      ///< An append's slot outside the pool.
  kBadRowId = 16,    ///< A gather's id outside the table.
  kBadToken = 32,    ///< An id in sample's history or bias outside the vocabulary.
  kBadPool = 64,     ///< A pool index outside the list.
  kBadState = 128,   ///< A sequence's slot outside a recurrent state.
  kBadExpert = 256,  ///< An expert's id that is neither -1 nor among the experts.
};

/// A report is one word, so that a kernel can write it whole: Fault bits, and above them one more
/// than the sequence, token or row that has them. That is 0 if there is none, or it does not fit.
/// Of several reports a stream keeps one.
inline constexpr int kFaultBits = 9;

constexpr std::uint32_t fault_report(std::uint32_t faults, std::int64_t place = -1) {
  const bool fits = place + 1 < 1 << (32 - kFaultBits);
  return faults | (fits ? static_cast<std::uint32_t>(place + 1) << kFaultBits : 0);
}

class Event {
 public:
  virtual ~Event() = default;
  virtual Device& device() const = 0;
  virtual bool done() const = 0;
  virtual void synchronize() const = 0;
  /// Both events are done, and of this device.
  virtual double seconds_since(const Event& earlier) const = 0;
};

/// One recorded call.
struct Step {
  KernelPtr kernel;
  std::vector<Operand> operands;
  Operand workspace;
};

/// Recorded calls, and the memory that they use.
struct Recording {
  std::vector<Step> steps;
  std::vector<std::shared_ptr<Memory>> memory;
};

class Graph {
 public:
  virtual ~Graph() = default;
  /// The graph may be dropped before the work has run.
  virtual void replay(Stream& stream) const = 0;
};

/// The runtime calls a stream from one thread at a time, except for synchronize().
class Stream : public std::enable_shared_from_this<Stream> {
 public:
  virtual ~Stream() = default;
  virtual void* native_handle() const { return nullptr; }
  virtual std::shared_ptr<Memory> allocate(std::int64_t bytes) = 0;
  /// Calls kernel->run(), and sees to it that the kernel and the arguments' own memory last until
  /// the work has run.
  virtual void submit(const KernelPtr& kernel, const Arguments& arguments) = 0;
  /// `source` may be reused on return.
  virtual void upload(const void* source, const Operand& target, std::int64_t bytes) = 0;
  /// `target` is complete on return.
  virtual void download(const Operand& source, void* target, std::int64_t bytes) = 0;
  virtual void synchronize() = 0;
  virtual std::shared_ptr<Event> record_event() = 0;
  virtual void wait(const Event& event) = 0;
  /// Returns and clears the fault_report() of work that has run, or 0. Called before every
  /// operation, so it is cheap and never waits.
  virtual std::uint32_t take_faults() = 0;
};

/// Thread-safe, and never destroyed while anything made from it lives. Sizes may be 0.
class Device {
 public:
  virtual ~Device() = default;
  virtual const DeviceInfo& info() const = 0;
  virtual std::int64_t free_memory_bytes() const = 0;

  virtual std::shared_ptr<Memory> allocate(std::int64_t bytes) = 0;
  virtual std::shared_ptr<Memory> allocate_staging(std::int64_t bytes) = 0;
  virtual std::shared_ptr<Memory> wrap(void* address, std::int64_t bytes,
                                       std::shared_ptr<const void> owner) = 0;

  virtual std::shared_ptr<Stream> create_stream() = 0;
  /// By default, unsupported.
  virtual std::shared_ptr<Stream> borrow_stream(void* native_handle);
  /// By default, a graph that submits the steps one by one.
  virtual std::shared_ptr<Graph> instantiate(std::shared_ptr<const Recording> recording);

  /// Whether every operation obeys Spec::batch_invariant().
  virtual bool keeps_batch_invariance() const { return false; }

  virtual KernelPtr prepare(const CopySpec& spec) = 0;
  virtual KernelPtr prepare(const FillSpec& spec) = 0;
  /// A back end overrides the operations that it has. The others are `unsupported`, by name.
  virtual KernelPtr prepare(const MatmulSpec& /*spec*/) { decline("matrix products"); }
  virtual KernelPtr prepare(const AttentionSpec& /*spec*/) { decline("attention"); }
  virtual KernelPtr prepare(const MergeSpec& /*spec*/) { decline("merging attention"); }
  virtual KernelPtr prepare(const NormSpec& /*spec*/) { decline("norms"); }
  virtual KernelPtr prepare(const GatherSpec& /*spec*/) { decline("gather"); }
  virtual KernelPtr prepare(const AppendSpec& /*spec*/) { decline("append_kv"); }
  virtual KernelPtr prepare(const RotateSpec& /*spec*/) { decline("rotate"); }
  virtual KernelPtr prepare(const DeltaRuleSpec& /*spec*/) { decline("gated_delta_rule"); }
  virtual KernelPtr prepare(const ConvolutionSpec& /*spec*/) { decline("causal_conv1d"); }
  virtual KernelPtr prepare(const ElementwiseSpec& /*spec*/) { decline("elementwise functions"); }
  virtual KernelPtr prepare(const PoolSpec& /*spec*/) { decline("pooling"); }
  virtual KernelPtr prepare(const SampleSpec& /*spec*/) { decline("sampling"); }
  virtual KernelPtr prepare(const PenaltySpec& /*spec*/) { decline("penalties and logit bias"); }
  virtual KernelPtr prepare(const LogprobSpec& /*spec*/) { decline("top log-probabilities"); }

  /// Quantised weights (see quantized_specs.h). A back end packs each once, in whatever way suits
  /// its kernels, and declines in packed_bytes() the layouts that it has none for. pack() fills
  /// that many bytes of host memory, which then go to the device as they are.
  virtual std::int64_t packed_bytes(const QuantizedLayout& /*layout*/) const {
    decline("quantised weights");
  }
  virtual void pack(const UnpackedWeight& /*weight*/, std::byte* /*target*/) const {
    decline("quantised weights");
  }
  virtual KernelPtr prepare(const QuantizedMatmulSpec& /*spec*/) { decline("quantised products"); }
  virtual KernelPtr prepare(const QuantizedGatherSpec& /*spec*/) { decline("quantised gather"); }

  /// Mixtures of experts (see experts_specs.h).
  virtual KernelPtr prepare(const RouteSpec& /*spec*/) { decline("routing to experts"); }
  virtual KernelPtr prepare(const ExpertsSpec& /*spec*/) { decline("experts"); }
  virtual KernelPtr prepare(const GroupedLinearSpec& /*spec*/) { decline("grouped products"); }

  /// Activations that pass between kernels already rounded, in a form that is the back end's own.
  /// A product's spec that reads or writes such rows is prepared only if this agrees, which it does
  /// not where writing them would lose time.
  virtual bool serves_rounded_rows(const QuantizedMatmulSpec& /*spec*/) const { return false; }
  virtual KernelPtr prepare(const RoundRowsSpec& /*spec*/) { decline("rounded rows"); }

  /// Whether one kernel is the faster way to serve `spec`, which has an input norm. If not, the
  /// operation prepares a norm and a plain product.
  virtual bool fuses_input_norm(const MatmulSpec& /*spec*/) const { return false; }
  virtual bool fuses_input_norm(const QuantizedMatmulSpec& /*spec*/) const { return false; }

 private:
  [[noreturn]] void decline(std::string_view operation) const;
};

}  // namespace treadle::backend
