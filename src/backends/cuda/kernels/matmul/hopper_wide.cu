// A few rows of a against a large b, on Hopper, where the time goes into reading b once. f16 or
// bf16, each contiguous along either axis; an `a` that runs along m takes a whole panel.
//
// The weights take the tensor core's M side, and the kTokens rows of a its N side. A block holds
// kPanels panels of 64 weight rows: of b, or in the gated form half of b and half of up. The
// kSplits blocks of a cluster share one such tile and divide k. To make more tiles instead, one of
// a single panel may have only kBoxRows of its rows; the sums of what lies behind them are dropped.
//
// Warpgroup 0 multiplies, and one thread of the last warp loads. A step is kSlabs times 64 values
// of k, and kStages steps form a ring. For each stage, `full` counts the loader and its bytes, and
// `empty` the four multiplying warps. Constant weights fill the ring while the previous kernel
// still runs. The next kernel may start once the last load is under way, or with kEarlyStart at
// once.
//
// At the end a block lays its sums over the ring as [token][weight row]. With splits, it sends each
// part to the inbox of the block that finishes it, where `delivered` counts the bytes, and the
// parts are added in rank order. No block reads another's memory, so none has to wait to exit.
//
// With kNorm (bf16 only, which cannot overflow here) warpgroup 1 multiplies each stage of a by the
// norm's weight in place, and its warps then arrive on `scaled`. It also collects the sums of
// squares by which the results are scaled, and they too count on `delivered`.
#include "matmul/tma.cuh"

namespace treadle::backend::cuda {

constexpr int kLoaderThread = (Config::kNorm ? 2 : 1) * kWarpgroupThreads;
constexpr int kThreads = kLoaderThread + kWarpSize;
constexpr int kTokens = Config::kTileM;
constexpr int kPanels = Config::kTileN / kPanelRows;
constexpr int kOutPanels = kPanels / kWeightMatrices;
constexpr int kOutColumns = kOutPanels * kPanelRows;
constexpr int kBoxRows = Config::kBoxRows;
constexpr int kStoredColumns = kOutPanels * kBoxRows;
constexpr int kTileK = Config::kTileK;
constexpr int kSlabs = kTileK / kPanelDepth;
constexpr int kStages = Config::kStages;
constexpr int kSplits = Config::kCluster;
constexpr int kMathBarrier = 1;
static_assert(kBoxRows == kPanelRows || (kPanels == 1 && Config::kBAlongK));
static_assert(Config::kAAlongK || (kTokens == kPanelRows && !Config::kNorm));

constexpr WideProductLayout kLayout{.tile_m = kTokens,
                                    .tile_n = Config::kTileN,
                                    .slabs = kSlabs,
                                    .stages = kStages,
                                    .splits = kSplits,
                                    .weight_matrices = kWeightMatrices,
                                    .has_norm = Config::kNorm,
                                    .box_rows = kBoxRows};
constexpr int kSlabBytes = kLayout.slab_bytes();
constexpr int kStageBytes = kLayout.stage_bytes();
constexpr int kScaleBytes = kLayout.scale_bytes();
constexpr int kScalesOffset = kLayout.scales_offset();
constexpr int kInboxOffset = kLayout.inbox_offset();
constexpr int kSquaresOffset = kLayout.squares_offset();
constexpr int kBarriersOffset = kLayout.barriers_offset();
constexpr int kSquaresBytes = kBarriersOffset - kSquaresOffset;
/// A token's sums, with padding that spreads tokens over the banks.
constexpr int kTokenBytes = (Config::kTileN + 4) * 4;
static_assert(kTokens * kTokenBytes <= kStages * kStageBytes);

constexpr int kRunsAcross = kOutColumns / 4;
constexpr int kPassTokens = kLayout.pass_tokens();
constexpr int kPasses = kTokens / kPassTokens;
constexpr int kOwnPasses = kLayout.own_passes();
constexpr int kPassBytes = kLayout.pass_bytes();

/// Addresses in shared memory.
struct Layout {
  unsigned base = shared_base();

  __device__ unsigned weights(int stage, int slab, int panel) const {
    return base + stage * kStageBytes + slab * kSlabBytes + panel * kBoxRows * kRowBytes;
  }
  __device__ unsigned tokens(int stage, int slab) const { return weights(stage, slab, kPanels); }
  __device__ unsigned scales(int stage) const { return base + kScalesOffset + stage * kScaleBytes; }
  __device__ unsigned inbox(int sender, int own_pass, int matrix) const {
    return base + kInboxOffset + (sender * kOwnPasses + own_pass) * kPassBytes +
           (matrix * kWarpgroupThreads + threadIdx.x) * 16;
  }
  __device__ unsigned squares(int sender, int token) const {
    return base + kSquaresOffset + (sender * kTokens + token) * 4;
  }
  __device__ unsigned full(int stage) const {
    return base + kBarriersOffset + stage * kBarrierBytes;
  }
  __device__ unsigned empty(int stage) const { return full(kStages + stage); }
  __device__ unsigned scaled(int stage) const { return full(2 * kStages + stage); }
  __device__ unsigned delivered() const { return full(3 * kStages); }

  /// Laid over the ring.
  __device__ unsigned sum(int token, int row) const { return base + token * kTokenBytes + row * 4; }
  /// This thread's run of a pass.
  __device__ unsigned run(int pass, int matrix) const {
    return sum(pass * kPassTokens + threadIdx.x / kRunsAcross,
               matrix * kOutColumns + threadIdx.x % kRunsAcross * 4);
  }
};

/// A block's share of the product.
struct Share {
  unsigned batch;
  int rank;
  int first_column;
  int first_depth;
  int steps;  ///< At least 1.

  __device__ __forceinline__ explicit Share(const MatmulParams& params) {
    const Work<unsigned> work(params, blockIdx.x / kSplits);
    batch = work.batch;
    rank = blockIdx.x % kSplits;
    first_column = work.tile * kStoredColumns;
    const auto all_steps = static_cast<unsigned>((params.k + kTileK - 1) / kTileK);
    const int first_step = all_steps * rank / kSplits;
    first_depth = first_step * kTileK;
    steps = all_steps * (rank + 1) / kSplits - first_step;
  }

  __device__ __forceinline__ int depth(int step, int slab) const {
    return first_depth + step * kTileK + slab * kPanelDepth;
  }
};

__device__ __forceinline__ void load_operands(const HopperMatmulParams& maps, const Layout& layout,
                                              const Share& share) {
  const MatmulParams& params = maps.product;
  const MappedOperand<Config::kAAlongK, kTokens> a(maps.a, params, params.a, params.m, share.batch);
  const MappedOperand<Config::kBAlongK, kBoxRows> weights[2] = {
      {maps.b, params, params.b, params.n, share.batch},
      {maps.up, params, params.up, params.n, share.batch}};
  const int slab_bytes =
      a.bytes(0, kTokens) + kWeightMatrices * weights[0].bytes(share.first_column, kStoredColumns);
  const auto each_weight_box = [&](int step, auto visit) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const auto& matrix = weights[panel / kOutPanels];
      const int row = share.first_column + panel % kOutPanels * kPanelRows;
      if (matrix.has_box(row)) {
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          visit(matrix.box(row), slab, panel, row, share.depth(step, slab));
        }
      }
    }
  };
  const auto load_weights = [&](int step, int stage) {
    barrier_arrive_expect(layout.full(stage), kSlabs * slab_bytes + kScaleBytes);
    each_weight_box(step, [&](const auto& matrix, int slab, int panel, int row, int depth) {
      matrix.load(layout.weights(stage, slab, panel), layout.full(stage), CacheHint::evict_first,
                  row, depth);
    });
    if constexpr (Config::kNorm) {
      tma_load(layout.scales(stage), &maps.norm_weight, layout.full(stage), CacheHint::normal,
               share.depth(step, 0), 0);
    }
  };
  const auto load_tokens = [&](int step, int stage) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      a.box(0).load(layout.tokens(stage, slab), layout.full(stage), CacheHint::normal, 0,
                    share.depth(step, slab));
    }
  };

  const int early_steps = Config::kConstantWeights ? min(kStages, share.steps) : 0;
  for (int step = 0; step < early_steps; ++step) {
    load_weights(step, step);
  }
  for (int step = early_steps; step < min(params.prefetch, share.steps); ++step) {
    each_weight_box(step, [](const auto& matrix, int, int, int row, int depth) {
      matrix.prefetch(row, depth);
    });
  }
  if constexpr (Config::kEarlyStart) {
    allow_next_kernel();
  }
  wait_for_previous_kernel();

  RingPosition<kStages> position;
  for (int step = 0; step < share.steps; ++step, position.advance()) {
    if (step >= early_steps) {
      barrier_wait(layout.empty(position.stage), position.parity ^ 1);
      load_weights(step, position.stage);
    }
    load_tokens(step, position.stage);
  }
  allow_next_kernel();
}

/// Eight threads take a token's row of a slab, so the warpgroup takes 16 tokens in a pass.
constexpr int kNormPasses = (kTokens + 15) / 16;

__device__ __forceinline__ void apply_norm_weight(const Layout& layout, int stage,
                                                  float (&squares)[kNormPasses]) {
  struct alignas(16) Words {
    uint32_t values[4];
  };
  const int chunk = threadIdx.x % 8;
  const int token = threadIdx.x % kWarpgroupThreads / 8;
  if (token < kTokens) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const Words scales = shared_at<Words>(layout.scales(stage) + slab * kRowBytes + chunk * 16);
      const unsigned first = layout.tokens(stage, slab) + swizzled_offset(token, chunk);
      Words inputs[kNormPasses];
#pragma unroll
      for (int pass = 0; pass < kNormPasses; ++pass) {
        inputs[pass] = shared_at<Words>(first, pass * 16 * kRowBytes);
      }
#pragma unroll
      for (int pass = 0; pass < kNormPasses; ++pass) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          uint32_t& word = inputs[pass].values[i];
          const float2 pair = unpack_two<bf16>(word);
          squares[pass] += fmaf(pair.x, pair.x, pair.y * pair.y);
          asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(word) : "r"(scales.values[i]));
        }
        shared_at<Words>(first, pass * 16 * kRowBytes) = inputs[pass];
      }
    }
  }
}

__device__ __forceinline__ void normalize(const Layout& layout, const Share& share) {
  const int lane = threadIdx.x % kWarpSize;
  float squares[kNormPasses] = {};
  RingPosition<kStages> position;
  for (int step = 0; step < share.steps; ++step, position.advance()) {
    barrier_wait(layout.full(position.stage), position.parity);
    apply_norm_weight(layout, position.stage, squares);
    fence_async_shared();
    __syncwarp();
    if (lane == 0) {
      barrier_arrive(layout.scaled(position.stage));
    }
  }
#pragma unroll
  for (int pass = 0; pass < kNormPasses; ++pass) {
    const float sum = warp_sum<8>(squares[pass]);
    const int token = pass * 16 + threadIdx.x % kWarpgroupThreads / 8;
    const int receiver = lane % 8;
    if (receiver < kSplits && token < kTokens) {
      if constexpr (kSplits > 1) {
        send_remote(remote_address(layout.squares(share.rank, token), receiver), sum,
                    remote_address(layout.delivered(), receiver));
      } else {
        shared_at<float>(layout.squares(0, token)) = sum;
      }
    }
  }
  if constexpr (kSplits == 1) {
    barrier_arrive(layout.delivered());
  }
}

/// Leaves this block's sums in shared memory.
__device__ __forceinline__ void multiply(const Layout& layout, int steps) {
  const int lane = threadIdx.x % kWarpSize;
  float sums[kPanels][kTokens / 2];
  RingPosition<kStages> position;
  for (int step = 0; step < steps; ++step, position.advance()) {
    const MatrixDescriptor weights =
        panel_descriptor<Config::kBAlongK>(layout.weights(position.stage, 0, 0));
    const MatrixDescriptor tokens =
        panel_descriptor<Config::kAAlongK>(layout.tokens(position.stage, 0));
    barrier_wait(layout.full(position.stage), position.parity);
    if constexpr (Config::kNorm) {
      barrier_wait(layout.scaled(position.stage), position.parity);
    }
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kSlabs * 4; ++i) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        wgmma<Element, !Config::kBAlongK, !Config::kAAlongK>(
            sums[panel],
            weights.advanced(i / 4 * kSlabBytes + panel * kPanelBytes +
                             i % 4 * kSliceBytes<Config::kBAlongK>),
            tokens.advanced(i / 4 * kSlabBytes + i % 4 * kSliceBytes<Config::kAAlongK>),
            step > 0 || i > 0);
      }
    }
    wgmma_commit();
    // Loads are the limit, so freeing the stage at once is worth more than overlapping products.
    wgmma_wait<0>();
    if (lane == 0) {
      barrier_arrive(layout.empty(position.stage));
    }
  }
  fence_registers(sums);

  named_barrier_sync(kMathBarrier, kWarpgroupThreads);
  const unsigned first = layout.sum(lane % 4 * 2, threadIdx.x / kWarpSize * 16 + lane / 4);
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const int token = i / 4 * 8 + i % 2;
      const int row = panel * kPanelRows + i / 2 % 2 * 8;
      shared_at<float>(first, token * kTokenBytes + row * 4) = sums[panel][i];
    }
  }
  named_barrier_sync(kMathBarrier, kWarpgroupThreads);
}

__device__ __forceinline__ void send_sums(const Layout& layout, int rank) {
  float4 runs[kPasses][kWeightMatrices];
#pragma unroll
  for (int i = 0; i < kPasses * kWeightMatrices; ++i) {
    const int pass = i / kWeightMatrices;
    runs[pass][i % kWeightMatrices] = shared_at<float4>(layout.run(pass, i % kWeightMatrices));
  }
#pragma unroll
  for (int i = 0; i < kPasses * kWeightMatrices; ++i) {
    const int pass = i / kWeightMatrices;
    const int matrix = i % kWeightMatrices;
    send_remote(remote_address(layout.inbox(rank, pass / kSplits, matrix), pass % kSplits),
                runs[pass][matrix], remote_address(layout.delivered(), pass % kSplits));
  }
}

/// A thread's part of its block's passes. They are handled in groups, so that their loads overlap.
class Finisher {
 public:
  __device__ __forceinline__ Finisher(const MatmulParams& params, const Share& share)
      : params_(params),
        epilogue_(params, share.batch, 0),
        column_(threadIdx.x % kRunsAcross * 4 < kStoredColumns
                    ? share.first_column + threadIdx.x % kRunsAcross * 4
                    : params.n),
        first_token_(share.rank * kPassTokens + threadIdx.x / kRunsAcross) {}

  __device__ __forceinline__ void load_addends(int first_pass) {
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      addends_[i] = epilogue_.load(token(first_pass + i), column_);
    }
  }

  /// The first group's addends are loaded already.
  __device__ __forceinline__ void store_all(const Layout& layout) {
#pragma unroll 1
    for (int first_pass = 0; first_pass < kOwnPasses; first_pass += kGroup) {
      if (first_pass > 0) {
        load_addends(first_pass);
      }
      float sums[kGroup][kWeightMatrices][4];
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        gather(layout, min(first_pass + i, kOwnPasses - 1), sums[i]);
      }
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        epilogue_.store(token(first_pass + i), column_, sums[i], addends_[i]);
      }
    }
  }

 private:
  static constexpr int kGroup = kOwnPasses < 4 ? kOwnPasses : 4;

  __device__ __forceinline__ int token(int own_pass) const {
    return first_token_ + own_pass * kSplits * kPassTokens;
  }

  __device__ __forceinline__ void gather(const Layout& layout, int own_pass,
                                         float (&sums)[kWeightMatrices][4]) const {
    float scale = 1.0F;
    if constexpr (Config::kNorm) {
      float squares = 0.0F;
#pragma unroll
      for (int sender = 0; sender < kSplits; ++sender) {
        squares += shared_at<float>(layout.squares(sender, min(token(own_pass), kTokens - 1)));
      }
      scale = rsqrtf(__fdividef(squares, params_.k) + params_.norm_epsilon);
    }
#pragma unroll
    for (int matrix = 0; matrix < kWeightMatrices; ++matrix) {
      float4 sum = shared_at<float4>(kSplits > 1 ? layout.inbox(0, own_pass, matrix)
                                                 : layout.run(own_pass, matrix));
#pragma unroll
      for (int sender = 1; sender < kSplits; ++sender) {
        const float4 part = shared_at<float4>(layout.inbox(sender, own_pass, matrix));
        sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      sums[matrix][0] = sum.x * scale;
      sums[matrix][1] = sum.y * scale;
      sums[matrix][2] = sum.z * scale;
      sums[matrix][3] = sum.w * scale;
    }
  }

  const MatmulParams& params_;
  const Epilogue<4> epilogue_;
  const int column_;
  const int first_token_;
  Epilogue<4>::Addends addends_[kGroup];
};

__device__ __forceinline__ void init_barriers(const Layout& layout, int rank) {
  for (int stage = 0; stage < kStages; ++stage) {
    barrier_init(layout.full(stage), 1);
    barrier_init(layout.empty(stage), kWarpgroupThreads / kWarpSize);
    if constexpr (Config::kNorm) {
      barrier_init(layout.scaled(stage), kWarpgroupThreads / kWarpSize);
    }
  }
  barrier_init(layout.delivered(), kSplits > 1 ? 1 : kWarpgroupThreads);
  if constexpr (kSplits > 1) {
    const int own_passes = (kPasses + kSplits - 1 - rank) / kSplits;
    barrier_arrive_expect(layout.delivered(), kSplits * own_passes * kPassBytes + kSquaresBytes);
  }
  fence_barrier_init();
}

extern "C" __global__ void __launch_bounds__(kThreads)
    matmul_hopper_wide(const __grid_constant__ HopperMatmulParams maps) {
  const MatmulParams& params = maps.product;
  const Layout layout;
  const Share share(params);
  const int group = warp_uniform(threadIdx.x / kWarpgroupThreads);
  if (threadIdx.x == kLoaderThread) {
    prefetch_tensor_map(&maps.b.whole);
    prefetch_tensor_map(Config::kAAlongK && params.m < kTokens ? &maps.a.last : &maps.a.whole);
    init_barriers(layout, share.rank);
  }
  __syncthreads();
  // This shows that the other blocks' barriers are ready for this one's sums. The loader sends
  // none, but racecheck hangs if it stays away.
  if constexpr (kSplits > 1) {
    cluster_arrive_relaxed();
    cluster_wait();
  }

  if (group == kLoaderThread / kWarpgroupThreads) {
    if (elect_one()) {
      load_operands(maps, layout, share);
    }
    return;
  }
  if (Config::kNorm && group == 1) {
    normalize(layout, share);
    return;
  }
  Finisher finisher(params, share);
  wait_for_previous_kernel();
  finisher.load_addends(0);
  multiply(layout, share.steps);
  if constexpr (kSplits > 1) {
    send_sums(layout, share.rank);
  }
  if constexpr (kSplits > 1 || Config::kNorm) {
    barrier_wait_for_cluster(layout.delivered(), 0);
  }
  finisher.store_all(layout);
}

}  // namespace treadle::backend::cuda
