// What happens to a block of scores before the softmax: the scale, the cap, biases and masks.
//
// Scores stay in tensor-core fragments. A warp holds 16 rows. A thread has rows lane / 4 ("half" 0)
// and lane / 4 + 8 (half 1), and of every 8 columns the two from 2 * (lane % 4) on: value i of a
// fragment is in half i / 2 % 2.
#pragma once

#include "attention/sequence.cuh"

namespace treadle::backend::cuda {

constexpr float kLog2E = 1.4426950408889634F;
constexpr float kLn2 = 0.6931471805599453F;

/// Usually scores stay unscaled, and the scale is folded into the exponent's multiply-add. A
/// softcap, an additive mask or a scale that may not be positive needs them scaled first.
constexpr bool kScaleFirst =
    Config::kSoftcap || !kSameType<MaskElement, uint8_t> || !Config::kFoldableScale;

/// What turns a dot product with a stored key into a score.
__device__ __forceinline__ float score_scale(const AttentionProblem& problem, int kv_head) {
  return kScaledPools ? problem.scale * problem.k_scale.of_head(kv_head) : problem.scale;
}

__device__ __forceinline__ constexpr int half_of(int value_index) {
  return value_index / 2 % 2;
}

/// Without the thread's own 2 * (lane % 4).
__device__ __forceinline__ constexpr int column_of(int value_index) {
  return value_index / 4 * 8 + value_index % 2;
}

__device__ __forceinline__ float fast_exp2(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
}

/// The hardware's tanh has 11 good bits, too few once a cap of 50 multiplies its error.
__device__ __forceinline__ float capped(float score, float cap) {
  if constexpr (kSameType<Element, float>) {
    return cap * tanhf(score / cap);
  } else {
    const float ratio = score * __fdividef(1.0F, cap);
    const float far = cap - __fdividef(2.0F * cap, fast_exp2(2.0F * kLog2E * ratio) + 1.0F);
    // Near 0 that difference cancels, and two terms of the series are better.
    return fabsf(ratio) < 0.04F ? score - score * ratio * ratio * (1.0F / 3.0F) : far;
  }
}

template <int kValues>
__device__ __forceinline__ void scale_and_cap(float (&scores)[kValues],
                                              const AttentionProblem& problem, float scale) {
  if constexpr (kScaleFirst) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      scores[i] *= scale;
      if constexpr (Config::kSoftcap) {
        scores[i] = capped(scores[i], problem.softcap);
      }
    }
  }
}

/// Shifts round differently, and whether a row has one depends on the warp's other rows.
constexpr bool kHasShifts = (Config::kAlibi || kBiasForm != BiasForm::none) && !Config::kInvariant;

/// What is still to be added to a thread's scores in each of its two rows.
struct RowShifts {
  float rows[2] = {};

  __device__ __forceinline__ void add(float upper, float lower) {
    rows[0] += upper;
    rows[1] += lower;
  }

  template <int kValues>
  __device__ __forceinline__ void add_to(float (&scores)[kValues]) const {
    if constexpr (kHasShifts) {
      if (__any_sync(kAllLanes, rows[0] != 0.0F || rows[1] != 0.0F)) {
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
          scores[i] += rows[half_of(i)];
        }
      }
    }
  }
};

/// Where a row of kKeys keys that begins at `distance` begins in attention/bias_pairs.cu's table.
template <int kKeys>
__device__ __forceinline__ int first_pair(int distance, int radius) {
  static_assert(kKeys <= BiasPairsParams::kPadding);
  return max(min(distance, radius), -radius - kKeys);
}

/// ALiBi and the relative bias of a thread's two rows. Both go by a key's position less the row's.
class RowBiases {
 public:
  static constexpr bool kRelative = kBiasForm == BiasForm::direct || kBiasForm == BiasForm::pairs;
  static constexpr bool kAny = Config::kAlibi || kRelative;

  __device__ __forceinline__ void set(int half, const AttentionProblem& problem, int sequence,
                                      int position, int head) {
    positions_[half] = position;
    heads_[half] = head;
    if constexpr (Config::kAlibi) {
      slopes_[half] = -problem.alibi_slopes[sequence * problem.alibi_stride + head] * unit(problem);
    }
    if constexpr (kRelative && kHasShifts) {
      earliest_[half] = entry(problem, half, -problem.relative_radius);
    }
  }

  /// For keys whose positions are their indices. Far from the rows, all or part of the bias is the
  /// same for a thread's scores in a row. That part is not added, but goes to `shifts`.
  template <int kValues>
  __device__ __forceinline__ void add(float (&scores)[kValues], const AttentionProblem& problem,
                                      int my_first_key, RowShifts& shifts) const {
    const int firsts[2] = {my_first_key - positions_[0], my_first_key - positions_[1]};
    const int first = min(firsts[0], firsts[1]);
    const int last = max(firsts[0], firsts[1]) + column_of(kValues - 1);
    if constexpr (Config::kAlibi) {
      add_alibi(scores, firsts, first, last, shifts);
    }
    if constexpr (kRelative) {
      const int radius = problem.relative_radius;
      if (kHasShifts && __all_sync(kAllLanes, last <= -radius)) {
        shifts.add(earliest_[0] * unit(problem), earliest_[1] * unit(problem));
      } else if (kHasShifts && __all_sync(kAllLanes, first >= radius)) {
        shifts.add(entry(problem, 0, radius) * unit(problem),
                   entry(problem, 1, radius) * unit(problem));
      } else if constexpr (kBiasForm == BiasForm::pairs) {
        add_pairs(scores, problem, firsts);
      } else {
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
          scores[i] = fmaf(entry(problem, half_of(i), firsts[half_of(i)] + column_of(i)),
                           unit(problem), scores[i]);
        }
      }
    }
  }

  /// For one key at any position.
  __device__ __forceinline__ float at(const AttentionProblem& problem, int half,
                                      int key_position) const {
    const int distance = key_position - positions_[half];
    float bias = 0.0F;
    if constexpr (Config::kAlibi) {
      bias = slopes_[half] * fabsf(static_cast<float>(distance));
    }
    if constexpr (kRelative) {
      bias = fmaf(entry(problem, half, distance), unit(problem), bias);
    }
    return bias;
  }

 private:
  /// What brings a bias to the units that the scores are in.
  static __device__ __forceinline__ float unit(const AttentionProblem& problem) {
    return kScaleFirst ? 1.0F : problem.inverse_scale;
  }

  template <int kValues>
  __device__ __forceinline__ void add_alibi(float (&scores)[kValues], const int (&firsts)[2],
                                            int first, int last, RowShifts& shifts) const {
    const float distances[2] = {static_cast<float>(firsts[0]), static_cast<float>(firsts[1])};
    if (kHasShifts && __all_sync(kAllLanes, last <= 0)) {
      // Counting from the nearest key keeps the largest weights' terms small.
      constexpr int kLast = column_of(kValues - 1);
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        scores[i] = fmaf(slopes_[half_of(i)], kLast - column_of(i), scores[i]);
      }
      shifts.add(-slopes_[0] * (distances[0] + kLast), -slopes_[1] * (distances[1] + kLast));
    } else if (kHasShifts && Config::kAlibiAhead && __all_sync(kAllLanes, first >= 0)) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        scores[i] = fmaf(slopes_[half_of(i)], column_of(i), scores[i]);
      }
      shifts.add(slopes_[0] * distances[0], slopes_[1] * distances[1]);
    } else {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        scores[i] =
            fmaf(slopes_[half_of(i)], fabsf(distances[half_of(i)] + column_of(i)), scores[i]);
      }
    }
  }

  /// The entry for a distance of 0.
  template <typename Entry>
  __device__ __forceinline__ const Entry* middle(const AttentionProblem& problem, int half) const {
    constexpr int kPadding = kBiasForm == BiasForm::pairs ? BiasPairsParams::kPadding : 0;
    return static_cast<const Entry*>(problem.relative_bias) +
           (heads_[half] * problem.relative_bias_stride + kPadding + problem.relative_radius);
  }

  __device__ __forceinline__ float entry(const AttentionProblem& problem, int half,
                                         int distance) const {
    const int nearest = max(min(distance, problem.relative_radius), -problem.relative_radius);
    return kBiasForm == BiasForm::pairs
               ? middle<float2>(problem, half)[nearest].x
               : to_float(middle<Config::BiasElement>(problem, half)[nearest]);
  }

  template <int kValues>
  __device__ __forceinline__ void add_pairs(float (&scores)[kValues],
                                            const AttentionProblem& problem,
                                            const int (&firsts)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2* const pairs = middle<float2>(problem, half) +
                                  first_pair<2 * kValues>(firsts[half], problem.relative_radius);
#pragma unroll
      for (int i = 2 * half; i < kValues; i += 4) {
        const float2 pair = pairs[column_of(i)];
        scores[i] = fmaf(pair.x, unit(problem), scores[i]);
        scores[i + 1] = fmaf(pair.y, unit(problem), scores[i + 1]);
      }
    }
  }

  int positions_[2];
  int heads_[2];
  float slopes_[2];
  float earliest_[2];  ///< The relative bias of keys long before the row.
};

/// Which keys a thread's two rows see, and with what biases.
class RowMasks {
 public:
  __device__ __forceinline__ void set(int half, const AttentionProblem& problem,
                                      const Sequence& sequence, int token, int head) {
    keys_[half] = sequence.visible_keys(problem, token, token);
    keys_[half].end = max(keys_[half].end, 0);
    int position = token + sequence.kv_len - sequence.q_len;
    if constexpr (Config::kTree) {
      tree_ = problem.tree + int64_t{sequence.index} * problem.tree_size;
      tree_start_ = sequence.kv_len - problem.tree_size;
      // A query before the tree sees none of its keys, whichever row it takes.
      tree_rows_[half] = max(position - tree_start_, 0);
      position -= tree_[tree_rows_[half]].gap;
      keys_[half].begin = max(position - problem.window_left, 0);
    }
    biases_.set(half, problem, sequence.index, position, head);
    if constexpr (kMaskForm == MaskForm::direct) {
      elements_[half] = row_address<const MaskElement>(problem.mask, sequence.index, token, head);
    } else if constexpr (kMaskForm == MaskForm::packed) {
      const HeadsView& mask = problem.mask;
      first_words_[half] = sequence.index * mask.outer_stride + head * mask.head_stride +
                           token * mask.token_stride + PackedMaskRow::kHeaderWords +
                           lane_index() % 4;
    }
  }

  /// Hides the keys from `end` on. It is no later than the row's own end, and the same for both.
  __device__ __forceinline__ void end_at(int half, int end) { keys_[half].end = end; }

  /// Starts to load what apply() needs for a block. Call it before the block's scores are computed.
  __device__ __forceinline__ void fetch(const AttentionProblem& problem, unsigned first_key) {
    if constexpr (kMaskForm == MaskForm::packed) {
      const unsigned group = first_key / PackedMaskRow::kGroupKeys * PackedMaskRow::kGroupWords;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        words_[half] = load_index<false>(static_cast<const int32_t*>(problem.mask.base) +
                                         (first_words_[half] + group));
      }
    }
  }

  /// Applies the biases and the mask, unless that is staged, and makes the scores of unseen keys
  /// -inf.
  template <int kValues>
  __device__ __forceinline__ void apply(float (&scores)[kValues], const AttentionProblem& problem,
                                        int first_key) const {
    apply_but_for_shifts(scores, problem, first_key).add_to(scores);
  }

  template <int kValues>
  __device__ __forceinline__ RowShifts apply_but_for_shifts(float (&scores)[kValues],
                                                            const AttentionProblem& problem,
                                                            int first_key,
                                                            RowShifts shifts = {}) const {
    const int my_first_key = first_key + lane_index() % 4 * 2;
    if (Config::kTree && __any_sync(kAllLanes, first_key + 2 * kValues > tree_start_)) {
      apply_tree(scores, problem, my_first_key);
    } else if constexpr (RowBiases::kAny) {
      biases_.add(scores, problem, my_first_key, shifts);
    }
    if constexpr (kMaskForm == MaskForm::direct) {
      apply_elements(scores, problem, my_first_key);
    } else if constexpr (kMaskForm == MaskForm::packed) {
      apply_words(scores, first_key);
    }
    // Half 1 is never an earlier query than half 0, so one half decides for each edge.
    if (__any_sync(kAllLanes, first_key + 2 * kValues > keys_[0].end)) {
      const int ends[2] = {keys_[0].end - my_first_key, keys_[1].end - my_first_key};
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        scores[i] = column_of(i) < ends[half_of(i)] ? scores[i] : -infinity();
      }
    }
    if constexpr (Config::kLeftWindow) {
      const int last_begin = Config::kTree ? max(keys_[0].begin, keys_[1].begin) : keys_[1].begin;
      if (__any_sync(kAllLanes, first_key < last_begin)) {
        const int begins[2] = {keys_[0].begin - my_first_key, keys_[1].begin - my_first_key};
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
          scores[i] = column_of(i) >= begins[half_of(i)] ? scores[i] : -infinity();
        }
      }
    }
    return shifts;
  }

 private:
  static __device__ __forceinline__ float masked(float score, uint8_t keep) {
    return keep != 0 ? score : -infinity();
  }
  template <typename Addend>
  static __device__ __forceinline__ float masked(float score, Addend addend) {
    return score + to_float(addend);
  }

  template <int kValues>
  __device__ __forceinline__ void apply_elements(float (&scores)[kValues],
                                                 const AttentionProblem& problem,
                                                 int my_first_key) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int key = my_first_key + column_of(i);
      if (key < keys_[half_of(i)].end) {
        scores[i] = masked(scores[i], elements_[half_of(i)][key * problem.mask_key_stride]);
      }
    }
  }

  /// With the biases, for a block that reaches into the tree.
  template <int kValues>
  __device__ __forceinline__ void apply_tree(float (&scores)[kValues],
                                             const AttentionProblem& problem,
                                             int my_first_key) const {
    const uint64_t seen[2] = {tree_[tree_rows_[0]].seen, tree_[tree_rows_[1]].seen};
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const int key = my_first_key + column_of(i);
      const int column = min(key - tree_start_, problem.tree_size - 1);
      if constexpr (RowBiases::kAny) {
        // The first row's gap is 0, as that of every key before it.
        scores[i] += biases_.at(problem, half_of(i), key - tree_[max(column, 0)].gap);
      }
      if (column >= 0 && (seen[half_of(i)] >> column & 1) == 0) {
        scores[i] = -infinity();
      }
    }
  }

  /// The block lies within one group of a PackedMaskRow, at a multiple of its own size.
  template <int kValues>
  __device__ __forceinline__ void apply_words(float (&scores)[kValues], unsigned first_key) const {
    constexpr unsigned kWholeBlock = ~0U >> (32 - kValues / 2);
    const unsigned shift =
        kWholeBlock == ~0U ? 0 : first_key % PackedMaskRow::kGroupKeys / PackedMaskRow::kGroupWords;
    const unsigned bits[2] = {words_[0] >> shift, words_[1] >> shift};
    if (__any_sync(kAllLanes, (bits[0] & bits[1] & kWholeBlock) != kWholeBlock)) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        scores[i] = (bits[half_of(i)] & 1U << (i / 4 * 2 + i % 2)) != 0 ? scores[i] : -infinity();
      }
    }
  }

  KeyRange keys_[2];
  const MaskElement* elements_[2];
  unsigned first_words_[2];
  unsigned words_[2];
  RowBiases biases_;
  const TreeRow* tree_;
  int tree_start_;
  int tree_rows_[2];
};

}  // namespace treadle::backend::cuda
