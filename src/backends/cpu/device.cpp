#include "backends/cpu/device.h"

#include <sys/mman.h>

#include <chrono>
#include <cstdlib>
#include <cstring>

#include "backends/cpu/elementwise.h"
#include "backends/cpu/experts.h"
#include "backends/cpu/kernels.h"
#include "backends/cpu/packing.h"
#include "backends/cpu/stream.h"
#include "backends/system.h"
#include "core/fail.h"
#include "core/fork.h"

namespace treadle::backend::cpu {
namespace {

/// Null if there is no room. A large block gets huge pages where the system offers them: they are
/// faster to fill and to stream through.
void* allocate_block(int64_t bytes) {
  constexpr int64_t kHugePageBytes = int64_t{2} << 20;
  const bool is_large = bytes >= 2 * kHugePageBytes;
  void* start = nullptr;
  if (posix_memalign(&start, is_large ? kHugePageBytes : kAllocationAlignment,
                     std::max<int64_t>(bytes, 1)) != 0) {
    return nullptr;
  }
#ifdef MADV_HUGEPAGE
  if (is_large) {
    madvise(start, bytes, MADV_HUGEPAGE);
  }
#endif
  return start;
}

class HostMemory final : public Memory {
 public:
  HostMemory(Device& device, void* start, int64_t bytes, std::shared_ptr<const void> owner)
      : Memory(device, static_cast<std::byte*>(start), static_cast<std::byte*>(start), bytes),
        owner_(std::move(owner)) {}

 private:
  std::shared_ptr<const void> owner_;
};

class ClockEvent final : public Event {
 public:
  explicit ClockEvent(Device& device) : device_(device) {}

  Device& device() const override { return device_; }
  bool done() const override { return true; }
  void synchronize() const override {}
  double seconds_since(const Event& earlier) const override {
    const auto elapsed = time_ - static_cast<const ClockEvent&>(earlier).time_;
    return std::chrono::duration<double>(elapsed).count();
  }

 private:
  Device& device_;
  std::chrono::steady_clock::time_point time_ = std::chrono::steady_clock::now();
};

class CpuDevice final : public Device {
 public:
  CpuDevice() {
    const std::string_view simd = supported_simd().front()->name;
    const int threads = ThreadPool::shared().threads();
    info_ = {.kind = DeviceKind::cpu,
             .name = "cpu",
             .description = fmt::format("{}, {} thread{}, {}", processor_name(), threads,
                                        threads == 1 ? "" : "s", simd),
             .processors = threads,
             .memory_bytes = total_memory_bytes(),
             .wraps_host_memory = true};
  }

  const DeviceInfo& info() const override { return info_; }
  int64_t free_memory_bytes() const override { return available_memory_bytes(); }

  std::shared_ptr<Memory> allocate(int64_t bytes) override {
    // The system may grant more than there is, and end the process once that is used.
    void* const start = bytes > info_.memory_bytes ? nullptr : allocate_block(bytes);
    if (start == nullptr) {
      fail(ErrorCode::out_of_memory, "cpu: out of memory: {} bytes were asked for, and {} are free",
           bytes, free_memory_bytes());
    }
    return wrap(start, bytes, std::shared_ptr<void>(start, [](void* block) { std::free(block); }));
  }
  std::shared_ptr<Memory> allocate_staging(int64_t bytes) override { return allocate(bytes); }
  std::shared_ptr<Memory> wrap(void* address, int64_t bytes,
                               std::shared_ptr<const void> owner) override {
    return std::make_shared<HostMemory>(*this, address, bytes, std::move(owner));
  }

  std::shared_ptr<Stream> create_stream() override { return std::make_shared<CpuStream>(*this); }

  bool keeps_batch_invariance() const override { return true; }
  KernelPtr prepare(const CopySpec& spec) override { return make_kernel(spec); }
  KernelPtr prepare(const FillSpec& spec) override { return make_kernel(spec); }
  KernelPtr prepare(const MatmulSpec& spec) override { return make_kernel(spec); }
  KernelPtr prepare(const AttentionSpec& spec) override { return make_kernel(spec); }
  KernelPtr prepare(const MergeSpec& spec) override { return make_kernel(spec); }
  KernelPtr prepare(const NormSpec& spec) override { return make_kernel(spec); }
  KernelPtr prepare(const ElementwiseSpec& spec) override { return make_kernel(spec); }
  KernelPtr prepare(const GatherSpec& spec) override { return make_kernel(spec); }
  KernelPtr prepare(const AppendSpec& spec) override { return make_kernel(spec); }
  KernelPtr prepare(const RotateSpec& spec) override { return make_kernel(spec); }
  KernelPtr prepare(const DeltaRuleSpec& spec) override { return make_kernel(spec); }
  KernelPtr prepare(const ConvolutionSpec& spec) override { return make_kernel(spec); }
  KernelPtr prepare(const PoolSpec& spec) override { return make_kernel(spec); }
  KernelPtr prepare(const SampleSpec& spec) override { return make_kernel(spec); }
  KernelPtr prepare(const PenaltySpec& spec) override { return make_kernel(spec); }
  KernelPtr prepare(const LogprobSpec& spec) override { return make_kernel(spec); }

  int64_t packed_bytes(const QuantizedLayout& layout) const override {
    return Packing(layout).bytes;
  }
  void pack(const UnpackedWeight& weight, std::byte* target) const override {
    pack_weight(weight, target);
  }
  KernelPtr prepare(const QuantizedMatmulSpec& spec) override { return make_kernel(spec); }
  KernelPtr prepare(const QuantizedGatherSpec& spec) override { return make_kernel(spec); }

  KernelPtr prepare(const RouteSpec& spec) override { return make_kernel(spec); }
  KernelPtr prepare(const ExpertsSpec& spec) override { return make_kernel(spec); }
  KernelPtr prepare(const GroupedLinearSpec& spec) override { return make_kernel(spec); }

 private:
  DeviceInfo info_;
};

}  // namespace

std::shared_ptr<Memory> CpuStream::allocate(int64_t bytes) {
  return device_.allocate(bytes);
}

void CpuStream::submit(const KernelPtr& kernel, const Arguments& arguments) {
  kernel->run(*this, arguments);
}

void CpuStream::upload(const void* source, const Operand& target, int64_t bytes) {
  if (bytes > 0) {
    std::memmove(target.address(), source, bytes);
  }
}

void CpuStream::download(const Operand& source, void* target, int64_t bytes) {
  if (bytes > 0) {
    std::memmove(target, source.address(), bytes);
  }
}

std::shared_ptr<Event> CpuStream::record_event() {
  return std::make_shared<ClockEvent>(device_);
}

void CpuStream::wait(const Event& event) {
  event.synchronize();
}

std::uint32_t CpuStream::take_faults() {
  return faults_.load(std::memory_order_relaxed) == 0 ? 0 : faults_.exchange(0);
}

Device& open_device() {
  const std::lock_guard lock(fork_safe_mutex());
  static Device& device = *new CpuDevice;
  return device;
}

}  // namespace treadle::backend::cpu
