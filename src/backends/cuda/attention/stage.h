// An attention call is a few stages, each of one kernel file.
#pragma once

#include <memory>

#include "backends/cuda/attention/config.h"
#include "backends/cuda/cuda_device.h"
#include "backends/cuda/launcher.h"

namespace treadle::backend::cuda {

class AttentionStage {
 public:
  virtual ~AttentionStage() = default;
  virtual std::int64_t workspace_bytes() const { return 0; }
  virtual void describe(std::vector<Launch>& launches) const = 0;
  /// `workspace` is this stage's alone. A stage may point `problem` at it for those that follow.
  virtual void launch(Launcher& launcher, const Arguments& arguments, std::byte* workspace,
                      AttentionProblem& problem) const = 0;
};
using StagePtr = std::unique_ptr<const AttentionStage>;

/// `value_offset` is as in source_of().
StagePtr make_pool_table_stage(CudaDevice& device, const AttentionSpec& spec,
                               std::int64_t value_offset);
StagePtr make_bias_pairs_stage(CudaDevice& device, const AttentionSpec& spec, BiasForm form,
                               int interleaved_heads);
StagePtr make_tree_stage(CudaDevice& device, const AttentionSpec& spec);
StagePtr make_rotate_stage(CudaDevice& device, const AttentionSpec& spec, int tensors);
StagePtr make_mask_stage(CudaDevice& device, const AttentionSpec& spec,
                         const MaskPassConfig& config);
/// `constants` are those that all the attention kernels take.
StagePtr make_decode_stage(CudaDevice& device, const AttentionSpec& spec,
                           const DecodeConfig& config, Constants constants);
StagePtr make_portable_stage(CudaDevice& device, const PortableConfig& config, Constants constants);
StagePtr make_hopper_stage(CudaDevice& device, const AttentionSpec& spec,
                           const HopperConfig& config, Constants constants);

StagePtr make_wide_prefill_stage(CudaDevice& device, const AttentionSpec& spec,
                                 const WidePrefillConfig& config, Constants constants);
StagePtr make_prefix_plan_stage(CudaDevice& device, const AttentionSpec& spec,
                                const PrefixConfig& config, Constants constants);
StagePtr make_prefix_stage(CudaDevice& device, const AttentionSpec& spec,
                           const PrefixConfig& config, Constants constants);

/// Adds those of kernels/attention/portable.cuh, or of hopper_wide.cuh.
void add_constants(const PortableConfig& config, Constants& constants);
void add_constants(const WideConfig& config, Constants& constants);

inline HeadsView view_of(const HeadsLayout& layout, const Operand& operand) {
  return {operand.address(), layout.outer_stride, layout.token_stride, layout.head_stride};
}

/// The values begin `value_offset` bytes into their rows.
inline KvSource source_of(const KvLayout& layout, const Arguments& arguments, std::size_t index,
                          std::int64_t value_offset) {
  const std::size_t slot = AttentionSpec::kFirstKv + 2 * index;
  return {view_of(layout.k, arguments[slot]),
          view_of(layout.v, arguments[slot + 1].advanced(value_offset)),
          static_cast<std::int32_t>(layout.pages)};
}

}  // namespace treadle::backend::cuda
