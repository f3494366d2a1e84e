#pragma once

#include <memory>
#include <string_view>

#include "backends/backend.h"
#include "backends/cuda/constants.h"
#include "backends/cuda/function.h"
#include "backends/cuda/gpu_info.h"

namespace treadle::backend::cuda {

class Context;
class FaultWords;
class FunctionCache;
class MemoryPool;
class Reclaimer;

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int index);
  ~CudaDevice() override;

  const GpuInfo& gpu() const;
  /// The `extern "C"` kernel `entry` of `file` in kernels/, compiled for this GPU or read from the
  /// cache. The result lives as long as the device. Threads compile different kernels in parallel.
  const Function& compile(std::string_view file, std::string_view entry,
                          const Constants& constants);

  Context& context() const { return *context_; }
  MemoryPool& memory_pool() const { return *memory_pool_; }
  FunctionCache& functions() const { return *functions_; }
  Reclaimer& reclaimer() const { return *reclaimer_; }
  FaultWords& fault_words() const { return *fault_words_; }

  const DeviceInfo& info() const override;
  std::int64_t free_memory_bytes() const override;

  std::shared_ptr<Memory> allocate(std::int64_t bytes) override;
  std::shared_ptr<Memory> allocate_staging(std::int64_t bytes) override;
  std::shared_ptr<Memory> wrap(void* address, std::int64_t bytes,
                               std::shared_ptr<const void> owner) override;

  std::shared_ptr<Stream> create_stream() override;
  std::shared_ptr<Stream> borrow_stream(void* native_handle) override;
  std::shared_ptr<Graph> instantiate(std::shared_ptr<const Recording> recording) override;

  // These are defined in operations.cpp.
  bool keeps_batch_invariance() const override { return true; }
  KernelPtr prepare(const CopySpec& spec) override;
  KernelPtr prepare(const FillSpec& spec) override;
  KernelPtr prepare(const MatmulSpec& spec) override;
  KernelPtr prepare(const AttentionSpec& spec) override;
  KernelPtr prepare(const MergeSpec& spec) override;
  KernelPtr prepare(const NormSpec& spec) override;
  KernelPtr prepare(const ElementwiseSpec& spec) override;
  KernelPtr prepare(const GatherSpec& spec) override;
  KernelPtr prepare(const AppendSpec& spec) override;
  KernelPtr prepare(const RotateSpec& spec) override;
  KernelPtr prepare(const DeltaRuleSpec& spec) override;
  KernelPtr prepare(const ConvolutionSpec& spec) override;
  KernelPtr prepare(const PoolSpec& spec) override;
  KernelPtr prepare(const SampleSpec& spec) override;
  KernelPtr prepare(const PenaltySpec& spec) override;
  KernelPtr prepare(const LogprobSpec& spec) override;
  std::int64_t packed_bytes(const QuantizedLayout& layout) const override;
  void pack(const UnpackedWeight& weight, std::byte* target) const override;
  KernelPtr prepare(const QuantizedMatmulSpec& spec) override;
  KernelPtr prepare(const QuantizedGatherSpec& spec) override;
  KernelPtr prepare(const RoundRowsSpec& spec) override;
  bool serves_rounded_rows(const QuantizedMatmulSpec& spec) const override;
  KernelPtr prepare(const RouteSpec& spec) override;
  KernelPtr prepare(const ExpertsSpec& spec) override;
  KernelPtr prepare(const GroupedLinearSpec& spec) override;
  bool fuses_input_norm(const MatmulSpec& spec) const override;
  bool fuses_input_norm(const QuantizedMatmulSpec& spec) const override;

 private:
  std::unique_ptr<Context> context_;
  std::unique_ptr<FunctionCache> functions_;
  std::unique_ptr<Reclaimer> reclaimer_;
  std::unique_ptr<MemoryPool> memory_pool_;
  std::unique_ptr<FaultWords> fault_words_;
};

}  // namespace treadle::backend::cuda
