#include "backends/cuda/matmul/realigned_kernel.h"

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "backends/cuda/layers/layers.h"

namespace treadle::backend::cuda {
namespace {

/// The workspace holds the copies, and then the product's own.
class RealignedMatmul final : public Kernel {
 public:
  RealignedMatmul(CudaDevice& device, const Realignment& realignment, KernelPtr product)
      : product_(std::move(product)), copied_bytes_(realignment.workspace_bytes) {
    for (const OperandCopy& copy : realignment.copies) {
      copies_.push_back({prepare_strided_copy(device, copy.shape, copy.source, copy.target),
                         copy.slot, copy.byte_offset});
    }
  }

  std::int64_t workspace_bytes() const override {
    return copied_bytes_ + product_->workspace_bytes();
  }

  std::vector<Launch> launches() const override {
    const std::vector<Launch> product = product_->launches();
    std::vector<Launch> all;
    for (const Copy& copy : copies_) {
      for (Launch& launch : copy.kernel->launches()) {
        launch.route = product.front().route;
        all.push_back(std::move(launch));
      }
    }
    all.insert(all.end(), product.begin(), product.end());
    return all;
  }

  void run(Stream& stream, const Arguments& arguments) const override {
    std::array<Operand, MatmulSpec::kNormWeight + 1> operands;
    std::ranges::copy(arguments.operands, operands.begin());
    for (const Copy& copy : copies_) {
      operands[copy.slot] = arguments.workspace.advanced(copy.byte_offset);
      const std::array source_and_target = {arguments[copy.slot], operands[copy.slot]};
      copy.kernel->run(stream, {.operands = source_and_target});
    }
    product_->run(stream, {operands, arguments.workspace.advanced(copied_bytes_)});
  }

 private:
  struct Copy {
    KernelPtr kernel;
    MatmulSpec::Slot slot;
    std::int64_t byte_offset;
  };

  std::vector<Copy> copies_;
  KernelPtr product_;
  std::int64_t copied_bytes_;
};

}  // namespace

KernelPtr with_copies_first(CudaDevice& device, const Realignment& realignment, KernelPtr product) {
  return std::make_shared<RealignedMatmul>(device, realignment, std::move(product));
}

}  // namespace treadle::backend::cuda
