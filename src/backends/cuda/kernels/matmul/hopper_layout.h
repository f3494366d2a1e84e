// How the Hopper product kernels divide their shared memory. The chooser sizes a configuration by
// the same functions from which the kernel takes its offsets. All of them count bytes.
#pragma once

namespace treadle::backend::cuda {

constexpr int kWarpgroupThreads = 128;
/// Operands lie in panels of 64 rows, each of which holds 128 bytes of k.
constexpr int kPanelRows = 64;
constexpr int kRowBytes = 128;
constexpr int kPanelBytes = kPanelRows * kRowBytes;
constexpr int kBarrierBytes = 8;

/// The tiled kernel has a producer warpgroup and two consumer warpgroups.
constexpr int kConsumerWarps = 8;
constexpr int kTiledThreads = 3 * kWarpgroupThreads;
/// A warp sends its results off in chunks of 16 rows by 64 columns.
constexpr int kChunkRows = 16;
constexpr int kChunkColumns = 64;
constexpr int kChunkBytes = kChunkRows * kRowBytes;
/// A store buffer has a chunk for each consumer warp.
constexpr int kStoreBufferBytes = kConsumerWarps * kChunkBytes;
/// A step with fewer rows than this, of both operands together, counts as small.
constexpr int kSmallStepRows = 192;
/// With more sums than this, a thread has no registers to hold a tile's results beside them.
constexpr int kMaxSumsBesideResults = 128;

/// How the tiled kernel's sums become results.
enum class TileOutput {
  direct,   ///< Threads store their own elements.
  staged,   ///< Through shared memory and TMA, for a 16-bit, contiguous and aligned output.
  reduced,  ///< The blocks of a cluster, which have divided k, add their sums and share the rest.
};

/// For hopper.cu: the ring, the store buffers, each consumer warp's bias, and the barriers.
struct TiledLayout {
  int tile_m;
  int tile_n;
  int stages;
  int store_buffers;
  int bias_values;  ///< That each warp passes through shared memory.

  constexpr int stage_bytes() const { return (tile_m + tile_n) * kRowBytes; }
  constexpr int bias_bytes() const {
    return (bias_values + kChunkColumns - 1) / kChunkColumns * kChunkColumns * 4;
  }
  /// A row of the sums that a reduced output lays over the ring. Its padding spreads a warp's
  /// stores over the banks.
  constexpr int sum_row_bytes(bool swap_ab) const { return (tile_n + (swap_ab ? 4 : 8)) * 4; }
  /// Those sums, and the other blocks' sums for this one's share of the rows.
  constexpr int reduction_bytes(bool swap_ab, int splits) const {
    return (tile_m + (splits - 1) * ((tile_m + splits - 1) / splits)) * sum_row_bytes(swap_ab);
  }

  constexpr int buffers_offset() const { return stages * stage_bytes(); }
  constexpr int bias_offset() const { return buffers_offset() + store_buffers * kStoreBufferBytes; }
  constexpr int barriers_offset() const { return bias_offset() + kConsumerWarps * bias_bytes(); }
  constexpr int bytes() const {
    return barriers_offset() + (2 * stages + kConsumerWarps + 1) * kBarrierBytes;
  }
};

/// For hopper_wide.cu: the ring, the norm's weights, the inbox, the sums of squares and the
/// barriers.
struct WideProductLayout {
  int tile_m;
  int tile_n;
  int slabs;
  int stages;
  int splits;
  int weight_matrices;
  bool has_norm;
  int box_rows = kPanelRows;  ///< Those of a panel that are loaded.

  constexpr int weight_rows() const { return tile_n / kPanelRows * box_rows; }
  constexpr int slab_bytes() const { return (tile_m + weight_rows()) * kRowBytes; }
  constexpr int stage_bytes() const { return slabs * slab_bytes(); }
  constexpr int scale_bytes() const { return has_norm ? slabs * kRowBytes : 0; }

  /// The tile is finished in passes, in which each multiplying thread takes a run of four outputs.
  /// Pass p falls to the block of rank p % splits.
  constexpr int pass_tokens() const { return 4 * kWarpgroupThreads * weight_matrices / tile_n; }
  constexpr int own_passes() const { return (tile_m / pass_tokens() + splits - 1) / splits; }
  constexpr int pass_bytes() const { return weight_matrices * kWarpgroupThreads * 16; }

  /// Tensor cores read a whole panel, also of the ring's last slab.
  constexpr int scales_offset() const {
    return stages * stage_bytes() + (kPanelRows - box_rows) * kRowBytes;
  }
  constexpr int inbox_offset() const { return scales_offset() + stages * scale_bytes(); }
  constexpr int squares_offset() const {
    return inbox_offset() + (splits > 1 ? splits * own_passes() * pass_bytes() : 0);
  }
  constexpr int barriers_offset() const {
    return squares_offset() + (has_norm ? splits * tile_m * 4 : 0);
  }
  constexpr int bytes() const { return barriers_offset() + (3 * stages + 1) * kBarrierBytes; }
};

}  // namespace treadle::backend::cuda
