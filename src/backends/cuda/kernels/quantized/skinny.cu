// A few rows of x against a quantised weight, on sm_80 and later, where the time goes into reading
// the weight once.
//
// A tile is kFragments fragments, and a block takes every gridDim.x-th. Its kWarps warps, no more
// than there are steps, divide a tile's steps and meet only to add their sums. Each has a ring of
// its own, which it fills while the previous kernel still runs and keeps full from tile to tile. x
// goes through registers, one step ahead; its rows are a multiple of 4 long, and aligned to match.
//
// With kNorm, each block first finds the rows' root mean squares, and x is normalised on its way.
#include "quantized/warp_step.cuh"

namespace treadle::backend::cuda {

constexpr int kWarps = Config::kWarps;
constexpr int kStages = Config::kStages;
constexpr SkinnyLayout kLayout{weight_stage(), kTokens, kWarps, kStages};
constexpr int kBarriersOffset = kLayout.barriers_offset();
constexpr int kRingOffset = kLayout.ring_offset();
constexpr int kWarpBytes = kLayout.warp_bytes();
constexpr int kLaneColumns = kStepDepth / kWarpSize;
constexpr int kSumTiles = kFragments * kTokenTiles;
constexpr int kOwnSumTiles = (kSumTiles + kWarps - 1) / kWarps;

__device__ __forceinline__ int this_warp() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0);
}

__device__ __forceinline__ uint8_t* scratch_of(int warp) {
  extern __shared__ __align__(128) uint8_t shared[];
  return shared + warp * kWarpBytes;
}

/// Walks through a warp's steps of its block's tiles. With kMapped it uses TMA: cp.async
/// shares a queue with the loads of x, which then wait for the weights ahead of them.
class WeightRing {
 public:
  __device__ __forceinline__ WeightRing(const MappedQuantizedParams& maps, int expert, int warp)
      : maps_(maps), expert_(expert), warp_(warp), step_(warp) {
    if constexpr (Config::kMapped) {
      if (const int lane = threadIdx.x % kWarpSize; lane < kStages) {
        barrier_init(barrier(lane), 1);
        fence_barrier_init();
      }
    }
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      fill_stage();
    }
  }

  __device__ __forceinline__ const uint8_t* wait_for_stage() const {
    if constexpr (Config::kMapped) {
      barrier_wait(barrier(stage_), parity_);
    } else {
      wait_for_copies<kStages - 1>();
      __syncwarp();
    }
    return stage();
  }

  /// Once the warp has used the stage. It then goes on to the next.
  __device__ __forceinline__ void fill_stage() {
    const QuantizedParams& params = maps_.quantized;
    const bool has_step = tile_ < static_cast<int>(params.product.column_tiles);
    __syncwarp();
    if constexpr (Config::kMapped) {
      if (has_step && elect_one()) {
        load_weights(maps_, expert_, tile_, step_, shared_address(stage()), barrier(stage_));
      }
    } else {
      if (has_step) {
        copy_weights(params, expert_, tile_, step_, shared_address(stage()));
      }
      commit_copies();
    }
    if (++stage_ == kStages) {
      stage_ = 0;
      parity_ ^= 1;
    }
    step_ += kWarps;
    if (step_ >= params.steps) {
      step_ = warp_;
      tile_ += gridDim.x;
    }
  }

 private:
  __device__ __forceinline__ uint8_t* stage() const {
    return scratch_of(warp_) + kRingOffset + stage_ * weight_stage().bytes();
  }

  __device__ __forceinline__ unsigned barrier(int stage) const {
    return shared_address(scratch_of(warp_)) + kBarriersOffset + 8 * stage;
  }

  const MappedQuantizedParams& maps_;
  const int expert_;
  const int warp_;
  int tile_ = blockIdx.x;
  int step_;
  int stage_ = 0;
  unsigned parity_ = 1;  ///< The first filling takes it to 0.
};

/// A lane's columns of one step of the block's tokens. So that no load waits on a branch, those
/// outside x read its last row or column.
class Tokens {
 public:
  __device__ __forceinline__ Tokens(const QuantizedParams& params, const Rows& rows)
      : params_(params),
        x_(static_cast<const Element*>(params.product.a.data) +
           rows.first_of_x * params.product.a.row_stride),
        last_token_(rows.count - 1) {}

  __device__ __forceinline__ void prefetch_norm_weight(int warp) const {
#pragma unroll 1
    for (int step = warp; step < params_.steps; step += kWarps) {
      prefetch_element<Config::Norm>(params_.product.norm_weight, read_column(step));
    }
  }

  /// The whole block calls this.
  __device__ __forceinline__ void measure(int warp) {
    constexpr int kTogether = kTokens <= 4 ? 4 : 16 / kTokens;
    float squares[kTokens] = {};
#pragma unroll 1
    for (int first_step = warp; first_step < params_.steps; first_step += kTogether * kWarps) {
#pragma unroll
      for (int i = 0; i < kTogether * kTokens; ++i) {
        const int step = first_step + i / kTokens * kWarps;
        const Run run = load_run(i % kTokens, step);
        const float sum =
            fmaf(run[0], run[0], run[1] * run[1]) + fmaf(run[2], run[2], run[3] * run[3]);
        squares[i % kTokens] += column(step) < params_.depth ? sum : 0.0F;
      }
    }
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      const float sum = warp_sum(squares[token]);
      if (lane == 0) {
        reinterpret_cast<float*>(scratch_of(warp))[token] = sum;
      }
    }
    __syncthreads();
    float sum = 0.0F;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      sum += reinterpret_cast<const float*>(scratch_of(other))[lane % kTokens];
    }
    norm_factor_ = rsqrtf(__fdividef(sum, params_.depth) + params_.product.norm_epsilon);
    __syncthreads();
  }

  __device__ __forceinline__ void load(int step) {
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      runs_[token] = load_run(token, step);
    }
    if constexpr (Config::kNorm) {
      norm_weight_ = NormRun::load(params_.product.norm_weight, read_column(step));
    }
  }

  __device__ __forceinline__ void store(int step, uint8_t* target) const {
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      Run run = runs_[token];
      if constexpr (Config::kNorm) {
        const float factor =
            kTokens == 1 ? norm_factor_ : __shfl_sync(kAllLanes, norm_factor_, token);
        run = Run::from([&](int i) { return runs_[token][i] * factor * norm_weight_[i]; });
      }
      (column(step) < params_.depth ? run : Run{})
          .store(target + token * kPaddedStepBytes, column(0));
    }
  }

 private:
  using Run = Packed<Element, kLaneColumns>;
  using NormRun = Packed<Config::Norm, kLaneColumns>;

  static __device__ __forceinline__ int column(int step) {
    return step * kStepDepth + threadIdx.x % kWarpSize * kLaneColumns;
  }

  __device__ __forceinline__ int read_column(int step) const {
    return min(column(step), params_.depth - kLaneColumns);
  }

  __device__ __forceinline__ Run load_run(int token, int step) const {
    const int row = token == 0 ? 0 : min(token, last_token_);
    return Run::load(x_ + row * params_.product.a.row_stride, read_column(step));
  }

  const QuantizedParams& params_;
  const Element* const x_;
  const int last_token_;
  Run runs_[kTokens];
  NormRun norm_weight_;
  float norm_factor_;  ///< Of the token whose number is the lane's, modulo kTokens.
};

/// What a warp needs to store one tile of sums.
struct OwnOutput {
  FragmentOutput output;
  StripTerms terms;
};

/// Adds the warps' sums in their order, and stores them. Warp w takes the tiles w, w + kWarps...
__device__ __forceinline__ void finish_tile(const QuantizedParams& params, int warp,
                                            const WarpSums& sums,
                                            const OwnOutput (&outputs)[kOwnSumTiles]) {
  const auto sums_of = [](int writer, int tile) -> float4& {
    return reinterpret_cast<float4*>(
        scratch_of(writer))[tile * kWarpSize + threadIdx.x % kWarpSize];
  };
#pragma unroll
  for (int tile = 0; tile < kSumTiles; ++tile) {
    const float(&four)[4] = sums[tile / kTokenTiles][tile % kTokenTiles];
    sums_of(warp, tile) = {four[0], four[1], four[2], four[3]};
  }
  __syncthreads();
  float totals[kOwnSumTiles][4] = {};
#pragma unroll
  for (int own = 0; own < kOwnSumTiles; ++own) {
    if (warp + own * kWarps < kSumTiles) {
#pragma unroll
      for (int writer = 0; writer < kWarps; ++writer) {
        const float4 part = sums_of(writer, warp + own * kWarps);
        totals[own][0] += part.x;
        totals[own][1] += part.y;
        totals[own][2] += part.z;
        totals[own][3] += part.w;
      }
    }
  }
  __syncthreads();
#pragma unroll
  for (int own = 0; own < kOwnSumTiles; ++own) {
    if (warp + own * kWarps < kSumTiles) {
      if constexpr (kSpreadsGroups) {
        totals[own][0] = warp_sum<4>(totals[own][0]);
        totals[own][2] = warp_sum<4>(totals[own][2]);
      }
      outputs[own].output.store(params.product, params.groups, outputs[own].terms, totals[own]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize, Config::kResidentBlocks)
    quantized_skinny(const __grid_constant__ MappedQuantizedParams maps) {
  const QuantizedParams& params = maps.quantized;
  const int warp = this_warp();
  allow_next_kernel();
  if constexpr (kGrouped) {
    if constexpr (Config::kMapped) {
      if (threadIdx.x == 0) {
        prefetch_weight_maps(maps);
      }
    }
    wait_for_previous_kernel();
  }
  const Rows rows = rows_of<kTokens>(params.groups, params.rows, blockIdx.y);
  if (kGrouped && rows.count == 0) {
    return;
  }
  WeightRing ring(maps, rows.expert, warp);
  Tokens tokens(params, rows);
  if constexpr (Config::kNorm) {
    tokens.prefetch_norm_weight(warp);
  }
  wait_for_previous_kernel();
  tokens.load(warp);
  if constexpr (Config::kNorm) {
    tokens.measure(warp);
  }

  for (int tile = blockIdx.x; tile < static_cast<int>(params.product.column_tiles);
       tile += gridDim.x) {
    OwnOutput outputs[kOwnSumTiles];
#pragma unroll
    for (int own = 0; own < kOwnSumTiles; ++own) {
      const int index = warp + own * kWarps;
      if (index < kSumTiles) {
        const int fragment = tile * kFragments + index / kTokenTiles;
        outputs[own] = {{params.product, rows, fragment, index % kTokenTiles},
                        terms_of(params, rows.expert, fragment)};
      }
    }
    WarpSums sums = {};
#pragma unroll 1
    for (int step = warp; step < params.steps; step += kWarps) {
      tokens.store(step, scratch_of(warp));
      tokens.load(step + kWarps < params.steps ? step + kWarps : warp);
      __syncwarp();
      WarpStep(ring.wait_for_stage(), step).multiply(scratch_of(warp), sums);
      ring.fill_stage();
    }
    finish_tile(params, warp, sums, outputs);
  }
}

}  // namespace treadle::backend::cuda
