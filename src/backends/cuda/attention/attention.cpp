#include "backends/cuda/attention/attention.h"

#include <algorithm>
#include <iterator>

#include "backends/cuda/attention/stage.h"
#include "backends/cuda/pool_scale.h"
#include "core/integers.h"

namespace treadle::backend::cuda {
namespace {

std::int32_t clamped_length(std::int64_t length) {
  return static_cast<std::int32_t>(std::min<std::int64_t>(length, kLongestSequence));
}

std::int32_t window_side(std::int64_t side) {
  return side < 0 ? kLongestSequence : clamped_length(side);
}

Constants shared_constants(const AttentionSpec& spec, const AttentionConfig& config,
                           BiasForm bias_form, bool paired_heads = false) {
  const ScoreModifiers& scores = spec.scores;
  return Constants()
      .set("Element", spec.dtype)
      .set("kHeadDim", spec.head_dim)
      .set("kValueDim", spec.value_dim)
      .set("KvElement", spec.kv_format.dtype)
      .set("SharedKvElement", shared_kv_dtype(spec))
      .set("kAligned", config.aligned)
      .set("kPairedHeads", paired_heads)
      .set("kPaged", spec.keys == AttentionSpec::Keys::paged)
      .set("kWholeRuns", spec.page_size % 16 == 0)
      .set("kPoolList", spec.kv.size() > 1)
      .set("kLeftWindow", spec.window_left >= 0)
      .set("kSoftcap", scores.softcap > 0)
      .set("kFoldableScale", is_scale_foldable(spec))
      .set("kSinks", scores.has_sinks)
      .set("kAlibi", scores.alibi_stride.has_value())
      .set("kAlibiAhead", scores.alibi_stride && spec.window_right != 0)
      .set("BiasElement", scores.relative_bias ? scores.relative_bias->table.dtype : DType::f32)
      .set("kBiasForm", static_cast<int>(scores.relative_bias ? bias_form : BiasForm::none))
      .set("kTree", spec.tree.has_value())
      .set("kSharedPrefixes", config.prefix.has_value())
      .set("kMaskForm", static_cast<int>(config.mask.form))
      .set("MaskElement", spec.mask ? spec.mask->dtype : DType::boolean)
      .set_invariant(spec.batch_invariant());
}

class AttentionKernel final : public Kernel {
 public:
  /// The spec's values and output begin at `first_column` of the call's.
  AttentionKernel(CudaDevice& device, const AttentionSpec& spec, int first_column = 0)
      : spec_(spec),
        out_offset_(first_column * size_of(spec.dtype)),
        value_offset_(first_column * size_of(spec.kv_format.dtype)) {
    const AttentionConfig config = choose_config(spec, device.gpu());
    Constants constants = shared_constants(spec, config, BiasForm::direct);
    decode_q_len_ = config.decode_q_len;
    if (spec.kv.size() > 1) {
      stages_.push_back(make_pool_table_stage(device, spec, value_offset_));
    }
    if (spec.tree) {
      stages_.push_back(make_tree_stage(device, spec));
    }
    if (config.rotated_before > 0) {
      stages_.push_back(make_rotate_stage(device, spec, config.rotated_before));
    }
    if (config.mask.pass) {
      stages_.push_back(make_mask_stage(device, spec, *config.mask.pass));
    }
    if (config.prefix) {
      const PrefixConfig& prefix = *config.prefix;
      stages_.push_back(make_prefix_plan_stage(device, spec, prefix, constants));
      stages_.push_back(prefix.hopper ? make_hopper_stage(device, spec, *prefix.hopper, constants)
                                      : make_prefix_stage(device, spec, prefix, constants));
    }
    if (config.decode) {
      stages_.push_back(make_decode_stage(
          device, spec, *config.decode,
          shared_constants(spec, config, BiasForm::direct, config.decode->paired_heads)));
    }
    if (spec.scores.relative_bias && (config.portable || config.hopper || config.wide)) {
      const bool seeds = config.hopper && config.hopper->seeds_bias;
      const BiasForm form = seeds ? BiasForm::seeds : BiasForm::pairs;
      stages_.push_back(
          make_bias_pairs_stage(device, spec, form, seeds ? config.hopper->tile.heads : 1));
      constants = shared_constants(spec, config, form);
    }
    if (config.portable) {
      stages_.push_back(make_portable_stage(device, *config.portable, constants));
    }
    if (config.hopper) {
      stages_.push_back(make_hopper_stage(device, spec, *config.hopper, constants));
    }
    if (config.wide) {
      stages_.push_back(make_wide_prefill_stage(device, spec, *config.wide, constants));
    }
  }

  std::int64_t workspace_bytes() const override {
    std::int64_t bytes = 0;
    for (const StagePtr& stage : stages_) {
      bytes += share_of_workspace(*stage);
    }
    return bytes;
  }

  std::vector<Launch> launches() const override {
    std::vector<Launch> all;
    for (const StagePtr& stage : stages_) {
      stage->describe(all);
    }
    return all;
  }

  void run(Stream& stream, const Arguments& arguments) const override {
    Launcher& launcher = Launcher::of(stream);
    AttentionProblem problem = bind(arguments);
    problem.fault_word = launcher.fault_word();
    Operand workspace = arguments.workspace;
    for (const StagePtr& stage : stages_) {
      stage->launch(launcher, arguments, workspace.address(), problem);
      workspace = workspace.advanced(share_of_workspace(*stage));
    }
  }

 private:
  static std::int64_t share_of_workspace(const AttentionStage& stage) {
    return round_up(stage.workspace_bytes(), kAllocationAlignment);
  }

  AttentionProblem bind(const Arguments& arguments) const {
    const auto indices = [&](AttentionSpec::Slot slot) {
      return arguments[slot].address<const std::int32_t>();
    };
    AttentionProblem problem{
        .q = view_of(spec_.q, arguments[AttentionSpec::kQ]),
        .out = view_of(spec_.out, arguments[AttentionSpec::kOut].advanced(out_offset_)),
        .lse = view_of(spec_.lse.value_or(HeadsLayout()), arguments[AttentionSpec::kLse]),
        .kv = source_of(spec_.kv.front(), arguments, 0, value_offset_),
        .pool_index = indices(AttentionSpec::kPoolIndex),
        .q_starts = indices(AttentionSpec::kQStarts),
        .kv_starts = indices(AttentionSpec::kKvStarts),
        .kv_lens = indices(AttentionSpec::kKvLens),
        .page_table = indices(AttentionSpec::kPageTable),
        .page_table_stride = spec_.page_table_stride,
        .batch = static_cast<std::int32_t>(spec_.batch),
        .heads = spec_.heads,
        .kv_heads = spec_.kv_heads,
        .heads_per_kv_head = Divisor::of(spec_.heads / spec_.kv_heads),
        .q_tokens = clamped_length(spec_.q_tokens),
        .kv_tokens = clamped_length(spec_.kv_tokens),
        .max_q_len = clamped_length(spec_.max_q_len),
        .max_kv_len = clamped_length(spec_.max_kv_len),
        .page_size =
            Divisor::of(static_cast<std::int32_t>(std::max<std::int64_t>(spec_.page_size, 1))),
        .pool_count = static_cast<std::int32_t>(spec_.kv.size()),
        .window_left = window_side(spec_.window_left),
        .window_right = window_side(spec_.window_right),
        .decode_q_len = decode_q_len_,
        .scale = spec_.scores.scale,
        .softcap = spec_.scores.softcap,
        .inverse_scale = 1 / spec_.scores.scale,
        .sinks = arguments[AttentionSpec::kSinks].address<const float>(),
        .alibi_slopes = arguments[AttentionSpec::kAlibiSlopes].address<const float>(),
        .alibi_stride = spec_.scores.alibi_stride.value_or(0),
        .k_scale = view_of(spec_.kv_format.k_scale),
        .v_scale = view_of(spec_.kv_format.v_scale),
    };
    problem.k_scale.heads = arguments[AttentionSpec::kKScale].address<const float>();
    problem.v_scale.heads = arguments[AttentionSpec::kVScale].address<const float>();
    if (const auto& bias = spec_.scores.relative_bias) {
      problem.relative_bias = arguments[AttentionSpec::kRelativeBias].address();
      problem.relative_bias_stride = bias->table.row_stride;
      problem.relative_radius = static_cast<std::int32_t>(bias->radius);
    }
    if (spec_.mask) {
      const Dims& strides = spec_.mask->strides;
      problem.mask = {arguments[AttentionSpec::kMask].address(), strides[0], strides[2],
                      strides[1]};
      problem.mask_key_stride = strides[3];
    }
    return problem;
  }

  AttentionSpec spec_;
  std::int64_t out_offset_;
  std::int64_t value_offset_;
  std::int32_t decode_q_len_ = 0;
  std::vector<StagePtr> stages_;
};

/// Values that are too wide for one kernel: it runs twice, and finds the same weights each time.
class SlicedKernel final : public Kernel {
 public:
  SlicedKernel(CudaDevice& device, const AttentionSpec& spec)
      : first_(device, with_value_dim(spec, kWidestSlice)),
        second_(device, with_value_dim(spec, spec.value_dim - kWidestSlice), kWidestSlice) {}

  std::int64_t workspace_bytes() const override {
    return std::max(first_.workspace_bytes(), second_.workspace_bytes());
  }

  std::vector<Launch> launches() const override {
    std::vector<Launch> all = first_.launches();
    std::ranges::move(second_.launches(), std::back_inserter(all));
    return all;
  }

  void run(Stream& stream, const Arguments& arguments) const override {
    first_.run(stream, arguments);
    second_.run(stream, arguments);
  }

 private:
  static AttentionSpec with_value_dim(AttentionSpec spec, int value_dim) {
    spec.value_dim = value_dim;
    spec.values_in_keys = false;
    return spec;
  }

  AttentionKernel first_;
  AttentionKernel second_;
};

}  // namespace

KernelPtr prepare_attention(CudaDevice& device, const AttentionSpec& spec) {
  if (needs_value_slices(spec, device.gpu())) {
    return std::make_shared<SlicedKernel>(device, spec);
  }
  return std::make_shared<AttentionKernel>(device, spec);
}

}  // namespace treadle::backend::cuda
