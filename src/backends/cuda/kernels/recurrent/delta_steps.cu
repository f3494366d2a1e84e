// The gated delta rule a token at a time, in f32: for decoding, and for what the chunked kernels do
// not take. It also answers for every fault.
//
// The columns of a state are independent. A warp keeps kStepColumns of them in its registers: a
// lane has kColumns columns of an eighth of the rows. So warps never wait for one another.
#include "config.h"
#include "recurrent/sequences.cuh"
#include "vectors.cuh"

namespace treadle::backend::cuda {

using Element = Config::Element;
constexpr int kKeyDim = Config::kKeyDim;
constexpr int kValueDim = Config::kValueDim;
constexpr int kRows = (kKeyDim + 7) / 8;
constexpr int kColumns = 4;
constexpr int kRowLanes = kStepColumns / kColumns;
constexpr int kKeyVector = Config::kKeyVector;
constexpr int kValueVector = Config::kValueVector;
constexpr int kWarpsPerHead = (kValueDim + kStepColumns - 1) / kStepColumns;
constexpr float kEpsilon = 1e-6F;

/// Over the eight lanes that have the same columns.
__device__ __forceinline__ float sum_over_rows(float value) {
#pragma unroll
  for (int distance = kRowLanes; distance < kWarpSize; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

/// kCount neighbouring elements of a row, which count as zeros from the row's end on. The parts
/// of all lanes together are a multiple of kSpan long.
template <typename Stored, int kCount, int kVector, int kWidth, int kSpan>
struct RowPart {
  Packed<Stored, kVector> vectors[kCount / kVector] = {};

  static constexpr bool exists(int element) { return kWidth % kSpan == 0 || element < kWidth; }

  __device__ __forceinline__ void load(const void* base, int64_t row, int first) {
#pragma unroll
    for (int i = 0; i < kCount; i += kVector) {
      if (exists(first + i)) {
        vectors[i / kVector] = Packed<Stored, kVector>::load(base, row + first + i);
      }
    }
  }

  static __device__ __forceinline__ void store(const float (&values)[kCount], void* base,
                                               int64_t row, int first) {
#pragma unroll
    for (int i = 0; i < kCount; i += kVector) {
      if (exists(first + i)) {
        if constexpr (kSameType<Stored, float> && kVector == 4) {
          // The compiler takes a run of plain stores apart into their words.
          __stwb(reinterpret_cast<float4*>(static_cast<float*>(base) + row + first + i),
                 float4{values[i], values[i + 1], values[i + 2], values[i + 3]});
        } else {
          Packed<Stored, kVector>::from([&](int index) {
            return values[i + index];
          }).store(base, row + first + i);
        }
      }
    }
  }

  __device__ __forceinline__ float operator[](int index) const {
    return vectors[index / kVector][index % kVector];
  }
};

using KeyPart = RowPart<Element, kRows, kKeyVector, kKeyDim, 8>;
using ValuePart = RowPart<Element, kColumns, kValueVector, kValueDim, kStepColumns>;
using StatePart = RowPart<float, kColumns, kValueVector, kValueDim, kStepColumns>;

/// What a lane needs of one token.
struct TokenInputs {
  KeyPart q;
  KeyPart k;
  ValuePart v;
  float log_decay;
  float beta;

  __device__ __forceinline__ void load(const DeltaRuleParams& params, int token, int head,
                                       int first_row, int first_column) {
    const int key_head = head / Config::kHeadsPerKeyHead;
    q.load(params.q.data, params.q.offset(0, token, key_head), first_row);
    k.load(params.k.data, params.k.offset(0, token, key_head), first_row);
    v.load(params.v.data, params.v.offset(0, token, head), first_column);
    log_decay = load_float<Config::DecayElement>(params.log_decay, token, head);
    beta = load_float<Config::BetaElement>(params.beta, token, head);
  }
};

__device__ __forceinline__ float dot(const KeyPart& left, const KeyPart& right) {
  float sum = 0.0F;
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    sum = fmaf(left[row], right[row], sum);
  }
  return sum_over_rows(sum);
}

/// The output comes from the old state and the update, so that no sum waits for another.
__device__ __forceinline__ void step(const TokenInputs& inputs, float (&state)[kRows][kColumns],
                                     float (&out)[kColumns]) {
  const float key_factor = rsqrtf(dot(inputs.k, inputs.k) + kEpsilon);
  const float query_factor = rsqrtf(dot(inputs.q, inputs.q) + kEpsilon) * Config::kQueryScale;
  const float overlap = dot(inputs.q, inputs.k);
  const float decay = expf(inputs.log_decay);
  float recalled[kColumns] = {};
  float answers[kColumns] = {};
#pragma unroll
  for (int i = 0; i < kRows * kColumns; ++i) {
    const int row = i / kColumns;
    const int column = i % kColumns;
    state[row][column] *= decay;
    recalled[column] = fmaf(inputs.k[row], state[row][column], recalled[column]);
    answers[column] = fmaf(inputs.q[row], state[row][column], answers[column]);
  }
#pragma unroll
  for (int column = 0; column < kColumns; ++column) {
    const float update = (inputs.v[column] - sum_over_rows(recalled[column]) * key_factor) *
                         inputs.beta * key_factor;
    out[column] = fmaf(overlap, update, sum_over_rows(answers[column])) * query_factor;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      state[row][column] = fmaf(inputs.k[row], update, state[row][column]);
    }
  }
}

/// A warp's columns of every `stride`-th token from `first` up to `end`.
__device__ __forceinline__ void poison(const DeltaRuleParams& params, int64_t first, int end,
                                       int stride, int head, int first_column) {
  float nans[kColumns];
  for (float& value : nans) {
    value = quiet_nan();
  }
#pragma unroll 1
  for (int64_t token = first; token < end; token += stride) {
    ValuePart::store(nans, params.out.data, params.out.offset(0, token, head), first_column);
  }
}

/// Asks L2 for the warp's share of a head's state, in whole lines, while the previous kernel runs.
/// The slot may still be changing, which at worst fetches another sequence's.
__device__ __forceinline__ void prefetch_state(const DeltaRuleParams& params, int index, int head,
                                               int warp_of_head) {
  constexpr int kLineFloats = 32;
  constexpr int kRowLines = (kValueDim + kLineFloats - 1) / kLineFloats;
  const BatchView& batch = params.sequences;
  const int slot =
      batch.slots != nullptr ? *const_cast<const volatile int32_t*>(batch.slots + index) : index;
  if (slot < 0 || slot >= batch.slot_count) {
    return;
  }
  for (int line = warp_of_head * kWarpSize + lane_index(); line < kKeyDim * kRowLines;
       line += kWarpsPerHead * kWarpSize) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(
        static_cast<const float*>(params.state.data) +
        params.state.offset(slot, line / kRowLines, head) + line % kRowLines * kLineFloats));
  }
}

extern "C" __global__ void __launch_bounds__(Config::kWarps* kWarpSize, 1)
    delta_steps(const __grid_constant__ DeltaRuleParams params) {
  const BatchView& batch = params.sequences;
  const unsigned warp = blockIdx.x * Config::kWarps + threadIdx.x / kWarpSize;
  const int index = warp / kWarpsPerHead / Config::kValueHeads;
  const int head = warp / kWarpsPerHead % Config::kValueHeads;
  const int first_column =
      warp % kWarpsPerHead * kStepColumns + lane_index() % kRowLanes * kColumns;
  const int first_row = lane_index() / kRowLanes * kRows;
  if (index < batch.batch) {
    prefetch_state(params, index, head, warp % kWarpsPerHead);
  }
  wait_for_previous_kernel();
  // Any sooner, a chain of such small kernels fills the GPU with waiting blocks, and later ones are
  // packed onto the few multiprocessors that come free.
  allow_next_kernel();
  if (index >= batch.batch) {
    return;
  }
  const StatefulSequence sequence(batch, index);
  const int end = sequence.start + sequence.length;
  if (has_bad_starts(batch)) [[unlikely]] {
    report_fault(batch.faults, kBadStarts);
    poison(params, index, batch.tokens, batch.batch, head, first_column);
    return;
  }
  if (sequence.length > 0 && sequence.has_bad_slot(batch)) [[unlikely]] {
    report_fault(batch.faults, kBadState, index);
    poison(params, sequence.start, end, 1, head, first_column);
    return;
  }
  if (sequence.length == 0 || sequence.length > params.longest_stepped) {
    return;
  }

  TokenInputs inputs;
  inputs.load(params, sequence.start, head, first_row, first_column);
  // One branch for all rows: one for each would take longer than the rest of a step.
  const auto for_kept_rows = [&](const auto& visit) {
    if (sequence.slot >= 0) {
      int64_t place = params.state.offset(sequence.slot, first_row, head);
#pragma unroll
      for (int row = 0; row < kRows; ++row, place += params.state.token_stride) {
        if (KeyPart::exists(first_row + row)) {
          visit(row, place);
        }
      }
    }
  };
  float state[kRows][kColumns] = {};
  for_kept_rows([&](int row, int64_t place) {
    StatePart part;
    part.load(params.state.data, place, first_column);
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      state[row][column] = part[column];
    }
  });
#pragma unroll 1
  for (int token = sequence.start; token < end; ++token) {
    float out[kColumns];
    step(inputs, state, out);
    if (token + 1 < end) {
      inputs.load(params, token + 1, head, first_row, first_column);
    }
    if (first_row == 0) {
      ValuePart::store(out, params.out.data, params.out.offset(0, token, head), first_column);
    }
  }
  for_kept_rows([&](int row, int64_t place) {
    StatePart::store(state[row], params.state.data, place, first_column);
  });
}

}  // namespace treadle::backend::cuda
