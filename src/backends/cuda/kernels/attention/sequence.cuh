// What every attention kernel knows of a sequence: its lengths, which keys its queries see, where
// its rows lie, and what happens when the indices in device memory are bad.
#pragma once

#include "attention/params.h"
#include "common.cuh"
#include "config.h"

namespace treadle::backend::cuda {

using Element = Config::Element;
constexpr int kHeadDim = Config::kHeadDim;
constexpr int kPaddedDim = pad_head_dim(kHeadDim);
constexpr int kValueDim = Config::kValueDim;
constexpr int kPaddedValueDim = pad_head_dim(kValueDim);
/// A thread's share of 16 rows of the output.
constexpr int kOutputValues = kPaddedValueDim / 2;

/// The type of keys and values in memory. uint8_t is E4M3.
using KvElement = Config::KvElement;
constexpr bool kScaledPools = kSameType<KvElement, uint8_t>;
/// Their type in shared memory. For f32 queries they are widened on the way there, and for others
/// on the way out.
using SharedKvElement = Config::SharedKvElement;

/// The rows of one operand: kDim elements of type Source, which shared memory holds as Shared.
template <typename SourceElement, typename SharedElement, int kElements, bool kOfValues = false>
struct RowFormat {
  using Source = SourceElement;
  using Shared = SharedElement;
  static constexpr int kDim = kElements;
  static constexpr bool kIsValues = kOfValues;
  static constexpr int kBytes = swizzled_row_bytes(kDim, sizeof(Shared));
  /// A panel is one line of every row (wgmma.cuh).
  static constexpr int kPanels = kBytes / kLineBytes;
  /// A chunk is 16 bytes of shared memory.
  static constexpr int kChunkElements = 16 / sizeof(Shared);
  static constexpr int kChunks = pad_head_dim(kDim) / kChunkElements;
};

/// Two neighbouring K/V heads that only fill a line together may be read as one row. The problem
/// then counts such pairs as its K/V heads.
constexpr int kHeadsInRow = Config::kPairedHeads ? 2 : 1;

using QueryRow = RowFormat<Element, Element, kHeadDim>;
using KeyRow = RowFormat<KvElement, SharedKvElement, kHeadsInRow * kHeadDim>;
using ValueRow = RowFormat<KvElement, SharedKvElement, kHeadsInRow * kValueDim, true>;
constexpr RowBytes kRowBytes{QueryRow::kBytes, KeyRow::kBytes, ValueRow::kBytes};

constexpr MaskForm kMaskForm{Config::kMaskForm};
using MaskElement = Config::MaskElement;
constexpr BiasForm kBiasForm{Config::kBiasForm};

__device__ __forceinline__ int lane_index() {
  return threadIdx.x % kWarpSize;
}

/// Neither is negative.
__device__ __forceinline__ int divide_up(unsigned value, unsigned divisor) {
  return (value + divisor - 1) / divisor;
}

__device__ __forceinline__ int operator/(int value, const Divisor& divisor) {
  return (__umulhi(value, divisor.multiplier) + value) >> divisor.shift;
}

__device__ __forceinline__ int operator%(int value, const Divisor& divisor) {
  return value - value / divisor * divisor.value;
}

/// As the caller counts them, with or without kPairedHeads.
__device__ __forceinline__ int kv_head_of(const AttentionProblem& problem, int head) {
  return kHeadsInRow * head / problem.heads_per_kv_head;
}

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

/// kEarly is for a look ahead of wait_for_previous_kernel(). That reads past L1, so as to leave
/// nothing stale there.
template <bool kEarly>
__device__ __forceinline__ int load_index(const int32_t* address) {
  int value;
  if constexpr (kEarly) {
    asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(value) : "l"(address));
  } else {
    asm volatile("ld.global.ca.s32 %0, [%1];" : "=r"(value) : "l"(address));
  }
  return value;
}

/// Publishes what this thread, and those that it has synchronised with, have written, and returns
/// whether it is the last of `count` to do so. That leaves the counter at 0 for the next kernel.
__device__ __forceinline__ bool count_arrival(int32_t* arrivals, int count) {
  unsigned earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(arrivals), "r"(count - 1)
               : "memory");
  return earlier == count - 1;
}

template <typename Value>
__device__ __forceinline__ Value* row_address(const HeadsView& view, int outer, int token,
                                              int head) {
  return static_cast<Value*>(view.base) + outer * view.outer_stride + token * view.token_stride +
         head * view.head_stride;
}

/// Keys from `begin` up to `end`; none if end <= begin.
struct KeyRange {
  int begin;
  int end;
};

struct Sequence {
  static constexpr int kSound = -1;
  int index;
  int q_start;
  int q_len;
  int kv_start;
  int kv_len;  ///< 0 if there is a fault.
  int pool;
  int fault;  ///< A FaultKind, or kSound.

  bool operator==(const Sequence&) const = default;

  /// The keys that at least one of these queries sees. For those of a tree, whose positions may be
  /// as low as the tree's start, it may be too many.
  __device__ __forceinline__ KeyRange visible_keys(const AttentionProblem& problem, int first_token,
                                                   int last_token) const {
    const int diagonal = kv_len - q_len;
    int position = first_token + diagonal;
    if (Config::kTree && last_token >= q_len - problem.tree_size) {
      position = min(position, kv_len - problem.tree_size);
    }
    return {max(position - problem.window_left, 0),
            min(last_token + diagonal + problem.window_right + 1, kv_len)};
  }

  __device__ __forceinline__ Sequence of_lane(int lane) const {
    const auto take = [lane](int value) { return __shfl_sync(kAllLanes, value, lane); };
    return {take(index),  take(q_start), take(q_len), take(kv_start),
            take(kv_len), take(pool),    take(fault)};
  }
};

/// Whatever device memory holds, the result is safe to follow. Its q_len is -1 if its query starts
/// are bad, and 0 beyond the batch.
template <bool kEarly = false>
__device__ __forceinline__ Sequence read_sequence(const AttentionProblem& problem, int index) {
  Sequence sequence{index, 0, problem.max_q_len, 0, problem.max_kv_len, 0, Sequence::kSound};
  if (index >= problem.batch) {
    sequence.q_len = 0;
    return sequence;
  }
  // All loads come before the first use, so that they wait for memory together.
  int q_end = problem.max_q_len;
  int kv_end = problem.max_kv_len;
  if (problem.q_starts != nullptr) {
    sequence.q_start = load_index<kEarly>(problem.q_starts + index);
    q_end = load_index<kEarly>(problem.q_starts + index + 1);
  }
  if constexpr (Config::kPaged) {
    kv_end = load_index<kEarly>(problem.kv_lens + index);
    if (problem.pool_index != nullptr) {
      sequence.pool = load_index<kEarly>(problem.pool_index + index);
    }
    if (sequence.pool < 0 || sequence.pool >= problem.pool_count) {
      sequence.fault = kBadPool;
    }
  } else if (problem.kv_starts != nullptr) {
    sequence.kv_start = load_index<kEarly>(problem.kv_starts + index);
    kv_end = load_index<kEarly>(problem.kv_starts + index + 1);
    if (sequence.kv_start < 0 || kv_end < sequence.kv_start || kv_end > problem.kv_tokens) {
      sequence.fault = kBadStarts;
    }
  }
  const bool q_starts_are_bad =
      sequence.q_start < 0 || q_end < sequence.q_start || q_end > problem.q_tokens;
  sequence.q_len = q_starts_are_bad ? -1 : q_end - sequence.q_start;
  if (sequence.fault == Sequence::kSound) {
    sequence.kv_len = kv_end - sequence.kv_start;
    if (sequence.kv_len < 0 || sequence.kv_len > problem.max_kv_len ||
        sequence.q_len > problem.max_q_len) {
      sequence.fault = kBadLength;
    }
  }
  if (sequence.fault != Sequence::kSound) {
    sequence.kv_start = 0;
    sequence.kv_len = 0;
    sequence.pool = 0;
  }
  return sequence;
}

/// Starts the first 1024 sequences' entries on their way to L1, so that a walk over them waits
/// once.
__device__ __forceinline__ void prefetch_sequences(const AttentionProblem& problem) {
  const int index = min(lane_index() * kWarpSize, problem.batch - 1);
  const int32_t* const arrays[] = {problem.q_starts, problem.kv_starts, problem.kv_lens,
                                   problem.pool_index};
#pragma unroll
  for (const int32_t* array : arrays) {
    if (array != nullptr) {
      asm volatile("prefetch.global.L1 [%0];" ::"l"(array + index));
    }
  }
}

/// Fills some rows of the output with NaN, as worker `worker` of `workers`. Only faults come here.
__device__ __forceinline__ void poison_rows(const AttentionProblem& problem, int outer,
                                            int first_token, int tokens, int64_t worker,
                                            int64_t workers) {
#pragma unroll 1
  for (int64_t row = worker; row < tokens * problem.heads; row += workers) {
    const int token = first_token + static_cast<int>(row) / problem.heads;
    const int head = static_cast<int>(row) % problem.heads;
    Element* const values = row_address<Element>(problem.out, outer, token, head);
#pragma unroll 1
    for (int column = 0; column < kValueDim; ++column) {
      values[column] = from_float<Element>(quiet_nan());
    }
    if (problem.lse.base != nullptr) {
      *row_address<float>(problem.lse, outer, token, head) = quiet_nan();
    }
  }
}

/// The answer to bad query starts. At least one whole warp of every block calls it.
__device__ __forceinline__ void poison_whole_output(const AttentionProblem& problem) {
  report_fault(problem.fault_word, kBadStarts);
  poison_rows(problem, 0, 0, problem.q_tokens, int64_t{blockIdx.x} * kWarpSize + lane_index(),
              int64_t{gridDim.x} * kWarpSize);
}

}  // namespace treadle::backend::cuda
