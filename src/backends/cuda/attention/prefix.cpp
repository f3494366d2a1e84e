// Launches kernels/attention/prefix_plan.cu and prefix.cu, and points the decode kernel at what
// they leave.
#include "backends/cuda/attention/stage.h"
#include "core/fail.h"

namespace treadle::backend::cuda {
namespace {

/// The workspace holds the partial rows, the works, the prefixes and the common keys.
class PrefixStage final : public AttentionStage {
 public:
  PrefixStage(CudaDevice& device, const AttentionSpec& spec, const PrefixConfig& config,
              const Constants& constants)
      : plan_(device.compile("attention/prefix_plan.cu", "attention_prefix_plan", constants)),
        attend_(device.compile("attention/prefix.cu", "attention_prefix", constants)),
        config_(config),
        batch_(spec.batch),
        grid_{spec.kv_heads, config.wanted_works},
        partials_bytes_(config.slots * spec.heads * partial_row_floats(spec.value_dim) *
                        size_of(DType::f32)) {}

  std::int64_t workspace_bytes() const override {
    return partials_bytes_ + config_.most_works * sizeof(PrefixWork) +
           batch_ * (sizeof(SharedPrefix) + sizeof(std::int32_t));
  }

  void describe(std::vector<Launch>& launches) const override {
    launches.push_back({plan_.name(), "", {batch_, 1, 1}, ""});
    launches.push_back({attend_.name(), "", grid_.to_array(),
                        fmt::format("wgmma={:d},row_tiles={},prefix_works={}", config_.wgmma,
                                    config_.portable.row_tiles, config_.wanted_works)});
  }

  void launch(Launcher& launcher, const Arguments& /*arguments*/, std::byte* workspace,
              AttentionProblem& problem) const override {
    auto* const works = reinterpret_cast<PrefixWork*>(workspace + partials_bytes_);
    auto* const prefixes = reinterpret_cast<SharedPrefix*>(works + config_.most_works);
    problem.prefix_partials = reinterpret_cast<float*>(workspace);
    problem.prefixes = prefixes;
    const PrefixParams params{.problem = problem,
                              .prefixes = prefixes,
                              .common_keys = reinterpret_cast<std::int32_t*>(prefixes + batch_),
                              .arrivals = launcher.counters(),
                              .works = works,
                              .most_works = config_.most_works,
                              .wanted_works = config_.wanted_works,
                              .most_sequences = config_.most_sequences};
    launcher.launch(plan_, {{batch_}, {PrefixParams::kPlanThreads}}, params);
    launcher.launch(attend_, {grid_, {32 * config_.portable.warps}, config_.portable.shared_bytes},
                    params);
  }

 private:
  const Function& plan_;
  const Function& attend_;
  PrefixConfig config_;
  std::int64_t batch_;
  Dim3 grid_;
  std::int64_t partials_bytes_;
};

}  // namespace

StagePtr make_prefix_stage(CudaDevice& device, const AttentionSpec& spec,
                           const PrefixConfig& config, Constants constants) {
  add_constants(config.portable, constants);
  if (config.wgmma) {
    constants.define("TREADLE_BY_WARPGROUP", "");
  }
  return std::make_unique<PrefixStage>(device, spec, config, constants);
}

}  // namespace treadle::backend::cuda
