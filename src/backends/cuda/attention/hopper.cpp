// Launches kernels/attention/hopper.cu.
#include "backends/cuda/attention/run_map.h"
#include "backends/cuda/attention/stage.h"
#include "backends/cuda/tensor_map.h"
#include "core/fail.h"

namespace treadle::backend::cuda {
namespace {

class HopperStage final : public AttentionStage {
 public:
  HopperStage(const Function& function, const AttentionSpec& spec, const HopperConfig& config)
      : function_(function),
        config_(config),
        dtype_(spec.dtype),
        head_dim_(spec.head_dim),
        value_dim_(spec.value_dim),
        partial_bytes_(4 * config.math_warpgroups * split_warp_floats(spec.value_dim) *
                       size_of(DType::f32)) {
    if (spec.mask && is_floating(spec.mask->dtype)) {
      bias_dtype_ = spec.mask->dtype;
    }
    if (config.rotate_queries) {
      std::ranges::copy(spec.rotary_frequencies, frequencies_.values);
    }
  }

  std::int64_t workspace_bytes() const override {
    return config_.most_splits > 1 ? config_.blocks * partial_bytes_ : 0;
  }

  void describe(std::vector<Launch>& launches) const override {
    launches.push_back(
        {function_.name(),
         config_.prefix_works ? "" : "prefill",
         {config_.blocks, 1, 1},
         fmt::format(
             "family=hopper,math_warpgroups={},keys={},stages={},query_stages={},gather={:d},"
             "rotate_inside={},span_tiles={},most_splits={},tile={}x{}",
             config_.math_warpgroups, config_.keys, config_.stages, config_.query_stages,
             config_.gather, int{config_.rotate_queries} + int{config_.rotate_keys},
             config_.span.tokens / config_.tile.tokens, config_.most_splits, config_.tile.tokens,
             config_.tile.heads)});
  }

  void launch(Launcher& launcher, const Arguments& /*arguments*/, std::byte* workspace,
              AttentionProblem& problem) const override {
    HeadsView queries = problem.q;
    if (config_.prefix_works && problem.q_starts == nullptr) {
      queries.token_stride = queries.outer_stride;
    }
    HopperAttentionParams params{
        .q_map = encode_run_map(dtype_, head_dim_, queries, problem.heads, config_.tile.heads,
                                config_.tile.tokens),
        .problem = problem,
        .span = config_.span,
        .box_keys = config_.box_keys,
        .claimed_spans = launcher.counters(),
        .partials = reinterpret_cast<float*>(workspace),
        .arrivals = launcher.counters() + 1,
        .most_splits = config_.most_splits,
        .merges_per_step = config_.merges_per_step,
        .frequencies = frequencies_,
    };
    if (config_.staged_output) {
      params.out_map = encode_run_map(dtype_, value_dim_, problem.out, problem.heads,
                                      config_.tile.heads, 16 / config_.tile.heads);
    }
    if (bias_dtype_) {
      params.bias_map = encode_bias_map(problem);
    }
    if (!config_.gather) {
      params.k_map = encode_kv_map(dtype_, head_dim_, problem, false, config_.box_keys);
      params.v_map = encode_kv_map(dtype_, value_dim_, problem, true, config_.box_keys);
    }
    launcher.launch(function_,
                    {{config_.blocks},
                     {128 * (config_.math_warpgroups + config_.loader_warpgroups())},
                     config_.shared_bytes},
                    params);
  }

 private:
  /// A box is one line of each of a warp's 16 rows.
  TensorMap encode_bias_map(const AttentionProblem& problem) const {
    const HeadsView& bias = problem.mask;
    const TensorMapLayout layout{
        .dtype = *bias_dtype_,
        .rank = 4,
        .shape = {problem.max_kv_len, problem.heads, problem.max_q_len, problem.batch},
        .strides = {1, bias.head_stride, bias.token_stride, bias.outer_stride},
        .box = {static_cast<int>(kLineBytes / size_of(*bias_dtype_)), config_.tile.heads,
                16 / config_.tile.heads, 1},
    };
    return encode_tensor_map(layout, bias.base);
  }

  const Function& function_;
  HopperConfig config_;
  DType dtype_;
  std::optional<DType> bias_dtype_;
  int head_dim_;
  int value_dim_;
  std::int64_t partial_bytes_;
  decltype(HopperAttentionParams::frequencies) frequencies_{};
};

}  // namespace

StagePtr make_hopper_stage(CudaDevice& device, const AttentionSpec& spec,
                           const HopperConfig& config, Constants constants) {
  constants.set("kMathWarpgroups", config.math_warpgroups)
      .set("kKeys", config.keys)
      .set("kStages", config.stages)
      .set("kQueryStages", config.query_stages)
      .set("kMathRegisters", config.math_registers)
      .set("kLoaderRegisters", config.loader_registers)
      .set("kGather", config.gather)
      .set("kTileHeads", config.tile.heads)
      .set("kStagedOutput", config.staged_output)
      .set("kKeepReference", config.keep_reference)
      .set("kDescends", config.descends)
      .set("kPrefixWorks", config.prefix_works)
      .set("kRotateQueries", config.rotate_queries)
      .set("kRotatedAtOnce", config.rotated_at_once)
      .set("kSplit", config.most_splits > 1)
      .set("kRotateKeys", config.rotate_keys)
      .set("kBlocksPerMultiprocessor", config.blocks_per_multiprocessor);
  return std::make_unique<HopperStage>(
      device.compile("attention/hopper.cu", "attention_hopper", constants), spec, config);
}

}  // namespace treadle::backend::cuda
