// One warp's attention over blocks of keys in shared memory: the core of the portable and decode
// kernels, on mma.sync. Tensor cores would round f32 to TF32, so it goes through them as three
// products of its high and low parts ("3xTF32").
#pragma once

#include "attention/gather.cuh"
#include "attention/softmax.cuh"

namespace treadle::backend::cuda {

/// kRows swizzled rows in shared memory, as TMA lays them out: the first line of every row, then
/// the second.
template <typename Row, int kRows>
struct SharedRows {
  static constexpr int kLineStride = kRows * 128;
  static constexpr int kBytes = kRows * Row::kBytes;
  using Cursor = SwizzledCursor<kLineStride>;
  unsigned address;

  /// The same number of rows, `count` such buffers on.
  __device__ __forceinline__ SharedRows next(unsigned count = 1) const {
    return {address + count * kBytes};
  }
  __device__ __forceinline__ Cursor at(unsigned row, unsigned chunk) const {
    return {address, row, chunk};
  }
  __device__ __forceinline__ Cursor for_copies(unsigned first_row = 0) const {
    return Cursor::for_copies(address, first_row);
  }
};

/// kRowTiles tiles of 16 queries, against kKeys keys at a time.
///
/// E4M3 becomes f16 in one instruction, and bf16 in four. So with such pools Operand, which the
/// tensor cores multiply, may be f16 although the queries are bf16. They then need hold_queries().
template <int kRowTiles, int kKeys, typename Operand = Element>
class WarpAttention {
 public:
  using Queries = SharedRows<QueryRow, 16 * kRowTiles>;
  using Keys = SharedRows<KeyRow, kKeys>;
  using Values = SharedRows<ValueRow, kKeys>;

  RowMasks masks[kRowTiles];
  OnlineSoftmax softmax[kRowTiles];
  float output[kRowTiles][kOutputValues] = {};

  /// Starts to copy this warp's queries into the block's, which begin at `address`. Lane r names
  /// row r, or gives null.
  static __device__ __forceinline__ Queries gather_queries(unsigned address,
                                                           const Element* my_query) {
    const Queries queries = Queries{address}.next(threadIdx.x / kWarpSize);
    gather_rows<QueryRow, 16 * kRowTiles>(my_query, queries.for_copies());
    return queries;
  }

  /// Takes the queries into registers, each row times a power of two that makes it fit f16.
  __device__ __forceinline__ void hold_queries(Queries query_rows) {
    if constexpr (kHoldsQueries) {
      static_assert(kRowTiles == 1);
#pragma unroll
      for (int step = 0; step < kDepthSteps; ++step) {
        load_in_fours(query_rows, 0, step, held_[step]);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        fit_row(half);
      }
    }
  }

  /// With kPairedHeads, says which query head a thread's row has. Every row is multiplied by both
  /// K/V heads, and keeps its own results. The scores then have their keys' scale. It comes after
  /// hold_queries().
  __device__ __forceinline__ void choose_head(const AttentionProblem& problem, int half, int head) {
    const int kv_head = kv_head_of(problem, head);
    takes_second_[half] = kv_head % 2 != 0;
    row_scales_[half] *= problem.k_scale.of_head(kv_head);
  }

  __device__ __forceinline__ void score(Queries query_rows, Keys key_rows) {
    const int lane = lane_index();
    const auto queries = query_rows.at(lane % 16, lane / 16);
    const auto keys = key_rows.at(lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < kRowTiles * kScores; ++i) {
      scores_[i / kScores][i % kScores] = 0.0F;
    }
    if constexpr (kSameType<Element, float>) {
      score_f32(queries, keys);
    } else if constexpr (kScaledPools) {
      score_e4m3(query_rows, keys);
    } else {
      score_16_bit(queries, keys);
    }
  }

  /// Turns the last scores into weights. `scale` is score_scale().
  __device__ __forceinline__ void weigh(const AttentionProblem& problem, int first_key,
                                        float scale) {
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      scale_and_cap(scores_[tile], problem, scale);
      masks[tile].apply(scores_[tile], problem, first_key);
    }
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      if constexpr (Config::kInvariant) {
        softmax[tile].update_apart(scores_[tile], scale);
      } else {
        softmax[tile].update(scores_[tile], scale);
        softmax[tile].correct(output[tile]);
        if constexpr (Config::kPairedHeads) {
          softmax[tile].correct(second_output_[tile]);
        }
      }
    }
  }

  __device__ __forceinline__ void accumulate(Values values) {
    if constexpr (kSameType<Element, float>) {
      accumulate_f32(values);
    } else {
      Weights weights;
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        pack_weights<Operand>(weights[tile], scores_[tile]);
      }
      if constexpr (Config::kInvariant) {
        accumulate_apart(weights, values);
      } else {
        add_values(output, weights, values, 0);
        if constexpr (Config::kPairedHeads) {
          add_values(second_output_, weights, values, kValueGroups);
        }
      }
    }
  }

  /// Call it after the last keys, before `output` is read.
  __device__ __forceinline__ void finish() {
    if constexpr (Config::kPairedHeads) {
      keep_own_head(output[0], second_output_[0]);
    }
    if constexpr (kScaledPools && !kSameType<Element, float>) {
#pragma unroll
      for (int i = 0; i < kRowTiles * kOutputValues / 8; ++i) {
        restore_columns(&output[i / (kOutputValues / 8)][i % (kOutputValues / 8) * 8]);
      }
    }
  }

 private:
  static constexpr int kScores = kKeys / 2;
  static constexpr int kDepthSteps = kPaddedDim / 16;
  static constexpr bool kHoldsQueries = !kSameType<Operand, Element>;
  static constexpr int kValueGroups = kPaddedValueDim / 16;
  using Weights = unsigned[kRowTiles][kKeys / 16][4];

  /// The accumulators of 8 columns.
  template <int kValues>
  static __device__ __forceinline__ auto& fragment(float (&values)[kValues], int index) {
    return reinterpret_cast<float(&)[4]>(values[4 * index]);
  }

  template <int kValues>
  __device__ __forceinline__ void keep_own_head(float (&first)[kValues],
                                                const float (&second)[kValues]) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      first[i] = takes_second_[half_of(i)] ? second[i] : first[i];
    }
  }

  __device__ __forceinline__ void score_16_bit(typename Queries::Cursor queries,
                                               typename Keys::Cursor keys) {
#pragma unroll
    for (int step = 0; step < kPaddedDim / 16; ++step) {
      unsigned q[kRowTiles][4];
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        load_matrices(q[tile], queries(16 * tile, 2 * step));
      }
#pragma unroll
      for (int group = 0; group < kKeys / 16; ++group) {
        unsigned k[4];
        load_matrices(k, keys(16 * group, 2 * step));
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) {
          mma<Element>(fragment(scores_[tile], 2 * group), q[tile], k[0], k[1]);
          mma<Element>(fragment(scores_[tile], 2 * group + 1), q[tile], k[2], k[3]);
        }
      }
    }
  }

  /// Adds the weighted values to `sums`, for its groups of 16 columns from `first_group` on.
  template <int kValues>
  static __device__ __forceinline__ void add_values(float (&sums)[kRowTiles][kValues],
                                                    const Weights& weights, Values values,
                                                    int first_group) {
    if constexpr (kScaledPools) {
      add_e4m3(sums, weights, values, first_group);
    } else {
      add_16_bit(sums, weights, values, first_group);
    }
  }

  /// The block's own sums take few registers, since they are folded two groups at a time.
  __device__ __forceinline__ void accumulate_apart(const Weights& weights, Values values) {
#pragma unroll
    for (int group = 0; group < kValueGroups; group += 2) {
      float sums[kRowTiles][16] = {};
      add_values(sums, weights, values, group);
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
#pragma unroll
        for (int i = 0; i < min(16, kOutputValues - 8 * group); ++i) {
          float& total = output[tile][8 * group + i];
          total = softmax[tile].folds[half_of(i)](total, sums[tile][i]);
        }
      }
    }
  }

  template <int kValues>
  static __device__ __forceinline__ void add_16_bit(float (&sums)[kRowTiles][kValues],
                                                    const Weights& weights, Values value_rows,
                                                    int first_group) {
    const auto values = value_rows.at(lane_index() % 16, lane_index() / 16);
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int group = 0; group < min(kValues / 8, kValueGroups - first_group); ++group) {
        unsigned v[4];
        load_matrices<true>(v, values(16 * step, 2 * (first_group + group)));
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) {
          mma<Element>(fragment(sums[tile], 2 * group), weights[tile][step], v[0], v[1]);
          mma<Element>(fragment(sums[tile], 2 * group + 1), weights[tile][step], v[2], v[3]);
        }
      }
    }
  }

  /// A fragment load gives a lane four neighbouring bytes of a key, where the product expects two
  /// pairs that lie 8 apart. The order of a dot product's terms does not matter, so the queries are
  /// read in fours too.
  static __device__ __forceinline__ void load_in_fours(Queries query_rows, int tile, int step,
                                                       unsigned (&fragment)[4]) {
    const int lane = lane_index();
    const auto queries =
        Queries{query_rows.address + lane % 2 * unsigned{sizeof(uint2)}}.at(lane / 4, lane % 4 / 2);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 four = *static_cast<const uint2*>(
          __cvta_shared_to_generic(queries(16 * tile + 8 * half, 2 * step)));
      fragment[half] = four.x;
      fragment[half + 2] = four.y;
    }
  }

  /// Only elements below 2^-30 of the row's largest lose any bits.
  __device__ __forceinline__ void fit_row(int half) {
    constexpr int kBias = 127;
    constexpr int kHighestExponent = 14;
    unsigned magnitudes = 0;
#pragma unroll
    for (int i = 0; i < 2 * kDepthSteps; ++i) {
      magnitudes = __vmaxu2(magnitudes, held_[i / 2][i % 2 * 2 + half] & 0x7fff7fffU);
    }
    const float2 largest = unpack_two<bf16>(magnitudes);
    const int exponent = __float_as_int(warp_max<4>(fmaxf(largest.x, largest.y))) >> 23;
    const int back = min(max(exponent - kHighestExponent, 1), 2 * kBias - 1);
    const float factor = __int_as_float((2 * kBias - back) << 23);
    row_scales_[half] = __int_as_float(back << 23);
#pragma unroll
    for (int i = 0; i < 2 * kDepthSteps; ++i) {
      unsigned& pair = held_[i / 2][i % 2 * 2 + half];
      const float2 values = unpack_two<bf16>(pair);
      pair = pack_two<f16>(values.x * factor, values.y * factor);
    }
  }

  __device__ __forceinline__ void score_e4m3(Queries query_rows, typename Keys::Cursor keys) {
    multiply_e4m3(scores_, query_rows, keys, 0);
    if constexpr (Config::kPairedHeads) {
      float second[kRowTiles][kScores] = {};
      multiply_e4m3(second, query_rows, keys, kDepthSteps);
      keep_own_head(scores_[0], second[0]);
    }
    if constexpr (kHoldsQueries || Config::kPairedHeads) {
#pragma unroll
      for (int i = 0; i < kScores; ++i) {
        scores_[0][i] *= row_scales_[half_of(i)];
      }
    }
  }

  /// The keys begin at `first_chunk` of their rows.
  __device__ __forceinline__ void multiply_e4m3(float (&sums)[kRowTiles][kScores],
                                                Queries query_rows, typename Keys::Cursor keys,
                                                int first_chunk) {
    unsigned codes[kKeys / 16][4];
#pragma unroll
    for (int step = 0; step < kDepthSteps; ++step) {
      unsigned q[kRowTiles][4];
      if constexpr (!kHoldsQueries) {
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) {
          load_in_fours(query_rows, tile, step, q[tile]);
        }
      }
#pragma unroll
      for (int eight = 0; eight < kKeys / 8; ++eight) {
        if (step % 2 == 0 && eight % 2 == 0) {
          load_matrices(codes[eight / 2], keys(8 * eight, first_chunk + step));
        }
        const unsigned four = codes[eight / 2][eight % 2 * 2 + step % 2];
        const unsigned k[2] = {widen_e4m3_pair<Operand>(four),
                               widen_e4m3_pair<Operand>(four >> 16)};
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) {
          mma<Operand>(fragment(sums[tile], eight), kHoldsQueries ? held_[step] : q[tile], k[0],
                       k[1]);
        }
      }
    }
  }

  /// A transposing load gives a lane two columns of two keys. So of each 16 columns, one fragment
  /// of the output gets the even ones and the next the odd ones, until restore_columns().
  template <int kValues>
  static __device__ __forceinline__ void add_e4m3(float (&sums)[kRowTiles][kValues],
                                                  const Weights& weights, Values value_rows,
                                                  int first_group) {
    const auto values = value_rows.at(lane_index() % 16, lane_index() / 16);
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      unsigned codes[4];
#pragma unroll
      for (int group = 0; group < min(kValues / 8, kHeadsInRow * kValueGroups - first_group);
           ++group) {
        if (group % 2 == 0) {
          load_matrices<true>(codes, values(16 * step, first_group + group));
        }
        const unsigned by_column[2] = {__byte_perm(codes[group % 2 * 2], 0, 0x3120),
                                       __byte_perm(codes[group % 2 * 2 + 1], 0, 0x3120)};
#pragma unroll
        for (int parity = 0; parity < 2; ++parity) {
          const unsigned v[2] = {widen_e4m3_pair<Operand>(by_column[0] >> 16 * parity),
                                 widen_e4m3_pair<Operand>(by_column[1] >> 16 * parity)};
#pragma unroll
          for (int tile = 0; tile < kRowTiles; ++tile) {
            mma<Operand>(fragment(sums[tile], 2 * group + parity), weights[tile][step], v[0], v[1]);
          }
        }
      }
    }
  }

  /// Of the 16 columns in these two fragments, lane c of a quad holds 4c to 4c + 3.
  static __device__ __forceinline__ void restore_columns(float* values) {
    const int lane = lane_index();
    float restored[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int holder = i / 4 * 2 + lane % 4 / 2;
      const float* const pair = values + i % 2 * 4 + half_of(i) * 2;
      const float first = __shfl_sync(kAllLanes, pair[0], holder, 4);
      const float second = __shfl_sync(kAllLanes, pair[1], holder, 4);
      restored[i] = lane % 2 == 0 ? first : second;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = restored[i];
    }
  }

  /// The longer a sum of large products stays in the tensor cores, the more their truncation adds
  /// up. So it moves to the scores every few steps, by an addition that rounds to nearest.
  __device__ __forceinline__ void score_f32(typename Queries::Cursor queries,
                                            typename Keys::Cursor keys) {
    constexpr int kSteps = kPaddedDim / 8;
    constexpr int kStepsOfSum = 4;
    float small[kRowTiles][kScores] = {};
#pragma unroll
    for (int first_step = 0; first_step < kSteps; first_step += kStepsOfSum) {
      float large[kRowTiles][kScores] = {};
#pragma unroll
      for (int step = first_step; step < min(first_step + kStepsOfSum, kSteps); ++step) {
        multiply_f32(large, small, queries, keys, step);
      }
      add_to_scores(large);
    }
    add_to_scores(small);
  }

  /// Over the 8 columns of q and k that `step` names.
  static __device__ __forceinline__ void multiply_f32(float (&large)[kRowTiles][kScores],
                                                      float (&small)[kRowTiles][kScores],
                                                      typename Queries::Cursor queries,
                                                      typename Keys::Cursor keys, int step) {
    Tf32Parts<4> q[kRowTiles];
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      q[tile].load(queries(16 * tile, 2 * step));
    }
#pragma unroll
    for (int group = 0; group < kKeys / 8; group += 2) {
      Tf32Parts<4> k;
      k.load(keys(8 * group, 2 * step));
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        mma_in_parts(fragment(large[tile], group), fragment(small[tile], group), q[tile], k);
        mma_in_parts(fragment(large[tile], group + 1), fragment(small[tile], group + 1), q[tile], k,
                     2);
      }
    }
  }

  __device__ __forceinline__ void add_to_scores(const float (&sums)[kRowTiles][kScores]) {
#pragma unroll
    for (int i = 0; i < kRowTiles * kScores; ++i) {
      scores_[i / kScores][i % kScores] += sums[i / kScores][i % kScores];
    }
  }

  /// A TF32 fragment has columns c and c + 4 where the scores have 2c and 2c + 1. The order of the
  /// keys does not matter, so the values are simply read in the scores' order. Each block's sums
  /// start from zero, and join the output by an addition that rounds to nearest.
  __device__ __forceinline__ void accumulate_f32(Values value_rows) {
    const int lane = lane_index();
    const Values my_column{value_rows.address + lane / 4 % 4 * unsigned{sizeof(float)}};
    const typename Values::Cursor values[2] = {my_column.at(lane % 4 * 2, lane / 16),
                                               my_column.at(lane % 4 * 2 + 1, lane / 16)};
    Tf32Parts<4> weights[kRowTiles][kKeys / 8];
#pragma unroll
    for (int i = 0; i < kRowTiles * kScores; ++i) {
      weights[i / kScores][i % kScores / 4].set(i % 2 * 2 + half_of(i),
                                                scores_[i / kScores][i % kScores]);
    }
#pragma unroll
    for (int group = 0; group < kPaddedValueDim / 8; ++group) {
      float large[kRowTiles][4] = {};
      float small[kRowTiles][4] = {};
#pragma unroll
      for (int step = 0; step < kKeys / 8; ++step) {
        Tf32Parts<2> v;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          v.set(i, *static_cast<const float*>(
                       __cvta_shared_to_generic(values[i](8 * step, 2 * group))));
        }
#pragma unroll
        for (int tile = 0; tile < kRowTiles; ++tile) {
          mma_in_parts(large[tile], small[tile], weights[tile][step], v);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * kRowTiles; ++i) {
        float& total = output[i / 4][4 * group + i % 4];
        const float sum = large[i / 4][i % 4] + small[i / 4][i % 4];
        total = Config::kInvariant ? softmax[i / 4].folds[half_of(i)](total, sum) : total + sum;
      }
    }
  }

  float scores_[kRowTiles][kScores];
  unsigned held_[kDepthSteps][4];
  float row_scales_[2] = {1.0F, 1.0F};
  // With kPairedHeads.
  bool takes_second_[2];
  float second_output_[kRowTiles][kOutputValues] = {};
};

}  // namespace treadle::backend::cuda
