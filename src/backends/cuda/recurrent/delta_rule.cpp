// Launches the kernels of the gated delta rule: kernels/recurrent/delta_steps.cu, and for long
// sequences delta_prepare.cu and delta_chunks.cu.
#include <fmt/format.h>

#include <cmath>

#include "backends/cuda/layers/launch_list.h"
#include "backends/cuda/layers/vector_width.h"
#include "backends/cuda/recurrent/recurrent.h"
#include "backends/cuda/recurrent/views.h"
#include "core/fail.h"
#include "core/integers.h"

namespace treadle::backend::cuda {
namespace {

using Launches = LaunchList<DeltaRuleParams>;

/// Steps through so many tokens take about as long as one chunk.
constexpr int kLongestStepped = 16;

struct ChunkConfig {
  int warps = 0;
  int stages = 0;
  bool wgmma = false;
};

/// Nothing if every sequence is to go step by step.
std::optional<ChunkConfig> choose_chunks(const DeltaRuleSpec& spec, const GpuInfo& gpu) {
  const ForcedConfig& forced = spec.forced();
  VectorWidth width(0);
  for (const HeadsLayout& layout : {spec.q, spec.k, spec.v, spec.out}) {
    width.fit(spec.dtype, layout);
  }
  const bool suits = spec.dtype != DType::f32 && width.elements() == 8 && spec.key_dim % 16 == 0 &&
                     spec.value_dim % ChunkLayout::kWarpColumns == 0;
  const bool may_be_long = spec.sequences.tokens >= spec.sequences.batch + kLongestStepped;
  if (!suits || spec.batch_invariant() || forced.integer_or("chunks", may_be_long ? 1 : 0) == 0 ||
      spec.sequences.tokens <= kLongestStepped) {
    return std::nullopt;
  }
  // A block's warps share what it loads, so it has as many as still leave a block for most
  // multiprocessors. Beyond 128 rows the state leaves the registers no room for eight.
  const int head_warps = spec.value_dim / ChunkLayout::kWarpColumns;
  const std::int64_t all_warps =
      std::min(spec.sequences.batch,
               1 + (spec.sequences.tokens - spec.sequences.batch) / ChunkRecord::kTokens) *
      spec.value_heads * head_warps;
  ChunkConfig config{.warps = spec.key_dim <= 128 ? 8 : 4};
  while (config.warps > 1 && (head_warps % config.warps != 0 ||
                              4 * all_warps < 3 * gpu.multiprocessors * config.warps)) {
    config.warps /= 2;
  }
  config.wgmma = gpu.has_wgmma() && spec.key_dim <= 128 && head_warps % 4 == 0 &&
                 forced.text("family") != "portable" && forced.integer_or("warps", 4) == 4;
  config.warps = config.wgmma ? 4 : forced.integer_or("warps", config.warps);
  if (config.warps < 1 || config.warps > 8 || head_warps % config.warps != 0) {
    fail_unsupported("gated_delta_rule: the forced config cannot serve this call: warps");
  }
  const int fitting = gpu.shared_bytes_per_block /
                      ChunkLayout{spec.key_dim, config.warps, config.wgmma}.stage_bytes();
  config.stages = std::min(forced.integer_or("stages", 3), fitting);
  return config.stages >= 2 ? std::optional(config) : std::nullopt;
}

void bind(DeltaRuleParams& params, const Arguments& arguments, const Launcher& launcher) {
  bind_batch<DeltaRuleSpec>(params.sequences, arguments, launcher);
  params.q.data = arguments[DeltaRuleSpec::kQ].address();
  params.k.data = arguments[DeltaRuleSpec::kK].address();
  params.v.data = arguments[DeltaRuleSpec::kV].address();
  params.out.data = arguments[DeltaRuleSpec::kOut].address();
  params.state.data = arguments[DeltaRuleSpec::kState].address();
  params.log_decay.data = arguments[DeltaRuleSpec::kLogDecay].address();
  params.beta.data = arguments[DeltaRuleSpec::kBeta].address();
  params.records = arguments.workspace.address<ChunkRecord>();
}

void add_steps(CudaDevice& device, const DeltaRuleSpec& spec, Constants constants,
               const DeltaRuleParams& params, Launches& launches) {
  VectorWidth key_width(ceil_div(spec.key_dim, 8));
  key_width.divide(spec.key_dim).fit(spec.dtype, spec.q).fit(spec.dtype, spec.k);
  VectorWidth value_width(4);
  value_width.divide(spec.value_dim)
      .fit(spec.dtype, spec.v)
      .fit(spec.dtype, spec.out)
      .fit(DType::f32, spec.state);
  const std::int64_t all_warps =
      spec.sequences.batch * spec.value_heads * ceil_div(spec.value_dim, kStepColumns);
  if (all_warps > INT32_MAX) {
    fail_unsupported("gated_delta_rule: {} sequences of {} heads are too many for one call",
                     spec.sequences.batch, spec.value_heads);
  }
  // A short call's states are spread over all multiprocessors.
  const auto spread = static_cast<int>(ceil_div(all_warps, device.gpu().multiprocessors));
  const int warps = std::clamp(spec.forced().integer_or("step_warps", spread), 1, 8);
  constants.set("kWarps", warps)
      .set("kValueHeads", params.value_heads)
      .set("kHeadsPerKeyHead", params.heads_per_key_head)
      .set("kKeyVector", key_width.elements())
      .set("kValueVector", value_width.elements());
  launches.add(device.compile("recurrent/delta_steps.cu", "delta_steps", constants),
               {.grid = {ceil_div(all_warps, warps)}, .block = {32 * warps}}, params);
}

}  // namespace

KernelPtr prepare_delta_rule(CudaDevice& device, const DeltaRuleSpec& spec) {
  const std::optional<ChunkConfig> chunks = choose_chunks(spec, device.gpu());
  const DeltaRuleParams params{.sequences = view_of(spec.sequences),
                               .q = view_of(spec.q),
                               .k = view_of(spec.k),
                               .v = view_of(spec.v),
                               .out = view_of(spec.out),
                               .state = view_of(spec.state),
                               .log_decay = view_of(spec.log_decay),
                               .beta = view_of(spec.beta),
                               .value_heads = spec.value_heads,
                               .heads_per_key_head = spec.value_heads / spec.key_heads,
                               .longest_stepped = chunks ? kLongestStepped : INT32_MAX};
  Constants constants;
  constants.set("Element", spec.dtype)
      .set("DecayElement", spec.log_decay.dtype)
      .set("BetaElement", spec.beta.dtype)
      .set("kKeyDim", spec.key_dim)
      .set("kValueDim", spec.value_dim)
      .set("kQueryScale", static_cast<float>(1 / std::sqrt(spec.key_dim)))
      .set_invariant(spec.batch_invariant());
  if (!chunks) {
    auto kernel = std::make_shared<Launches>("chunks=0", bind);
    add_steps(device, spec, constants, params, *kernel);
    return kernel;
  }

  const std::int64_t records =
      most_pieces(spec.sequences, ChunkRecord::kTokens, kLongestStepped) * spec.value_heads;
  auto kernel = std::make_shared<Launches>(
      fmt::format("chunks=1,family={},warps={},stages={}", chunks->wgmma ? "hopper" : "portable",
                  chunks->warps, chunks->stages),
      bind, records * sizeof(ChunkRecord));
  add_steps(device, spec, constants, params, *kernel);
  kernel->add(device.compile("recurrent/delta_prepare.cu", "delta_prepare", constants),
              {{records}, {PrepareLayout::kThreads}, PrepareLayout::bytes(spec.key_dim)}, params);
  const int strips = spec.value_dim / (chunks->warps * ChunkLayout::kWarpColumns);
  constants.set("kWarps", chunks->warps)
      .set("kStages", chunks->stages)
      .set("kWgmma", chunks->wgmma);
  kernel->add(
      device.compile("recurrent/delta_chunks.cu", "delta_chunks", constants),
      {{spec.sequences.batch * spec.value_heads * strips},
       {32 * (chunks->warps + ChunkLayout::kLoaderWarps)},
       chunks->stages * ChunkLayout{spec.key_dim, chunks->warps, chunks->wgmma}.stage_bytes()},
      params);
  return kernel;
}

}  // namespace treadle::backend::cuda
