// The ring of kStages buffers through which four warps of recurrent/delta_chunks.cu pass a
// sequence's chunks to the others.
#pragma once

#include "hopper.cuh"
#include "recurrent/chunks.cuh"

namespace treadle::backend::cuda {

constexpr int kWarps = Config::kWarps;
constexpr int kStages = Config::kStages;
constexpr ChunkLayout kLayout{kKeyDim, kWarps, Config::kWgmma};
constexpr int kBlockColumns = kWarps * ChunkLayout::kWarpColumns;
constexpr int kValueRowBytes = padded_row_bytes(kBlockColumns);
constexpr int kKeyTiles = kKeyDim / 16;
static_assert(ChunkLayout::kLoaderWarps * kWarpSize == kCopiers && kStages >= 2);

/// The block's barrier, in a form that its two roles may reach at different places.
__device__ __forceinline__ void meet() {
  asm volatile("barrier.sync 1, %0;" ::"n"(kCopiers + kWarps * kWarpSize) : "memory");
}

/// What a block works on.
struct Strip {
  StatefulSequence sequence;
  int head;
  int first_column;
  int chunks;
};

/// Into a panel as core_matrices_descriptor() expects it.
__device__ __forceinline__ void copy_triangle(unsigned panel, const uint16_t* triangle) {
#pragma unroll
  for (int tile_row = 0; tile_row < kTokenTiles; ++tile_row) {
    // Matrices of 8 x 8, each of 8 copies.
    const int down = threadIdx.x / 64 % 2;
    const int across = threadIdx.x / 8 % 8;
    const int tile = ChunkRecord::tile(tile_row, min(across / 2, tile_row));
    copy_async(panel + 16 * (tile_row * kCopiers + threadIdx.x),
               triangle + tile * ChunkRecord::kTileElements + (2 * down + across % 2) * 64 +
                   threadIdx.x % 8 * 8,
               across / 2 <= tile_row ? 16 : 0);
  }
}

__device__ __forceinline__ void copy_record(unsigned stage, const ChunkRecord& record) {
  int first = 0;
  if constexpr (Config::kWgmma) {
    copy_triangle(stage + kLayout.triangles_offset(), record.solver);
    copy_triangle(stage + kLayout.triangles_offset() + ChunkLayout::kPanelBytes, record.mixer);
    first = (sizeof(record.solver) + sizeof(record.mixer)) / 16;
  }
  for (int copy = first + threadIdx.x; copy < sizeof(ChunkRecord) / 16; copy += kCopiers) {
    copy_async(stage + kLayout.record_offset() + 16 * copy,
               reinterpret_cast<const uint4*>(&record) + copy);
  }
}

__device__ __forceinline__ void load_chunks(const DeltaRuleParams& params, const Strip& strip,
                                            unsigned ring) {
  const StatefulSequence& sequence = strip.sequence;
  const int key_head = strip.head / params.heads_per_key_head;
  const int first_record =
      Pieces<kChunk>{params.sequences, params.longest_stepped}.first_of(sequence.index);
  const auto start = [&](int chunk) {
    if (chunk < strip.chunks) {
      const unsigned stage = ring + chunk % kStages * kLayout.stage_bytes();
      const int first_token = sequence.start + chunk * kChunk;
      const int tokens = sequence.length - chunk * kChunk;
      copy_chunk_rows<kKeyDim, Config::kWgmma>(stage, params.k, first_token, tokens, key_head);
      copy_chunk_rows<kKeyDim, Config::kWgmma>(stage + kLayout.key_bytes(), params.q, first_token,
                                               tokens, key_head);
      copy_chunk_rows<kBlockColumns>(stage + kLayout.values_offset(), params.v, first_token, tokens,
                                     strip.head, strip.first_column);
      copy_record(stage,
                  params.records[int64_t{first_record + chunk} * params.value_heads + strip.head]);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int chunk = 1 - kStages; chunk < strip.chunks; ++chunk) {
    if (chunk >= 0) {
      wait_for_copies<kStages - 2>();
      if constexpr (Config::kWgmma) {
        fence_async_shared();
      }
      meet();  // This chunk has landed, and the one before has been read.
    }
    start(chunk + kStages - 1);
  }
}

}  // namespace treadle::backend::cuda
