// Launches kernels/attention/prefix_plan.cu, at whose works it points the kernels that follow, and
// prefix.cu.
#include "backends/cuda/attention/stage.h"
#include "core/fail.h"

namespace treadle::backend::cuda {
namespace {

/// The workspace holds the partial rows, the works, the prefixes and the common keys.
class PrefixPlanStage final : public AttentionStage {
 public:
  PrefixPlanStage(const Function& function, const AttentionSpec& spec, const PrefixConfig& config)
      : function_(function),
        config_(config),
        batch_(spec.batch),
        partials_bytes_(config.slots * spec.heads * partial_row_floats(spec.value_dim) *
                        size_of(DType::f32)) {}

  std::int64_t workspace_bytes() const override {
    return partials_bytes_ + config_.work_places * sizeof(PrefixWork) +
           batch_ * (sizeof(SharedPrefix) + sizeof(std::int32_t));
  }

  void describe(std::vector<Launch>& launches) const override {
    launches.push_back({function_.name(),
                        "",
                        {batch_, 1, 1},
                        fmt::format("prefix_works={}", config_.wanted_works)});
  }

  void launch(Launcher& launcher, const Arguments& /*arguments*/, std::byte* workspace,
              AttentionProblem& problem) const override {
    auto* const works = reinterpret_cast<PrefixWork*>(workspace + partials_bytes_);
    auto* const prefixes = reinterpret_cast<SharedPrefix*>(works + config_.work_places);
    problem.prefix_partials = reinterpret_cast<float*>(workspace);
    problem.prefixes = prefixes;
    problem.prefix_works = works;
    const PrefixParams params{.problem = problem,
                              .prefixes = prefixes,
                              .common_keys = reinterpret_cast<std::int32_t*>(prefixes + batch_),
                              .arrivals = launcher.counters(),
                              .works = works,
                              .work_places = config_.work_places,
                              .wanted_works = config_.wanted_works,
                              .most_sequences = config_.most_sequences};
    launcher.launch(function_, {{batch_}, {PrefixParams::kPlanThreads}}, params);
  }

 private:
  const Function& function_;
  PrefixConfig config_;
  std::int64_t batch_;
  std::int64_t partials_bytes_;
};

class PrefixStage final : public AttentionStage {
 public:
  PrefixStage(const Function& function, Dim3 grid, const PortableConfig& config)
      : function_(function), grid_(grid), config_(config) {}

  void describe(std::vector<Launch>& launches) const override {
    launches.push_back(
        {function_.name(), "", grid_.to_array(), fmt::format("row_tiles={}", config_.row_tiles)});
  }

  void launch(Launcher& launcher, const Arguments& /*arguments*/, std::byte* /*workspace*/,
              AttentionProblem& problem) const override {
    launcher.launch(function_, {grid_, {32 * config_.warps}, config_.shared_bytes}, problem);
  }

 private:
  const Function& function_;
  Dim3 grid_;
  PortableConfig config_;
};

}  // namespace

StagePtr make_prefix_plan_stage(CudaDevice& device, const AttentionSpec& spec,
                                const PrefixConfig& config, Constants constants) {
  constants.set("kKeys", config.hopper ? config.hopper->keys : config.portable.value().keys);
  return std::make_unique<PrefixPlanStage>(
      device.compile("attention/prefix_plan.cu", "attention_prefix_plan", constants), spec, config);
}

StagePtr make_prefix_stage(CudaDevice& device, const AttentionSpec& spec,
                           const PrefixConfig& config, Constants constants) {
  const PortableConfig& portable = config.portable.value();
  add_constants(portable, constants);
  return std::make_unique<PrefixStage>(
      device.compile("attention/prefix.cu", "attention_prefix", constants),
      Dim3{spec.kv_heads, config.wanted_works}, portable);
}

}  // namespace treadle::backend::cuda
