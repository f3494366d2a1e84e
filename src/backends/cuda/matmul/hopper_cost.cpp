#include "backends/cuda/matmul/hopper_cost.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backends/cuda/matmul/gpcs.h"
#include "core/integers.h"

namespace treadle::backend::cuda {
namespace {

/// The longest of several things that overlap, which they never quite do: their 4-norm.
template <typename... Times>
double overlapped(Times... times) {
  return std::sqrt(std::sqrt(((times * times * times * times) + ...)));
}

/// The same for things that overlap better: their 8-norm.
template <typename... Times>
double pipelined(Times... times) {
  return std::sqrt(overlapped(times * times...));
}

double real(std::int64_t count) {
  return static_cast<double>(count);
}

/// Whether the operand has lines that start within a sector of L2.
bool is_misaligned(const Matrix& operand, OperandAccess access) {
  const std::int64_t stride = access.along_k ? operand.row_stride : operand.column_stride;
  return stride * size_of(operand.dtype) % 32 != 0;
}

class Estimate {
 public:
  Estimate(const Product& product, const GpuInfo& gpu, const MatmulConfig& config,
           const HopperCosts& costs)
      : product_(product),
        config_(config),
        costs_(costs),
        multiprocessors_(gpu.multiprocessors),
        waves_(ceil_div(config.work_items, resident_clusters(gpu, config.cluster_blocks()))),
        blocks_(real(ceil_div(config.work_items, waves_) * config.cluster_blocks())),
        steps_(real(ceil_div(config.split_depth, config.tile_k * config.cluster_k))) {}

  double total() const {
    const double friction = all_steps() * products() * costs_.product_friction_factor;
    const double waves = pipelined(real(waves_) * tile(), overlapped(memory(), friction, energy()));
    return start() + std::max(waves, misaligned_loads()) + end();
  }

  /// The loads of a product of several waves, if no requests are merged.
  double unmerged_loads() const {
    // The slowest timings took 1.8. A little less leaves a choice where all tilings need luck.
    constexpr double kUnmergedRow = 1.71;
    const double rows = real(product_.m()) / row_tiles() / config_.cluster_n +
                        weight_rows() / column_tiles() / config_.cluster_m;
    return waves_ > 1 ? all_steps() * std::sqrt(busy_share()) * rows * kUnmergedRow : 0.0;
  }

  /// Kinds that are seldom the fastest, so that the fit has seen few of them.
  bool is_unusual() const {
    constexpr int kMostStreamingRows = 256;
    return config_.partial || (slabs() == 1 && waves_ > 3 && product_.m() > kMostStreamingRows);
  }

 private:
  double busy_share() const { return blocks_ / multiprocessors_; }
  double weight_rows() const { return real(product_.n() * product_.weight_matrices()); }
  /// Of one batch entry.
  double operand_bytes() const {
    return (real(product_.m()) + weight_rows()) * real(product_.k() * size_of(product_.a.dtype));
  }
  double all_steps() const { return real(waves_) * steps_; }
  double row_tiles() const { return real(config_.row_tiles * config_.cluster_m); }
  double column_tiles() const { return real(config_.column_tiles * config_.cluster_n); }
  double sums() const { return config_.tile_m * config_.tile_n; }
  double results() const { return sums() / product_.weight_matrices(); }
  double rows_of_a() const { return real(std::min<std::int64_t>(config_.tile_m, product_.m())); }
  int slabs() const { return (config_.swap_ab ? config_.tile_n : config_.tile_m) / kPanelRows; }

  /// How many tiles lie down and across a patch of this many blocks, which is about square.
  std::pair<double, double> patch_of(double blocks) const {
    const double tiles = blocks / (config_.cluster_k * config_.splits);
    const double down = std::min(
        row_tiles(),
        std::max(std::sqrt(tiles * config_.tile_n / config_.tile_m), tiles / column_tiles()));
    return {down, std::min(column_tiles(), tiles / down)};
  }

  /// Loading one row of an operand, for which `tiles` of a patch ask, `multicast` at a time.
  /// `is_paired` says that blocks with neighbouring numbers need the same row.
  double l2_row(double tiles, int multicast, bool is_paired) const {
    const double row = costs_.l2_row;
    const double others = std::max(tiles - 1, 0.0);
    if (multicast > 1) {
      return row / multicast;  // Such requests are not merged.
    }
    if (config_.placed) {
      return row * costs_.placed_l2_factor / (1 + others);
    }
    const bool has_pairs = is_paired && config_.cluster_blocks() == 1;
    return row * (has_pairs ? costs_.paired_l2_factor : 1.0) / (1 + others * costs_.merge_factor);
  }

  /// A GPC has all of a placed patch, and else a random share of the wave. Idle multiprocessors
  /// help less than in proportion, since some GPCs are full all the same.
  double l2_step() const {
    const auto [down, across] =
        patch_of(config_.placed ? kGpcMultiprocessors * busy_share() : blocks_);
    const double row_of_a = l2_row(across, config_.cluster_n, config_.across && column_tiles() > 1);
    const double weight_row = l2_row(down, config_.cluster_m, !config_.across && row_tiles() > 1);
    return std::sqrt(busy_share()) * (real(product_.m()) / row_tiles() * row_of_a +
                                      weight_rows() / column_tiles() * weight_row);
  }

  /// Of one step.
  double products() const {
    constexpr int kNarrowSide = 128;
    const int side_n = config_.swap_ab ? config_.tile_m : config_.tile_n;
    const double exact_sum = config_.ping_pong ? costs_.exact_ping_pong_sum : costs_.exact_sum;
    return sums() * (product_.is_exact_f32() ? exact_sum : costs_.sum) +
           slabs() * (costs_.slab + std::max(kNarrowSide - side_n, 0) * costs_.narrow_slab_row);
  }

  double step() const {
    const double received = config_.cluster_n > 1 ? rows_of_a() * costs_.multicast_row_of_a : 0.0;
    const double memory_share =
        std::min(1.0, operand_bytes() * costs_.read_byte / (all_steps() * products()));
    const double latency = costs_.latency * (1 + memory_share * costs_.busy_latency_factor);
    return pipelined(products(), received, l2_step(), costs_.least_step,
                     latency / (config_.stages - 1));
  }

  /// Where TMA is the limit, it hides all else.
  double misaligned_loads() const {
    const double rows =
        (is_misaligned(product_.a, config_.a) ? rows_of_a() / config_.cluster_n : 0.0) +
        (is_misaligned(product_.b, config_.b) ? 1.0 * config_.tile_n / config_.cluster_m : 0.0);
    return all_steps() * rows * costs_.misaligned_row;
  }

  double extra_store() const {
    const bool is_direct = config_.output == TileOutput::direct;
    if (product_.n() % 2 != 0 || (!config_.partial && product_.out.column_stride != 1)) {
      return is_direct ? costs_.scattered_direct_result : costs_.scattered_reduced_result;
    }
    return is_direct ? costs_.direct_result : 0.0;
  }

  /// What an epilogue costs beyond the simplest one.
  double extra_epilogue() const {
    const bool is_smooth =
        product_.activation != Activation::none && product_.activation != Activation::relu;
    // Not fitted: of two mirrored tilings with a bias and GELU, the swapped one took a tenth
    // longer.
    constexpr double kSwappedFactor = 1.2;
    const bool is_slower = config_.swap_ab && config_.ping_pong && !product_.up;
    const double activation = costs_.activation * (is_slower ? kSwappedFactor : 1.0);
    return results() * (extra_store() + (is_smooth ? activation : 0.0) +
                        (product_.beta != 0.0F ? costs_.old_value : 0.0));
  }

  double tile() const {
    const double main_loop = steps_ * step();
    const bool shares_loads = config_.cluster_m * config_.cluster_n > 1;
    const double epilogue = results() * costs_.result + extra_epilogue();
    if (config_.ping_pong) {
      return std::hypot(main_loop, 2 * epilogue + costs_.ping_pong_tile) +
             results() * costs_.ping_pong_result +
             (shares_loads ? steps_ * costs_.multicast_ping_pong_step : 0.0);
    }
    const bool is_crowded = sums() > 2 * kWarpgroupThreads * kMaxSumsBesideResults;
    return main_loop + epilogue + costs_.tile +
           (is_crowded ? results() * costs_.crowded_result : 0);
  }

  double memory() const {
    const bool is_shared = std::min(config_.row_tiles, config_.column_tiles) > 1;
    const double read_once = config_.cluster_m > 1 ? costs_.multicast_read_byte : costs_.read_byte;
    const double idle_share = 1 - busy_share();
    const double read = operand_bytes() * (is_shared ? costs_.shared_read_byte : read_once) *
                        (1 + idle_share * idle_share * costs_.idle_read_factor);
    const double written =
        real(product_.m()) * real(product_.n() * size_of(product_.out.dtype)) * costs_.written_byte;
    // A staged tile's last chunk may write columns again.
    const int columns = config_.tile_n / product_.weight_matrices();
    const bool repeats = config_.output == TileOutput::staged && columns % kChunkColumns != 0;
    return real(product_.batches()) * (read + written * (repeats ? costs_.repeat_factor : 1.0));
  }

  double energy() const {
    const double rows = rows_of_a() / config_.cluster_n + 1.0 * config_.tile_n / config_.cluster_m;
    return real(config_.work_items * config_.cluster_blocks()) / multiprocessors_ * steps_ *
           (sums() * costs_.sum_energy + rows * costs_.row_energy);
  }

  double start() const {
    return costs_.launch + config_.tile_n * costs_.first_weight_row +
           rows_of_a() * costs_.first_row_of_a + (config_.placed ? costs_.placed_launch : 0.0) +
           (config_.cluster_n > 1 ? costs_.multicast_of_a : 0.0);
  }

  double end() const {
    const double last_sums = rows_of_a() * config_.tile_n;
    const double epilogue = config_.ping_pong ? extra_epilogue() : 0.0;
    if (config_.output == TileOutput::reduced) {
      // Such blocks are not persistent, so that each wave pays.
      return real(waves_) *
             (epilogue + costs_.reduction +
              last_sums * (config_.cluster_k - 1) / config_.cluster_k * costs_.sent_sum);
    }
    const double finish =
        costs_.finish_kernel + real(waves_) * busy_share() * sums() * costs_.partial_sum;
    return epilogue + last_sums / product_.weight_matrices() * busy_share() * costs_.last_result +
           (config_.partial ? finish : 0.0);
  }

  const Product& product_;
  const MatmulConfig& config_;
  const HopperCosts& costs_;
  double multiprocessors_;
  std::int64_t waves_;
  double blocks_;  ///< In a wave.
  double steps_;   ///< Of a block, for one tile.
};

}  // namespace

double expected_nanoseconds(const Product& product, const GpuInfo& gpu, const MatmulConfig& config,
                            const HopperCosts& costs) {
  return Estimate(product, gpu, config, costs).total();
}

double cautious_nanoseconds(const Product& product, const GpuInfo& gpu, const MatmulConfig& config,
                            const HopperCosts& costs) {
  const Estimate estimate(product, gpu, config, costs);
  constexpr double kUnusualFactor = 1.03;
  return std::max(estimate.total(), estimate.unmerged_loads()) *
         (estimate.is_unusual() ? kUnusualFactor : 1.0);
}

}  // namespace treadle::backend::cuda
