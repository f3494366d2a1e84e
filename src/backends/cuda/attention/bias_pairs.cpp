// Launches kernels/attention/bias_pairs.cu, and points the prefill kernel at its copy of the table.
#include "backends/cuda/attention/stage.h"
#include "core/integers.h"

namespace treadle::backend::cuda {
namespace {

class BiasPairsStage final : public AttentionStage {
 public:
  BiasPairsStage(const Function& function, const AttentionSpec& spec, BiasForm form,
                 int interleaved_heads)
      : function_(function),
        form_(form),
        interleaved_heads_(interleaved_heads),
        entries_(2 * (spec.scores.relative_bias->radius + BiasPairsParams::kPadding) + 1),
        pairs_(spec.heads * entries_),
        blocks_(ceil_div(pairs_, BiasPairsParams::kThreads)) {}

  std::int64_t workspace_bytes() const override { return 2 * pairs_ * size_of(DType::f32); }

  void describe(std::vector<Launch>& launches) const override {
    launches.push_back({function_.name(), "", {blocks_, 1, 1}, ""});
  }

  void launch(Launcher& launcher, const Arguments& /*arguments*/, std::byte* workspace,
              AttentionProblem& problem) const override {
    const BiasPairsParams params{problem.relative_bias,
                                 problem.relative_bias_stride,
                                 reinterpret_cast<float*>(workspace),
                                 entries_,
                                 problem.heads,
                                 interleaved_heads_,
                                 problem.relative_radius,
                                 form_ == BiasForm::seeds ? problem.inverse_scale : 1.0F};
    launcher.launch(function_, {{blocks_}, {BiasPairsParams::kThreads}}, params);
    problem.relative_bias = params.pairs;
    problem.relative_bias_stride = entries_;
  }

 private:
  const Function& function_;
  BiasForm form_;
  int interleaved_heads_;
  std::int64_t entries_;
  std::int64_t pairs_;
  std::int64_t blocks_;
};

}  // namespace

StagePtr make_bias_pairs_stage(CudaDevice& device, const AttentionSpec& spec, BiasForm form,
                               int interleaved_heads) {
  const Constants constants =
      Constants().set("BiasElement", spec.scores.relative_bias->table.dtype);
  return std::make_unique<BiasPairsStage>(
      device.compile("attention/bias_pairs.cu", "attention_bias_pairs", constants), spec, form,
      interleaved_heads);
}

}  // namespace treadle::backend::cuda
