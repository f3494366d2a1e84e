// A consumer warpgroup's end of the ring, in the tiled Hopper kernel. For each tile it calls
// step<true>(), then step<false>() for each further step, and then finish().
#pragma once

#include "matmul/named_sums.cuh"
#include "matmul/tile_scheduler.cuh"
#include "mma.cuh"

namespace treadle::backend::cuda {

/// Frees a stage for the producers of all the blocks that share their loads: one for each lane.
class StageRelease {
 public:
  __device__ __forceinline__ explicit StageRelease(const Layout& layout)
      : has_block_(lane_index() < Cluster::sharers()),
        first_(remote_address(layout.empty(0), Cluster::rank_of(0, 0, Cluster::split()) +
                                                   (has_block_ ? lane_index() : 0))) {}

  __device__ __forceinline__ void operator()(unsigned stage) const {
    if (has_block_) {
      barrier_arrive_remote(first_ + stage * kBarrierBytes);
    }
  }

 private:
  const bool has_block_;
  const unsigned first_;
};

/// For f16, bf16 and TF32. The tensor cores queue hardly any products, so the bookkeeping is spread
/// between them: done at once, it would leave the cores idle.
class WgmmaMultiplier {
 public:
  __device__ __forceinline__ WgmmaMultiplier(const Layout& layout, int warp)
      : layout_(layout),
        release_(layout),
        first_m_(
            panel_descriptor<kSideMAlongK>(layout.side_m(0) + first_slab_row(warp) * kRowBytes)),
        first_n_(panel_descriptor<kSideNAlongK>(layout.side_n(0))),
        side_m_(first_m_),
        side_n_(first_n_) {}

  /// `more` says whether the tile has another step.
  template <bool kFirst>
  __device__ __forceinline__ void step(bool more) {
    if constexpr (kFirst) {
      barrier_wait(layout_.full(position_.stage), position_.parity);
    }
    const MatrixDescriptor side_m = side_m_;
    const MatrixDescriptor side_n = side_n_;
    wgmma_fence();
    issue(side_m, side_n, 0, !kFirst);
    const unsigned finished_stage = last_stage_;
    last_stage_ = position_.stage;
    position_.advance();
    issue(side_m, side_n, 1, true);
    wgmma_commit();
    if constexpr (!kFirst) {
      wgmma_wait<1>();
      release_(finished_stage);
    }
    aim();
    issue(side_m, side_n, 2, true);
    wgmma_commit();
    if (more) {
      barrier_wait(layout_.full(position_.stage), position_.parity);
    }
    wgmma_fence();
    issue(side_m, side_n, 3, true);
    wgmma_commit();
  }

  __device__ __forceinline__ void finish(Sums& sums) {
    wgmma_wait<0>();
    read_named_sums(sums);
    release_(last_stage_);
  }

  /// Passes over the other warpgroup's steps.
  __device__ __forceinline__ void skip(int steps) {
    position_.advance(steps);
    aim();
  }

 private:
  __device__ __forceinline__ void aim() {
    side_m_ = {first_m_.low + position_.stage * (kStageBytes / 16)};
    side_n_ = {first_n_.low + position_.stage * (kStageBytes / 16)};
  }

  static __device__ __forceinline__ void issue(MatrixDescriptor side_m, MatrixDescriptor side_n,
                                               int slice, bool accumulate) {
    wgmma_into_named_sums(side_m.advanced(slice * kSliceBytes<kSideMAlongK>),
                          side_n.advanced(slice * kSliceBytes<kSideNAlongK>), accumulate);
  }

  const Layout layout_;
  const StageRelease release_;
  const MatrixDescriptor first_m_;
  const MatrixDescriptor first_n_;
  MatrixDescriptor side_m_;
  MatrixDescriptor side_n_;

  RingPosition<kStages> position_;
  unsigned last_stage_ = 0;
};

/// For exact f32. Hopper's f64 tensor cores are as fast as its f32 units, and need far fewer
/// instructions and loads to get there. Every product is exact, and a sum is rounded to f32 once.
class F64Multiplier {
 public:
  __device__ __forceinline__ F64Multiplier(const Layout& layout, int warp)
      : layout_(layout), release_(layout), warp_row_(first_slab_row(warp) + warp % 4 * 16) {}

  template <bool kFirst>
  __device__ __forceinline__ void step(bool /*more*/) {
    if constexpr (kFirst) {
#pragma unroll
      for (int i = 0; i < kSlabs * kSideN / 2; ++i) {
        wide_sum(i) = 0.0;
      }
    }
    barrier_wait(layout_.full(position_.stage), position_.parity);
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) {
      multiply_slice(slice);
    }
    __syncwarp();
    release_(position_.stage);
    position_.advance();
  }

  __device__ __forceinline__ void finish(Sums& sums) {
#pragma unroll
    for (int i = 0; i < kSlabs * kSideN / 2; ++i) {
      sums[i / (kSideN / 2)][i % (kSideN / 2)] = static_cast<float>(wide_sum(i));
    }
  }

  __device__ __forceinline__ void skip(int steps) { position_.advance(steps); }

 private:
  __device__ __forceinline__ double& wide_sum(int index) {
    return wide_sums_[index / (kSideN / 2)][index % (kSideN / 2) / 4][index % 4];
  }

  /// Reads 16 rows by 8 values of k, in the order of mma.cuh's tf32 fragment of a.
  static __device__ __forceinline__ void read(double (&fragment)[4], unsigned rows, int slice) {
    unsigned words[4];
    load_matrices(words, rows + swizzled_offset(lane_index() % 16, 2 * slice + lane_index() / 16));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fragment[i] = __uint_as_float(words[i]);
    }
  }

  static __device__ __forceinline__ void multiply(double (&d)[4], const double (&a)[4], double b0,
                                                  double b1) {
    asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
        : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b0), "d"(b1));
  }

  __device__ __forceinline__ void multiply_slice(int slice) {
    double side_m[kSlabs][4];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      read(side_m[slab],
           layout_.side_m(position_.stage) + (warp_row_ + slab * kSlabStride) * kRowBytes, slice);
    }
#pragma unroll
    for (int pair = 0; pair < kSideN / 16; ++pair) {
      double side_n[4];
      read(side_n, layout_.side_n(position_.stage) + pair * 16 * kRowBytes, slice);
#pragma unroll
      for (int i = 0; i < 2 * kSlabs; ++i) {
        multiply(wide_sums_[i / 2][2 * pair + i % 2], side_m[i / 2], side_n[i % 2],
                 side_n[2 + i % 2]);
      }
    }
  }

  const Layout layout_;
  const StageRelease release_;
  const int warp_row_;
  RingPosition<kStages> position_;
  double wide_sums_[kSlabs][kSideN / 8][4];
};

template <bool kExact>
struct MultiplierFor {
  using Type = WgmmaMultiplier;
};
template <>
struct MultiplierFor<true> {
  using Type = F64Multiplier;
};
using Multiplier = MultiplierFor<Config::kExact>::Type;

}  // namespace treadle::backend::cuda
