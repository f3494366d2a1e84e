// The parameters of the recurrent mixers' kernels, and the layouts that they share with the host.
#pragma once

#include "layers/heads_view.h"

namespace treadle::backend::cuda {

/// StatefulBatch, with addresses. A pointer is null for what a call does not have.
struct BatchView {
  const int32_t* starts;
  const int32_t* slots;
  FaultWord* faults;
  int32_t tokens;
  int32_t batch;
  int64_t slot_count;
};

/// A matrix with any strides.
struct StridedMatrix {
  const void* data;
  int64_t row_stride;
  int64_t column_stride;

  constexpr int64_t offset(int64_t row, int64_t column) const {
    return row * row_stride + column * column_stride;
  }
};

/// What recurrent/delta_prepare.cu leaves of one chunk of tokens and one value head. The names are
/// explained there.
struct alignas(16) ChunkRecord {
  static constexpr int kTokens = 64;
  /// The tiles of 16 x 16 on and below the diagonal, row by row. Each is four matrices of 8 x 8 in
  /// reading order, which is what one fragment load takes.
  static constexpr int kTiles = 10;
  static constexpr int kTileElements = 256;

  uint16_t solver[kTiles * kTileElements];  ///< T.
  uint16_t mixer[kTiles * kTileElements];   ///< M.
  float key_factors[kTokens];               ///< exp(G) / |k|.
  float query_factors[kTokens];             ///< exp(G) / |q| / sqrt(d).
  float update_factors[kTokens];            ///< exp(G_last - G) / |k|.
  float decay;                              ///< exp(G_last).

  static constexpr int tile(int row, int column) { return row * (row + 1) / 2 + column; }
};

/// Rows in shared memory are padded by 16 bytes, which puts eight of them in different banks.
constexpr int padded_row_bytes(int elements) {
  return 2 * elements + 16;
}

/// A chunk's keys, queries, values and record in the shared memory of recurrent/delta_chunks.cu.
struct ChunkLayout {
  static constexpr int kWarpColumns = 16;
  static constexpr int kLoaderWarps = 4;
  /// 64 x 64 elements.
  static constexpr int kPanelBytes = 8192;
  int key_dim;
  int warps;
  /// Keys and queries are then swizzled panels, and T and M also have a panel each, with their
  /// zeros.
  bool wgmma;

  constexpr int key_bytes() const {
    return wgmma ? (key_dim + 63) / 64 * kPanelBytes
                 : ChunkRecord::kTokens * padded_row_bytes(key_dim);
  }
  constexpr int triangles_offset() const { return 2 * key_bytes(); }
  constexpr int values_offset() const { return triangles_offset() + (wgmma ? 2 * kPanelBytes : 0); }
  constexpr int record_offset() const {
    return values_offset() + ChunkRecord::kTokens * padded_row_bytes(warps * kWarpColumns);
  }
  constexpr int stage_bytes() const {
    const int bytes = record_offset() + int{sizeof(ChunkRecord)};
    return wgmma ? (bytes + 1023) / 1024 * 1024 : bytes;
  }
};

/// That of recurrent/delta_prepare.cu: keys and queries, and later a matrix of floats.
struct PrepareLayout {
  static constexpr int kThreads = 128;
  static constexpr int kMatrixStride = ChunkRecord::kTokens + 4;

  static constexpr int bytes(int key_dim) {
    const int rows = 2 * ChunkRecord::kTokens * padded_row_bytes(key_dim);
    const int matrix = ChunkRecord::kTokens * kMatrixStride * 4;
    return rows > matrix ? rows : matrix;
  }
};

/// The columns of a state that one warp of recurrent/delta_steps.cu keeps.
inline constexpr int kStepColumns = 16;

struct DeltaRuleParams {
  BatchView sequences;
  StridedHeads q;
  StridedHeads k;
  StridedHeads v;
  StridedHeads out;
  StridedHeads state;
  StridedMatrix log_decay;
  StridedMatrix beta;
  ChunkRecord* records;  ///< [chunk, value head].
  int32_t value_heads;
  int32_t heads_per_key_head;
  /// Sequences of up to so many tokens go step by step, and longer ones in chunks.
  int32_t longest_stepped;
};

struct ConvolutionParams {
  static constexpr int kThreads = 128;
  /// What a thread takes. It is no less than a state's rows, so only the first needs them.
  static constexpr int kTileTokens = 16;
  BatchView sequences;
  const void* x;
  void* out;
  void* state;
  const void* bias;
  StridedMatrix weight;
  int64_t x_stride;
  int64_t out_stride;
  int64_t state_stride;
  int64_t slot_stride;
  int64_t channels;
  int64_t channel_blocks;
};

}  // namespace treadle::backend::cuda
