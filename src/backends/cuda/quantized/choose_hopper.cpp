// Chooses the tiling of kernels/quantized/hopper.cu by an estimate of its time.
#include <algorithm>
#include <cmath>
#include <optional>

#include "backends/cuda/matmul/gpcs.h"
#include "backends/cuda/quantized/config.h"
#include "core/fail.h"

namespace treadle::backend::cuda {
namespace {

bool folds_scales(const QuantizedChoice& choice) {
  return choice.weight.step.folds_scales(choice.product.a.dtype != DType::f16);
}

/// The longest round whose operands and products fit in registers, or 0.
int round_slices(const QuantizedChoice& choice, const QuantizedConfig& config) {
  constexpr int kAddressRegisters = 14;
  const StepLayout& step = choice.weight.step;
  const int group_slices = kStepSlices / step.groups;
  const int spare = multiplier_registers(config.warps / 4, config.resident_blocks) -
                    (kAddressRegisters + config.tokens / 2 + 2 * step.code_bits +
                     2 * ceil_div(step.record_bits(), 32) + (step.groups > 1 ? 8 : 0));
  // One instruction may name no more registers than a thread has when the block starts.
  constexpr int kRegistersBesideSums = 30;
  if (config.tokens / 2 + kRegistersBesideSums >
      registers_at_launch(config.warps / 4, config.resident_blocks)) {
    return 0;
  }
  const int least = folds_scales(choice) ? 4 : std::min(4, group_slices);
  for (int slices = kStepSlices; slices >= least; slices /= 2) {
    const int groups = folds_scales(choice) ? 0 : ceil_div(slices, group_slices);
    if (4 * slices + groups * config.tokens / 2 <= spare && choice.permits("round", slices)) {
      return slices;
    }
  }
  return 0;
}

/// Completes a configuration whose tile, cluster and residents are set, unless it does not fit.
std::optional<QuantizedConfig> complete(const QuantizedChoice& choice, QuantizedConfig config) {
  const int warpgroups = config.warps / 4;
  if (choice.grouping &&
      (config.tokens != choice.grouping.tile_rows || config.cluster_blocks() > 1)) {
    return std::nullopt;
  }
  config.round_slices = round_slices(choice, config);
  QuantizedHopperLayout layout{choice.stage(config.warps), config.tokens, kMaxStages};
  const int most_stages = (shared_bytes_for(choice.gpu, config.resident_blocks) -
                           (layout.bytes() - layout.ring_bytes())) /
                          layout.stage_bytes();
  const int inbox_stages =
      config.splits > 1 ? ceil_div(layout.inbox_bytes(config.splits), layout.stage_bytes()) : 0;
  if (config.round_slices == 0 || most_stages < std::max(2, inbox_stages) ||
      config.splits > choice.steps() || (config.shares && config.splits > 1) ||
      (warpgroups == 1 && config.resident_blocks == 1)) {
    return std::nullopt;
  }
  config.stages = choice.forced.integer_or("stages", std::min(most_stages, kMaxStages));
  if (config.stages < std::max(2, inbox_stages) || config.stages > most_stages) {
    return std::nullopt;
  }
  layout.stages = config.stages;
  config.shared_bytes = layout.bytes();
  const bool gains_by_turns = config.tokens >= 48 && choice.weight.step.groups == 1;
  config.takes_turns =
      warpgroups > 1 && choice.one_of("turns", gains_by_turns ? 1 : 0, {0, 1}) == 1;

  config.row_tiles = choice.row_tiles(config.tokens);
  config.column_tiles = ceil_div(choice.fragments(), config.warps * (config.shares ? 2 : 1));
  config.band_tiles = choice.within("band", choice.grouping ? Grouping::kBandTiles : 16, 1, 1024);
  const std::int64_t items = config.row_tiles * config.column_tiles;
  const int blocks = choice.within("blocks", config.resident_blocks, 1, config.resident_blocks);
  const int at_once = blocks * resident_clusters(choice.gpu, config.cluster_blocks());
  const std::int64_t even = ceil_div(items, ceil_div(items, at_once));
  config.workers =
      config.splits > 1 ? items : (choice.grouping ? std::min<std::int64_t>(items, at_once) : even);
  return config;
}

/// The instructions with which a warp decodes a step and adds its groups' products.
double step_instructions(const QuantizedChoice& choice, int tokens) {
  const StepLayout& step = choice.weight.step;
  const double decoding = step.codes != CodeKind::integer ? 110
                          : step.high_plane_bits() > 0    ? 130
                                                          : 72;
  const double group =
      (step.sub_scale_bits > 0 ? 10 : 0) + tokens * (step.has_offsets ? 1.25 : 0.5);
  return decoding + (folds_scales(choice) ? 0 : step.groups * group);
}

/// The longest of several things that overlap, which they do better with a higher `power`.
double overlapped(std::initializer_list<double> times, double power) {
  double sum = 0;
  for (const double time : times) {
    sum += std::pow(time, power);
  }
  return std::pow(sum, 1 / power);
}

/// The constants are a least-squares fit to timed tilings on an H100.
double expected_nanoseconds(const QuantizedChoice& choice, const QuantizedConfig& config) {
  const StepLayout& step = choice.weight.step;
  const double tokens = config.tokens;
  const double warpgroups = config.warps / 4.0;
  const double strip_bytes = step.codes_bytes() + step.header_bytes();
  const auto load =
      static_cast<double>(ceil_div(choice.busy_row_tiles(config.tokens) * config.column_tiles,
                                   resident_clusters(choice.gpu, config.cluster_blocks())));
  const bool is_alone = config.resident_blocks == 1;
  // Blocks that can share a multiprocessor mostly do, even while others are free.
  const double together = is_alone ? 1 : (load > 1 ? 2 : 1.72);
  const double waves = is_alone ? load : std::max(1.0, (std::ceil(load / 2) + load / 2) / 2);

  const double issue = 24 + step_instructions(choice, config.tokens);
  const double tensor = 75 + 1.9 * tokens;
  const double l2 =
      0.0077 * (256 * tokens / (config.shares ? 2 : 1) + 8 * warpgroups * strip_bytes);
  const double step_time =
      overlapped({together * warpgroups * issue, together * warpgroups * tensor, together * l2,
                  issue + tensor + 35, 700.0 / (config.stages - 1)},
                 4);
  const double results = tokens * warpgroups;
  const double tile = static_cast<double>(ceil_div(choice.steps(), config.splits)) * step_time +
                      4 * results + (config.splits > 1 ? 380 + 4.8 * results : 0);
  const double memory = 0.00034 * strip_bytes *
                        static_cast<double>(2 * choice.fragments() * choice.weight.steps *
                                            choice.grouping.busy_experts);
  return (is_alone ? 2430 : 1830) + (config.shares ? 330 : 0) +
         overlapped({waves * tile, memory}, 8);
}

}  // namespace

QuantizedConfig choose_quantized_hopper(const QuantizedChoice& choice) {
  std::optional<QuantizedConfig> best;
  double best_time = 0;
  const auto consider = [&](const QuantizedConfig& candidate) {
    if (const std::optional<QuantizedConfig> config = complete(choice, candidate)) {
      const double time = expected_nanoseconds(choice, *config);
      if (!best || time < best_time) {
        best = config;
        best_time = time;
      }
    }
  };
  for (const int tokens : {8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 144, 160}) {
    for (const int warps : {4, 8, 12, 16}) {
      // 0 stands for two blocks that share x.
      for (int splits = 0; splits <= kMaxCluster; ++splits) {
        for (const int resident : {1, 2}) {
          if (choice.permits("tokens", tokens) && choice.permits("warps", warps) &&
              choice.permits("splits", std::max(splits, 1)) &&
              choice.permits("shares", splits == 0 ? 1 : 0) &&
              choice.permits("resident", resident)) {
            consider({.kernel = QuantizedKernel::hopper,
                      .tokens = tokens,
                      .warps = warps,
                      .resident_blocks = resident,
                      .splits = std::max(splits, 1),
                      .shares = splits == 0});
          }
        }
      }
    }
  }
  if (!best) {
    fail_unsupported("matmul: what is forced cannot serve this product with a quantised weight");
  }
  return *best;
}

}  // namespace treadle::backend::cuda
