// Routes and families, and what the kernels' choosers share.
#include "backends/cuda/matmul/config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "backends/cuda/matmul/choosers.h"
#include "backends/cuda/matmul/gpcs.h"
#include "core/fail.h"
#include "core/integers.h"

namespace treadle::backend::cuda {
namespace {

constexpr std::array<std::string_view, 5> kRouteNames = {"dot", "gemv", "wide_gemv", "split_k",
                                                         "tiled"};
constexpr std::array<std::string_view, 6> kKernelNames = {
    "gemv_rows", "gemv_columns", "general", "portable", "hopper", "hopper_wide"};

constexpr std::int64_t kMaxSplits = 1024;

/// The general kernel is a family of its own, so that tests can force it on any types.
enum class Family { general, portable, hopper };
constexpr std::array<std::string_view, 3> kFamilyNames = {"general", "portable", "hopper"};

template <typename Enum, std::size_t kCount>
std::optional<Enum> forced_name(const ForcedConfig& forced, std::string_view key,
                                const std::array<std::string_view, kCount>& names) {
  const std::optional<std::string_view> name = forced.text(key);
  if (!name) {
    return std::nullopt;
  }
  const auto index = std::find(names.begin(), names.end(), *name) - names.begin();
  if (index == std::ssize(names)) {
    fail_unsupported("matmul: CUDA has no {} named '{}'", key, *name);
  }
  return static_cast<Enum>(index);
}

Family choose_family(const MatmulChoice& choice) {
  const std::optional<Family> forced = forced_name<Family>(choice.forced, "family", kFamilyNames);
  if (forced == Family::hopper && !hopper_can_serve(choice)) {
    fail_unsupported(
        "matmul: the forced family hopper needs sm_90, and two operands of one type with a "
        "contiguous axis (k, for f32), 16-byte alignment and at most two batch axes");
  }
  if (forced.value_or(Family::hopper) == Family::hopper && hopper_can_serve(choice)) {
    return Family::hopper;
  }
  const Product& product = choice.product;
  const bool has_mma = product.a.dtype == product.b.dtype && !product.is_exact_f32();
  return forced != Family::general && has_mma ? Family::portable : Family::general;
}

/// The forced route, or else the natural one. `tiled` may still become `split_k`.
MatmulRoute choose_route(const MatmulChoice& choice) {
  const Product& product = choice.product;
  if (const auto forced = forced_name<MatmulRoute>(choice.forced, "route", kRouteNames)) {
    const bool serves = (forced != MatmulRoute::dot || product.m() * product.n() == 1) &&
                        (forced != MatmulRoute::gemv || product.m() == 1) &&
                        (forced != MatmulRoute::wide_gemv || product.m() <= kWideRows);
    if (!serves) {
      fail_unsupported("matmul: the forced route {} cannot serve an output of {} x {}",
                       to_string(*forced), product.m(), product.n());
    }
    return *forced;
  }
  if (product.m() == 1) {
    return product.n() == 1 ? MatmulRoute::dot : MatmulRoute::gemv;
  }
  // With few columns too, the work lies in k alone.
  const bool is_deep = product.n() * product.batches() < 512 && product.k() > 16 * product.n();
  return product.m() <= kWideRows && product.n() > kWideRows && !is_deep ? MatmulRoute::wide_gemv
                                                                         : MatmulRoute::tiled;
}

MatmulConfig choose_kernel(const MatmulChoice& choice, MatmulRoute route) {
  if (route == MatmulRoute::dot || route == MatmulRoute::gemv) {
    return choose_gemv(choice);
  }
  const Family family = choose_family(choice);
  if (family == Family::hopper) {
    const bool is_wide = route == MatmulRoute::wide_gemv && choice.product.a.dtype != DType::f32;
    return is_wide ? choose_hopper_wide(choice) : choose_hopper(choice);
  }
  return family == Family::portable ? choose_portable(choice) : choose_general(choice);
}

OperandAccess access_of(const Matrix& matrix, bool along_k) {
  return {along_k, (along_k ? matrix : matrix.transposed()).has_aligned_rows()};
}

}  // namespace

int MatmulChoice::one_of(std::string_view key, int chosen,
                         std::initializer_list<int> allowed) const {
  const int value = forced.integer_or(key, chosen);
  if (std::find(allowed.begin(), allowed.end(), value) == allowed.end()) {
    fail_unsupported("matmul: the forced {}={} cannot serve this product", key, value);
  }
  return value;
}

int MatmulChoice::within(std::string_view key, std::int64_t chosen, std::int64_t least,
                         std::int64_t most) const {
  const int value =
      forced.integer_or(key, static_cast<int>(std::max(least, std::min(chosen, most))));
  if (value < least || value > most) {
    fail_unsupported("matmul: {}={} cannot serve this product, which needs {} to {}", key, value,
                     least, most);
  }
  return value;
}

bool MatmulChoice::permits(std::string_view key, int value) const {
  return forced.integer_or(key, value) == value;
}

OperandAccess MatmulChoice::a_access() const {
  return access_of(product.a, product.a.runs_along_rows());
}

OperandAccess MatmulChoice::weight_access() const {
  OperandAccess access = access_of(product.b, product.b.runs_along_rows());
  access.aligned =
      access.aligned && (!product.up || access_of(*product.up, access.along_k).aligned);
  return access;
}

void MatmulChoice::cut_into_tiles(MatmulConfig& config) const {
  const int columns = config.tile_n / product.weight_matrices();
  config.row_tiles = ceil_div(product.m(), config.tile_m * config.cluster_m);
  config.column_tiles = ceil_div(product.n(), columns * config.cluster_n);
  config.work_items = config.row_tiles * config.column_tiles * product.batches();
  // Neighbouring blocks load a tile more cheaply than distant ones do. So they share the larger
  // operand, or else the one that their cluster does not.
  const bool shares_a = config.cluster_m == config.cluster_n
                            ? product.m() > product.n() * product.weight_matrices()
                            : config.cluster_m > config.cluster_n;
  config.across =
      config.kernel == MatmulKernel::hopper && within("across", shares_a ? 1 : 0, 0, 1) == 1;
  // Tiles that run together read the least when they cover a square. Bands are of even size.
  const int together = config.placed ? kGpcMultiprocessors : gpu.multiprocessors;
  const double side = std::sqrt(1.0 * together * config.tile_m * config.tile_n);
  const std::int64_t extent = config.across ? product.n() * product.weight_matrices() : product.m();
  const std::int64_t bands =
      std::max<std::int64_t>(1, std::llround(static_cast<double>(extent) / side));
  const std::int64_t tiles = config.across ? config.column_tiles : config.row_tiles;
  config.band_tiles = within("band", ceil_div(tiles, bands), 1, 1024);
}

void MatmulChoice::split_depth(MatmulConfig& config, std::int64_t wanted) const {
  const std::int64_t steps = std::max<std::int64_t>(1, ceil_div(product.k(), config.tile_k));
  const std::int64_t most = splitting == Splitting::never ? 1 : kMaxSplits;
  const int splits =
      within("splits", splitting == Splitting::always ? std::max<std::int64_t>(wanted, 2) : wanted,
             1, most);
  const std::int64_t split_steps = ceil_div(steps, splits);
  config.splits = static_cast<int>(ceil_div(steps, split_steps));
  config.split_depth = split_steps * config.tile_k;
  config.partial = config.splits > 1 || splitting == Splitting::always;
  config.work_items *= config.splits;
}

std::int64_t MatmulChoice::splits_to_fill(const MatmulConfig& config, std::int64_t blocks,
                                          std::int64_t least_depth) const {
  return std::max<std::int64_t>(1, std::min(blocks / config.work_items, product.k() / least_depth));
}

MatmulConfig choose_matmul_config(const Product& product, const GpuInfo& gpu,
                                  const ForcedConfig& forced) {
  MatmulChoice choice{product, gpu, forced};
  const MatmulRoute route = choose_route(choice);
  if (route == MatmulRoute::split_k) {
    choice.splitting = MatmulChoice::Splitting::always;
  } else if (product.norm_weight || (route == MatmulRoute::tiled && forced.text("route"))) {
    choice.splitting = MatmulChoice::Splitting::never;
  }
  MatmulConfig config = choose_kernel(choice, route);
  config.route = route == MatmulRoute::tiled && config.partial ? MatmulRoute::split_k : route;
  return config;
}

bool should_fuse_norm(const Product& product, const GpuInfo& gpu, const ForcedConfig& forced) {
  const MatmulChoice choice{product, gpu, forced};
  if (!choice.permits("fuse_norm", 1) || product.batch_axes > 0 || product.k() == 0) {
    return false;
  }
  const MatmulRoute route = choose_route(choice);
  if (route == MatmulRoute::dot || route == MatmulRoute::gemv) {
    return gemv_reads_aligned_rows(choice);
  }
  // The wide kernel rounds x times the norm's weight, which could overflow in f16.
  return route == MatmulRoute::wide_gemv && choose_family(choice) == Family::hopper &&
         choice.a_access().along_k && product.a.dtype == DType::bf16 &&
         product.norm_weight->dtype == DType::bf16 && product.norm_weight->alignment >= 16;
}

std::string_view to_string(MatmulRoute route) {
  return kRouteNames[static_cast<std::size_t>(route)];
}

std::string_view to_string(MatmulKernel kernel) {
  return kKernelNames[static_cast<std::size_t>(kernel)];
}

std::string describe(const MatmulConfig& config) {
  const std::string tile = fmt::format("tile_m={},tile_n={}", config.tile_m, config.tile_n);
  switch (config.kernel) {
    case MatmulKernel::gemv_rows:
      return fmt::format("tile_n={},threads={},warps_k={},unroll={},splits={}", config.tile_n,
                         config.threads, config.warps_k, config.unroll, config.splits);
    case MatmulKernel::gemv_columns:
      return fmt::format("unroll={},splits={}", config.unroll, config.splits);
    case MatmulKernel::general:
      return fmt::format("family=general,{},band={},splits={}", tile, config.band_tiles,
                         config.splits);
    case MatmulKernel::portable:
      return fmt::format("family=portable,{},stages={},band={},splits={}", tile, config.stages,
                         config.band_tiles, config.splits);
    case MatmulKernel::hopper:
      return fmt::format(
          "family=hopper,{},swap_ab={:d},ping_pong={:d},cluster_m={},cluster_n={},cluster_k={},"
          "splits={},placed={:d},stages={},across={:d},band={}",
          tile, config.swap_ab, config.ping_pong, config.cluster_m, config.cluster_n,
          config.cluster_k, config.splits, config.placed, config.stages, config.across,
          config.band_tiles);
    case MatmulKernel::hopper_wide:
      return fmt::format("family=hopper,{},box_rows={},tile_k={},stages={},cluster_k={}", tile,
                         config.box_rows, config.tile_k, config.stages, config.cluster_k);
  }
  return {};
}

}  // namespace treadle::backend::cuda
