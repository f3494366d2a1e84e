// Launches kernels/attention/decode.cu, decode_invariant.cu or hopper_wide_decode.cu, and then any
// kernel to which it leaves the merging.
#include "backends/cuda/attention/run_map.h"
#include "backends/cuda/attention/stage.h"
#include "core/fail.h"
#include "core/integers.h"

namespace treadle::backend::cuda {
namespace {

AttentionProblem with_paired_heads(AttentionProblem problem) {
  problem.kv_heads /= 2;
  problem.heads_per_kv_head = Divisor::of(2 * problem.heads_per_kv_head.value);
  problem.kv.k.head_stride *= 2;
  problem.kv.v.head_stride *= 2;
  return problem;
}

class DecodeStage final : public AttentionStage {
 public:
  DecodeStage(CudaDevice& device, const AttentionSpec& spec, const DecodeConfig& config,
              Constants constants)
      : config_(config),
        dtype_(spec.kv_format.dtype),
        head_dim_(spec.head_dim),
        value_dim_(spec.value_dim),
        partials_bytes_((spec.batch_invariant() ? config.slots : 2 * config.partitions) *
                        row_groups() * config.partial_rows * partial_row_floats(spec.value_dim) *
                        size_of(DType::f32)) {
    if (config.separate_merge) {
      compile_merge(device, spec, constants);
    }
    constants.set("kWarps", config.warps)
        .set("kTileRows", config.tile_rows)
        .set("kRunKeys", config.run_keys);
    if (config.wide) {
      add_constants(*config.wide, constants);
      function_ =
          &device.compile("attention/hopper_wide_decode.cu", "attention_wide_decode", constants);
      return;
    }
    // Wider queries do not fit the registers, and invariance needs the prefill kernels' products.
    const bool multiplies_f16 =
        shared_kv_dtype(spec) == DType::e4m3 && spec.head_dim <= 128 && !spec.batch_invariant();
    constants.set("kBulkCopies", config.bulk_copies)
        .set("RunOperand", multiplies_f16 ? DType::f16 : spec.dtype)
        .set("kSeparateMerge", config.separate_merge)
        .set("kStartsEarly", device.gpu().has_clusters())
        .set("kStages", config.stages)
        .set("kBlocksPerMultiprocessor", config.blocks_per_multiprocessor);
    function_ = spec.batch_invariant()
                    ? &device.compile("attention/decode_invariant.cu", "attention_decode_invariant",
                                      constants)
                    : &device.compile("attention/decode.cu", "attention_decode", constants);
  }

  std::int64_t workspace_bytes() const override {
    constexpr std::int64_t kEntryBytes = sizeof(SplitSequence);
    return config_.partitions > 1 ? partials_bytes_ + config_.partitions * kEntryBytes : 0;
  }

  void describe(std::vector<Launch>& launches) const override {
    launches.push_back(
        {function_->name(),
         "decode",
         {config_.blocks, 1, 1},
         fmt::format("gather={:d},warps={},stages={},partitions={}", !config_.bulk_copies,
                     config_.warps, config_.stages, config_.partitions)});
    if (merge_ != nullptr) {
      launches.push_back({merge_->name(), "", merge_shape_.grid.to_array(), ""});
    }
  }

  void launch(Launcher& launcher, const Arguments& /*arguments*/, std::byte* workspace,
              AttentionProblem& problem) const override {
    DecodeAttentionParams params{
        .problem = config_.paired_heads ? with_paired_heads(problem) : problem,
        .partials = reinterpret_cast<float*>(workspace),
        .arrivals = launcher.counters(),
        .row_groups = Divisor::of(row_groups()),
        .row_tiles = Divisor::of(config_.row_tiles),
        .partial_rows = config_.partial_rows,
        .partitions = config_.partitions,
        .sequence_cost = config_.sequence_cost,
        .shortest_partition = config_.shortest_partition,
        .widest_margin = config_.widest_margin,
        .longest_unsplit = config_.longest_unsplit,
        .merge_cost = config_.merge_cost,
        .slots = config_.slots,
    };
    if (config_.bulk_copies) {
      const int box_keys = config_.wide ? config_.wide->box_keys : kRunKeys;
      params.k_map =
          encode_kv_map(dtype_, heads_in_row() * head_dim_, params.problem, false, box_keys);
      params.v_map =
          encode_kv_map(dtype_, heads_in_row() * value_dim_, params.problem, true, box_keys);
    }
    if (merge_ != nullptr) {
      params.split_sequences = reinterpret_cast<SplitSequence*>(workspace + partials_bytes_);
    }
    launcher.launch(*function_, {{config_.blocks}, {32 * config_.warps}, config_.shared_bytes},
                    params);
    if (merge_ != nullptr) {
      launcher.launch(*merge_, merge_shape_, params);
    }
  }

 private:
  int heads_in_row() const { return config_.paired_heads ? 2 : 1; }
  int row_groups() const { return static_cast<int>(config_.blocks / config_.partitions); }

  void compile_merge(CudaDevice& device, const AttentionSpec& spec, const Constants& constants) {
    if (config_.wide) {
      merge_ = &device.compile("attention/hopper_wide_merge.cu", "attention_wide_merge", constants);
      merge_shape_ = {{config_.blocks, ceil_div(config_.partial_rows, WideMergeShape::kRows)},
                      {WideMergeShape::kRows * WideMergeShape::kRowThreads}};
    } else if (spec.batch_invariant()) {
      merge_ = &device.compile("attention/decode_fold.cu", "attention_decode_fold",
                               Constants(constants).set("kRunKeys", config_.run_keys));
      merge_shape_ = {{config_.blocks, config_.partial_rows}, {round_up(spec.value_dim, 32)}};
    } else {
      merge_ = &device.compile("attention/decode_merge.cu", "attention_decode_merge", constants);
      merge_shape_ = {{spec.batch * row_groups(), config_.partial_rows,
                       ceil_div(spec.value_dim, DecodeMergeShape::kColumns)},
                      {DecodeMergeShape::kThreads}};
    }
  }

  const Function* function_ = nullptr;
  const Function* merge_ = nullptr;
  LaunchShape merge_shape_;
  DecodeConfig config_;
  DType dtype_;
  int head_dim_;
  int value_dim_;
  std::int64_t partials_bytes_;
};

}  // namespace

StagePtr make_decode_stage(CudaDevice& device, const AttentionSpec& spec,
                           const DecodeConfig& config, Constants constants) {
  return std::make_unique<DecodeStage>(device, spec, config, std::move(constants));
}

}  // namespace treadle::backend::cuda
