// The parameters of the kernels for quantised weights, and what they keep in shared memory.
#pragma once

#include "matmul/groups.h"
#include "quantized/layout.h"

namespace treadle::backend::cuda {

/// The kernels take x as one matrix, `product.a`, that has the rows of all batch entries.
///
/// They multiply 16-bit values. An f32 x comes as three bf16 planes whose sum is exact, as
/// [row][step][plane][128], and each plane takes a step of its own.
struct QuantizedParams {
  MatmulParams product;
  GroupParams groups;
  WeightParams weights[2];  ///< The second is `up`.
  int64_t rows;
  int32_t depth;  ///< The length of x's rows.
  int32_t steps;  ///< Of x.
  int32_t strips;
  /// For offsets in the Hopper kernel: x's sums as [row tile][step][group][token].
  float* group_sums;
};

/// The maps are set where a kernel uses TMA.
struct MappedQuantizedParams {
  TensorMap x;
  TensorMap codes[2];
  TensorMap headers[2];
  QuantizedParams quantized;
  int32_t x_box_bytes;
};

struct ActivationParams {
  MatmulParams product;  ///< With x as it was given.
  GroupParams groups;
  const int32_t* order;
  void* planes;
  float* group_sums;
  int64_t rows;
  int32_t steps;  ///< Of the weight.
};

struct QuantizedGatherParams {
  WeightParams table;
  const int32_t* ids;
  void* out;
  FaultWord* faults;
  int64_t id_count;
  int64_t table_rows;
  int64_t width;
  int64_t out_stride;
  int32_t steps;
};

constexpr int kActivationWarps = 8;
constexpr int kQuantizedGatherThreads = 64;

/// The tokens of one product of a fragment, whose sums take a float4 in each lane.
constexpr int kTileTokens = 8;
constexpr int kTileSumsBytes = 512;
/// A token's step in shared memory, with padding that spreads tokens over the banks.
constexpr int kPaddedStepBytes = 2 * kStepDepth + 16;

constexpr int align_up(int bytes, int alignment) {
  return (bytes + alignment - 1) / alignment * alignment;
}

/// One step of some fragments: each matrix's codes, and then its headers. Copies take whole units
/// of 16 bytes, so a header comes in a window, with some of its neighbours' bytes.
struct WeightStage {
  StepLayout step;
  int fragments;
  int matrices;

  constexpr int matrix_strips() const { return 2 * fragments / matrices; }
  constexpr int window_bytes() const {
    return align_up(step.header_bytes() + 16 - step.header_alignment(), 16);
  }
  constexpr int codes_offset(int matrix) const {
    return matrix * matrix_strips() * step.codes_bytes();
  }
  constexpr int headers_offset(int matrix) const {
    return codes_offset(matrices) + matrix * align_up(matrix_strips() * window_bytes(), 128);
  }
  constexpr int bytes() const { return headers_offset(matrices); }
  constexpr int loaded_bytes() const {
    return 2 * fragments * (step.codes_bytes() + window_bytes());
  }
};

/// Each warp has scratch that holds a step of x or else its sums, its barriers, and its ring.
struct SkinnyLayout {
  WeightStage weights;
  int tokens;
  int warps;
  int stages;

  constexpr int token_tiles() const { return (tokens + kTileTokens - 1) / kTileTokens; }
  constexpr int barriers_offset() const {
    const int sums_bytes = weights.fragments * token_tiles() * kTileSumsBytes;
    return sums_bytes > tokens * kPaddedStepBytes ? sums_bytes : tokens * kPaddedStepBytes;
  }
  constexpr int ring_offset() const { return align_up(barriers_offset() + 8 * stages, 128); }
  constexpr int warp_bytes() const { return ring_offset() + stages * weights.bytes(); }
  constexpr int bytes() const { return warps * warp_bytes(); }
};

/// A stage is a step of x, and then of each warp's weights.
struct QuantizedPortableLayout {
  WeightStage weights;
  int tokens;
  int warps;
  int stages;

  constexpr int weights_offset(int warp) const {
    return tokens * kPaddedStepBytes + warp * weights.bytes();
  }
  constexpr int stage_bytes() const { return weights_offset(warps); }
  constexpr int bytes() const { return stages * stage_bytes(); }
};

constexpr int kLoaderRegisters = 32;

constexpr int registers_at_launch(int warpgroups, int resident_blocks) {
  return 512 / ((warpgroups + 1) * resident_blocks) / 8 * 8;
}

/// What a multiplying thread of the Hopper kernel has, once the loading warpgroup has given way.
constexpr int multiplier_registers(int warpgroups, int resident_blocks) {
  const int at_launch = registers_at_launch(warpgroups, resident_blocks);
  return (at_launch * (warpgroups + 1) - kLoaderRegisters) / warpgroups / 8 * 8;
}

/// A stage is two panels of x, the weights, and x's sums. Barriers follow the ring.
struct QuantizedHopperLayout {
  WeightStage weights;
  int tokens;
  int stages;

  constexpr int panel_bytes() const { return tokens * kStepDepth; }
  constexpr int weights_offset() const { return 2 * panel_bytes(); }
  constexpr int sums_offset() const { return weights_offset() + weights.bytes(); }
  constexpr int sums_bytes() const {
    return weights.step.has_offsets ? weights.step.groups * tokens * 4 : 0;
  }
  constexpr int stage_bytes() const { return align_up(sums_offset() + sums_bytes(), 1024); }
  constexpr int ring_bytes() const { return stages * stage_bytes(); }
  constexpr int bytes() const { return ring_bytes() + (2 * stages + 1) * 8; }

  /// Blocks that divide k share out the tiles of sums, and lay their inboxes over their rings.
  constexpr int sum_tiles() const { return weights.fragments * tokens / kTileTokens; }
  constexpr int inbox_bytes(int splits) const {
    return align_up(sum_tiles(), splits) * kTileSumsBytes;
  }
};

}  // namespace treadle::backend::cuda
