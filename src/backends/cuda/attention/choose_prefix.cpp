// The configuration of kernels/attention/prefix_plan.cu, and of the kernel that takes its works.
#include <algorithm>

#include "backends/cuda/attention/choosers.h"

namespace treadle::backend::cuda {

std::optional<PrefixConfig> choose_prefix(const AttentionSpec& spec, const GpuInfo& gpu,
                                          bool suits_hopper) {
  // A window soon leaves a prefix behind.
  if (!spec.shared_prefixes || spec.window_left >= 0 || spec.batch < 2 ||
      spec.batch > PrefixParams::kLargestBatch) {
    return std::nullopt;
  }
  PrefixConfig config;
  int resident_blocks = gpu.multiprocessors;
  if (suits_hopper) {
    config.hopper = choose_hopper_for_prefixes(spec, gpu);
    config.most_sequences = config.hopper->tile.tokens;
  } else {
    config.portable = size_portable(spec, gpu, MaskForm::none, spec.batch * head_ratio(spec) > 64);
    config.most_sequences =
        16 * config.portable->row_tiles * config.portable->warps / head_ratio(spec);
    resident_blocks *= 2;
  }
  if (config.most_sequences < 2) {
    return std::nullopt;
  }
  config.wanted_works =
      spec.forced().integer_or("prefix_works", std::max(resident_blocks / spec.kv_heads, 1));
  require(config.wanted_works >= 1 && config.wanted_works <= 4096, "prefix_works");
  // Each group may add a work, and a block finds the end up to a whole grid beyond the last.
  const int works_of_grid = std::max(config.wanted_works, resident_blocks / spec.kv_heads + 1);
  config.work_places = config.wanted_works + static_cast<int>(spec.batch / 2) + works_of_grid;
  config.slots =
      config.wanted_works * std::min<std::int64_t>(config.most_sequences, spec.batch) + spec.batch;
  return config;
}

}  // namespace treadle::backend::cuda
