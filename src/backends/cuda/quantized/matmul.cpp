#include <algorithm>
#include <optional>

#include "backends/cuda/matmul/arguments.h"
#include "backends/cuda/matmul/finish.h"
#include "backends/cuda/matmul/invariant.h"
#include "backends/cuda/quantized/pass.h"
#include "backends/cuda/quantized/quantized.h"

namespace treadle::backend::cuda {
namespace {

bool takes_two_passes(const QuantizedMatmulSpec& spec) {
  return spec.up && !share_a_pass(spec.weight, *spec.up);
}

class QuantizedMatmul final : public Kernel {
 public:
  QuantizedMatmul(CudaDevice& device, const QuantizedMatmulSpec& spec) {
    Product product = Product::as_given(spec.product);
    params_ = product_params(product);
    if (takes_two_passes(spec)) {
      finish_.emplace(device, product, 1);
      product.up.reset();
    }
    const ForcedConfig& forced =
        product.batch_invariant
            ? invariant_quantized_choices(product, device.gpu(), spec.product.forced())
            : spec.product.forced();
    passes_.emplace_back(device, product, spec.weight, forced, finish_.has_value());
    if (finish_) {
      passes_.emplace_back(device, product, *spec.up, forced, true);
    }
    passes_bytes_ =
        round_up(std::max(passes_.front().workspace_bytes(), passes_.back().workspace_bytes()),
                 kAllocationAlignment);
  }

  std::int64_t workspace_bytes() const override {
    return passes_bytes_ + (finish_ ? finish_->partials_bytes() : 0);
  }

  std::vector<Launch> launches() const override {
    std::vector<Launch> launches;
    for (const QuantizedPass& pass : passes_) {
      std::ranges::copy(pass.launches(), std::back_inserter(launches));
    }
    if (finish_) {
      launches.push_back(finish_->describe(launches.back().route));
    }
    return launches;
  }

  void run(Stream& stream, const Arguments& arguments) const override {
    Launcher& launcher = Launcher::of(stream);
    std::byte* const workspace = arguments.workspace.address();
    MatmulParams params = params_;
    params.a.data = arguments[MatmulSpec::kA].address();
    params.b.data = arguments[MatmulSpec::kB].address();
    params.up.data = arguments[MatmulSpec::kUp].address();
    params.out.data = arguments[MatmulSpec::kOut].address();
    params.bias.data = arguments[MatmulSpec::kBias].address();
    params.norm_weight = arguments[MatmulSpec::kNormWeight].address();
    params.partials = reinterpret_cast<float*>(workspace + passes_bytes_);
    passes_.front().launch(launcher, params, workspace);
    if (finish_) {
      MatmulParams up = params;
      up.b = params.up;
      up.partials += params.m * params.n;
      passes_.back().launch(launcher, up, workspace);
      finish_->launch(launcher, params);
    }
  }

 private:
  MatmulParams params_;
  std::vector<QuantizedPass> passes_;
  std::optional<Finish> finish_;
  std::int64_t passes_bytes_;  ///< The passes use this part of the workspace in turn.
};

}  // namespace

KernelPtr prepare_quantized_matmul(CudaDevice& device, const QuantizedMatmulSpec& spec) {
  return std::make_shared<QuantizedMatmul>(device, spec);
}

bool quantized_matmul_fuses_norm(const CudaDevice& device, const QuantizedMatmulSpec& spec) {
  const Product product = Product::as_given(spec.product);
  const WeightPacking weight(spec.weight);
  const QuantizedKernel kernel =
      choose_quantized_kernel({{product, device.gpu(), spec.product.forced()}, weight, {}});
  return kernel == QuantizedKernel::skinny && !takes_two_passes(spec) &&
         reads_x_in_place(product, spec.weight, kernel) && product.norm_weight &&
         product.norm_weight->alignment >= 4 * size_of(product.norm_weight->dtype);
}

}  // namespace treadle::backend::cuda
