// The chunked delta rule's pass through a sequence, on what recurrent/delta_prepare.cu has left.
//
// The columns of a state are independent, and a math warp keeps 16 of them in its registers from
// the first chunk to the last. It computes everything transposed, with its columns as the rows of
// the products. Each result is then already laid out as the next product's first operand, and
// nothing passes between math warps. With kWgmma, four of them multiply together.
#include "recurrent/chunk_ring.cuh"
#include "vectors.cuh"
#include "wgmma.cuh"

namespace treadle::backend::cuda {

/// A tile of f32 as a product's first operand: `high` is it rounded, and `low` what that took off.
/// An output is a sum of a few terms that may nearly cancel, so the 8 bits of bf16 are too few for
/// the operands that lead straight to it.
struct SplitTile {
  static constexpr bool kHasLow = kSameType<Element, bf16>;
  unsigned high[4];
  unsigned low[4];

  __device__ __forceinline__ void set(int pair, float first, float second) {
    high[pair] = pack_two<Element>(first, second);
    const float2 kept = unpack_two<Element>(high[pair]);
    low[pair] = pack_two<Element>(first - kept.x, second - kept.y);
  }

  __device__ __forceinline__ void set(const SumTile& sums) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      set(i, sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
    }
  }
};

__device__ __forceinline__ void multiply_tile(SumTile& sums, const SplitTile& a,
                                              const unsigned (&b)[4]) {
  multiply_tile(sums, a.high, b);
  if constexpr (SplitTile::kHasLow) {
    multiply_tile(sums, a.low, b);
  }
}

__device__ __forceinline__ unsigned transposed(unsigned matrix) {
  unsigned result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(matrix));
  return result;
}

/// One math warp.
class StateColumns {
 public:
  __device__ __forceinline__ StateColumns(const DeltaRuleParams& params, const Strip& strip,
                                          int warp)
      : params_(params),
        strip_(strip),
        warp_(warp),
        first_column_(strip.first_column + warp * ChunkLayout::kWarpColumns) {}

  __device__ __forceinline__ void run(const uint8_t* ring) {
    for_each_kept([](float& own, float& kept) { own = kept; });
#pragma unroll 1
    for (int chunk = 0; chunk < strip_.chunks; ++chunk) {
      meet();
      const uint8_t* const stage = ring + chunk % kStages * kLayout.stage_bytes();
      const auto& record = *reinterpret_cast<const ChunkRecord*>(stage + kLayout.record_offset());
      if constexpr (Config::kWgmma) {
        advance_by_warpgroup(__cvta_generic_to_shared(stage), record, chunk);
      } else {
        advance_by_warp(__cvta_generic_to_shared(stage), record, chunk);
      }
    }
    for_each_kept([](float& own, float& kept) { kept = own; });
  }

 private:
  using TokenTiles = SumTile[kTokenTiles];
  using Operands = SplitTile[kTokenTiles];

  template <typename Visit>
  __device__ __forceinline__ void for_each_kept(const Visit& visit) {
    if (strip_.sequence.slot < 0) {
      return;
    }
    float* const first =
        static_cast<float*>(params_.state.data) +
        params_.state.offset(strip_.sequence.slot, lane_index() % 4 * 2, strip_.head) +
        first_column_ + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kKeyDim / 2; ++i) {
      visit(state_[i / 8][i / 4 % 2][i % 4],
            first[(i / 4 * 8 + i % 2) * params_.state.token_stride + i / 2 % 2 * 8]);
    }
  }

  /// Those of the lane's two tokens among the eight from 8 * `eight` on.
  static __device__ __forceinline__ float2 factors_of(const float* factors, int eight) {
    return reinterpret_cast<const float2*>(factors)[4 * eight + lane_index() % 4];
  }

  __device__ __forceinline__ void advance_by_warp(unsigned keys, const ChunkRecord& record,
                                                  int chunk) {
    TokenTiles recalled = {};
    TokenTiles outputs = {};
    recall(keys, recalled, outputs);

    Operands operands;
    subtract_from_values(keys + kLayout.values_offset(), record, recalled, operands);
    TokenTiles updates = {};
    multiply_by_triangle(updates, operands, record.solver);

    prepare_mixing(record, updates, operands, outputs);
    multiply_by_triangle(outputs, operands, record.mixer);
    update_state(keys, record, updates);
    store_outputs(outputs, chunk);
  }

  /// The same products. Those that are not needed next run beside other work.
  __device__ __forceinline__ void advance_by_warpgroup(unsigned keys, const ChunkRecord& record,
                                                       int chunk) {
    constexpr int kPanelBytes = ChunkLayout::kPanelBytes;
    const auto in_rows = [&](int offset) {
      return [=](int step) {
        return k_major_descriptor(keys).advanced(offset + step / 4 * kPanelBytes + step % 4 * 32);
      };
    };
    const auto in_triangle = [&](int index) {
      return [=](int step) {
        return core_matrices_descriptor(keys).advanced(kLayout.triangles_offset() +
                                                       index * kPanelBytes + step * 256);
      };
    };
    SplitTile state[kKeyTiles];
#pragma unroll
    for (int step = 0; step < kKeyTiles; ++step) {
      state[step].set(state_[step]);
    }
    TokenTiles recalled;
    TokenTiles outputs;
    start_product<false>(recalled, state, in_rows(0), false);
    start_product(outputs, state, in_rows(kLayout.key_bytes()), false);

    wgmma_wait<0>();
    fence_registers(recalled);
    fence_registers(outputs);
    Operands operands;
    subtract_from_values(keys + kLayout.values_offset(), record, recalled, operands);
    TokenTiles updates;
    start_product(updates, operands, in_triangle(0), false);
    decay_state(record);

    wgmma_wait<0>();
    fence_registers(updates);
    prepare_mixing(record, updates, operands, outputs);
    start_product(outputs, operands, in_triangle(1), true);
    unsigned scaled[kTokenTiles][4];
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      scale_updates(record, updates, tile, scaled[tile]);
    }
    fence_registers(scaled);
    fence_registers(state_);
    wgmma_fence();
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      wgmma_from_registers<Element, true>(
          reinterpret_cast<float(&)[kKeyDim / 2]>(state_), scaled[tile],
          mn_major_descriptor(keys, kPanelBytes).advanced(16 * tile * 128), true);
    }
    wgmma_commit();

    wgmma_wait<1>();
    fence_registers(outputs);
    store_outputs(outputs, chunk);
    wgmma_wait<0>();
    fence_registers(state_);
  }

  /// Commits one group of products. `operand_of(step)` gives their second operands.
  template <bool kWithLow = true, int kSteps, typename OperandOf>
  static __device__ __forceinline__ void start_product(TokenTiles& sums, SplitTile (&first)[kSteps],
                                                       const OperandOf& operand_of, bool adds) {
    auto& flat = reinterpret_cast<float(&)[kChunk / 2]>(sums);
    constexpr bool kUsesLow = kWithLow && SplitTile::kHasLow;
    if (adds) {
      fence_registers(sums);
    }
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      wgmma_from_registers<Element>(flat, first[step].high, operand_of(step), adds || step > 0);
      if constexpr (kUsesLow) {
        wgmma_from_registers<Element>(flat, first[step].low, operand_of(step), true);
      }
    }
    wgmma_commit();
  }

  /// Makes U an operand, and turns Q S into exp(G) Q S.
  static __device__ __forceinline__ void prepare_mixing(const ChunkRecord& record,
                                                        const TokenTiles& updates,
                                                        Operands& operands, TokenTiles& outputs) {
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      operands[tile].set(updates[tile]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float2 factors = factors_of(record.query_factors, 2 * tile + i / 4);
        outputs[tile][i / 4][i % 4] *= i % 2 == 0 ? factors.x : factors.y;
      }
    }
  }

  /// A tile of U, as the keys take it into the state.
  static __device__ __forceinline__ void scale_updates(const ChunkRecord& record,
                                                       const TokenTiles& updates, int tile,
                                                       unsigned (&operand)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 factors = factors_of(record.update_factors, 2 * tile + i / 2);
      const float* const sums = &updates[tile][i / 2][i % 2 * 2];
      operand[i] = pack_two<Element>(sums[0] * factors.x, sums[1] * factors.y);
    }
  }

  __device__ __forceinline__ void decay_state(const ChunkRecord& record) {
    const float decay = record.decay;
#pragma unroll
    for (int i = 0; i < kKeyDim / 2; ++i) {
      state_[i / 8][i / 4 % 2][i % 4] *= decay;
    }
  }

  /// The state times the keys, and times the queries.
  __device__ __forceinline__ void recall(unsigned keys, TokenTiles& by_keys,
                                         TokenTiles& by_queries) const {
    const unsigned first = keys + lane_offset_across<kKeyRowBytes>();
#pragma unroll
    for (int step = 0; step < kKeyTiles; ++step) {
      SplitTile state;
      state.set(state_[step]);
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        unsigned rows[4];
        load_matrices(rows, first + 16 * tile * kKeyRowBytes + 32 * step);
        multiply_tile(by_keys[tile], state.high, rows);
        load_matrices(rows, first + (kChunk + 16 * tile) * kKeyRowBytes + 32 * step);
        multiply_tile(by_queries[tile], state, rows);
      }
    }
  }

  __device__ __forceinline__ void subtract_from_values(unsigned values, const ChunkRecord& record,
                                                       const TokenTiles& recalled,
                                                       Operands& differences) const {
    const unsigned first = values + 32 * warp_ + lane_offset_across<kValueRowBytes>();
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      unsigned pairs[4];
      load_matrices<true>(pairs, first + 16 * tile * kValueRowBytes);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 value = unpack_two<Element>(pairs[i]);
        const float2 factors = factors_of(record.key_factors, 2 * tile + i / 2);
        const float* const sums = &recalled[tile][i / 2][i % 2 * 2];
        differences[tile].set(i, fmaf(-factors.x, sums[0], value.x),
                              fmaf(-factors.y, sums[1], value.y));
      }
    }
  }

  /// Adds the operands times the transpose of T or M.
  static __device__ __forceinline__ void multiply_by_triangle(TokenTiles& sums,
                                                              const Operands& operands,
                                                              const uint16_t* triangle) {
    const unsigned first = __cvta_generic_to_shared(triangle) + 16 * lane_index();
#pragma unroll
    for (int column = 0; column < kTokenTiles; ++column) {
#pragma unroll
      for (int row = column; row < kTokenTiles; ++row) {
        unsigned tile[4];
        load_matrices(tile,
                      first + ChunkRecord::tile(row, column) * 2 * ChunkRecord::kTileElements);
        multiply_tile(sums[row], operands[column], tile);
      }
    }
  }

  __device__ __forceinline__ void update_state(unsigned keys, const ChunkRecord& record,
                                               const TokenTiles& updates) {
    const unsigned first = keys + lane_offset_down<kKeyRowBytes>();
    decay_state(record);
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      unsigned operand[4];
      scale_updates(record, updates, tile, operand);
#pragma unroll
      for (int step = 0; step < kKeyTiles; ++step) {
        unsigned rows[4];
        load_matrices<true>(rows, first + 16 * tile * kKeyRowBytes + 32 * step);
        multiply_tile(state_[step], operand, rows);
      }
    }
  }

  /// Each quad writes the warp's 16 columns of one token.
  __device__ __forceinline__ void store_outputs(const TokenTiles& outputs, int chunk) const {
    const int lane = lane_index();
    const bool is_odd = lane % 2 != 0;
    const int first_token = chunk * kChunk + lane / 4;
    Element* const first =
        static_cast<Element*>(params_.out.data) +
        params_.out.offset(0, int64_t{strip_.sequence.start} + first_token, strip_.head) +
        first_column_ + lane % 2 * 8 + lane % 4 / 2 * 4;
#pragma unroll
    for (int eight = 0; eight < kChunk / 8; ++eight) {
      const float* const sums = outputs[eight / 2][eight % 2];
      const unsigned left = transposed(pack_two<Element>(sums[0], sums[1]));
      const unsigned right = transposed(pack_two<Element>(sums[2], sums[3]));
      const unsigned received = __shfl_xor_sync(kAllLanes, is_odd ? left : right, 1);
      Packed<Element, 4>{{is_odd ? received : left, is_odd ? right : received}}.store_if(
          8 * eight < strip_.sequence.length - first_token, first,
          8 * eight * params_.out.token_stride);
    }
  }

  const DeltaRuleParams& params_;
  const Strip& strip_;
  const int warp_;
  const int first_column_;
  SumTile state_[kKeyTiles] = {};
};

extern "C" __global__ void __launch_bounds__((kWarps + ChunkLayout::kLoaderWarps) * kWarpSize, 1)
    delta_chunks(const __grid_constant__ DeltaRuleParams params) {
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  constexpr int kStrips = Config::kValueDim / kBlockColumns;
  allow_next_kernel();
  wait_for_previous_kernel();
  const StatefulSequence sequence(params.sequences, blockIdx.x / kStrips / params.value_heads);
  const Strip strip{sequence, static_cast<int>(blockIdx.x / kStrips % params.value_heads),
                    static_cast<int>(blockIdx.x % kStrips * kBlockColumns),
                    sequence.pieces(kChunk, params.longest_stepped)};
  if (strip.chunks == 0 || sequence.has_bad_slot(params.sequences) ||
      has_bad_starts(params.sequences)) {
    return;
  }
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  if (warp < ChunkLayout::kLoaderWarps) {
    load_chunks(params, strip, __cvta_generic_to_shared(shared_memory));
  } else {
    StateColumns(params, strip, warp - ChunkLayout::kLoaderWarps).run(shared_memory);
  }
}

}  // namespace treadle::backend::cuda
