// The Hopper attention kernel's shared memory: what its roles hand to one another, and the barriers
// by which they do.
#pragma once

#include "attention/hopper_splits.cuh"
#include "attention/runs.cuh"
#include "wgmma.cuh"

namespace treadle::backend::cuda {

constexpr int kMathWarpgroups = Config::kMathWarpgroups;
constexpr int kKeys = Config::kKeys;
constexpr int kWarpgroupThreads = 4 * kWarpSize;
constexpr int kMathWarps = 4 * kMathWarpgroups;
constexpr int kTileRows = 64 * kMathWarpgroups;
/// TileShape's sizes again, as constants: they spare the math warps their divisions.
constexpr int kTileHeads = Config::kTileHeads;
constexpr int kTileTokens = kTileRows / kTileHeads;

constexpr bool kWraps = Config::kDescends && Config::kAlibiAhead;
constexpr bool kStagedBias = kMaskForm == MaskForm::staged;
constexpr bool kSeededBias = kBiasForm == BiasForm::seeds;
constexpr HopperLayout kLayout{.row_bytes = kRowBytes,
                               .query_rows = kTileRows,
                               .keys = kKeys,
                               .stages = Config::kStages,
                               .query_stages = Config::kQueryStages,
                               .staged_output = Config::kStagedOutput,
                               .bias_element_bytes = kStagedBias ? int{sizeof(MaskElement)} : 0};

/// Of the loader warpgroup's four warps, even ones load keys and odd ones values. With TMA one of
/// each is enough, and the other two are free to rotate queries. Rotating keys too takes a second
/// warpgroup.
constexpr int kWarpsPerOperand = Config::kGather ? 2 : 1;
constexpr int kLoaderWarps = Config::kRotateKeys ? 8 : 4;
constexpr int kRotatingWarps = Config::kRotateQueries ? kLoaderWarps / 2 : 0;
static_assert(!(Config::kGather && Config::kRotateQueries));
static_assert(Config::kRotateQueries || !Config::kRotateKeys);
static_assert(!((Config::kSplit || Config::kDescends) && Config::kRotateKeys));

/// A tile, as the scheduling warp announces it.
struct TileNotice {
  Tile tile;
  Split split;    ///< With kPrefixWorks: the work's first slot, and its splits.
  int first_key;  ///< Of the block that goes first: a multiple of kKeys.
  int blocks;     ///< At least 1, even with no keys; 0 announces the end.
  int poisoned;   ///< A loader sets it on meeting a bad page, before it hands over that block.
  /// With kRotateKeys, so that keys are rotated only once, consecutive tiles of one head form a
  /// span: the first brings all the keys and values into the rings, and the last frees them.
  bool begins_span;
  bool ends_span;

  /// Under ALiBi scores fall with distance. So with kDescends the blocks go from the diagonal down,
  /// which lets the softmax keep its first reference. With kWraps the later ones follow, from the
  /// last down.
  static __device__ __forceinline__ int first_key_of(const Tile& tile) {
    const Sequence& sequence = tile.sequence;
    const int diagonal = tile.first_token + kTileTokens - 1 + sequence.kv_len - sequence.q_len;
    const int last = kWraps ? min(diagonal, tile.keys.end - 1) : tile.keys.end - 1;
    return (Config::kDescends ? max(last, tile.keys.begin) : tile.keys.begin) / kKeys * kKeys;
  }

  /// The first key of the next block.
  __device__ __forceinline__ int key_after(int key) const {
    if (kWraps && key <= tile.keys.begin) {
      return (tile.keys.end - 1) / kKeys * kKeys;
    }
    return Config::kDescends ? key - kKeys : key + kKeys;
  }

  __device__ __forceinline__ bool loads_keys() const { return !Config::kRotateKeys || begins_span; }
  __device__ __forceinline__ bool frees_keys() const { return !Config::kRotateKeys || ends_span; }
};

/// A ring of kStages buffers of kRows rows. A loader waits for `empty` and completes `landed`; if
/// the rows are to be rotated, the rotating warps wait for that and complete `rotated`.
template <typename Row, int kRows, int kStageCount, bool kRotated>
struct alignas(1024) RowRing {
  static constexpr int kStages = kStageCount;
  static constexpr int kPanels = Row::kPanels;
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  using Position = RingPosition<kStages>;
  uint8_t bytes[kStages][kPanels * kPanelBytes];

  __device__ __forceinline__ unsigned buffer(Position at) const {
    return __cvta_generic_to_shared(bytes) + at.stage * kPanels * kPanelBytes;
  }
  /// Where 16 bytes of a row lie in a buffer.
  static __device__ __forceinline__ unsigned offset(unsigned row, unsigned chunk) {
    return chunk / 8 * kPanelBytes + swizzled_offset(row, chunk % 8);
  }

  struct Barriers {
    uint64_t words[3][kStages];

    __device__ __forceinline__ unsigned empty(Position at) const { return address(0, at.stage); }
    __device__ __forceinline__ unsigned landed(Position at) const { return address(1, at.stage); }
    __device__ __forceinline__ unsigned rotated(Position at) const { return address(2, at.stage); }
    __device__ __forceinline__ unsigned ready(Position at) const {
      return kRotated ? rotated(at) : landed(at);
    }

    __device__ __forceinline__ void initialize(int readers, int writers) const {
      for (int stage = 0; stage < kStages; ++stage) {
        barrier_init(address(0, stage), readers);
        barrier_init(address(1, stage), writers);
        if constexpr (kRotated) {
          barrier_init(address(2, stage), kRotatingWarps);
        }
      }
    }
    __device__ __forceinline__ unsigned address(int kind, int stage) const {
      return __cvta_generic_to_shared(words) + (kind * kStages + stage) * sizeof(uint64_t);
    }
  };
};

using QueryRing = RowRing<QueryRow, kTileRows, Config::kQueryStages, Config::kRotateQueries>;
using KeyRing = RowRing<KeyRow, kKeys, Config::kStages, Config::kRotateKeys>;
using ValueRing = RowRing<ValueRow, kKeys, Config::kStages, false>;

struct Shared {
  /// A notice goes out with its queries, once their buffer is empty. The math warps have then begun
  /// the tile kQueryStages before it, and still need the notice of the one before that.
  static constexpr unsigned kNotices = 8;
  static_assert(kNotices >= Config::kQueryStages + 2);

  QueryRing queries;
  KeyRing keys;
  ValueRing values;
  /// Each math warp's additive mask, and then its finished rows on their way out by TMA. An array
  /// cannot be empty, hence the spare bytes.
  uint8_t bias_and_staging[kLayout.bias_bytes() + kLayout.staging_bytes() + 8];
  uint64_t bias_barriers[kStagedBias ? kMathWarps : 1];
  QueryRing::Barriers query_barriers;
  KeyRing::Barriers key_barriers;
  ValueRing::Barriers value_barriers;
  TileNotice notices[kNotices];

  __device__ __forceinline__ unsigned bias() const {
    return __cvta_generic_to_shared(bias_and_staging);
  }
  __device__ __forceinline__ unsigned staging() const { return bias() + kLayout.bias_bytes(); }

  /// One thread calls it.
  __device__ __forceinline__ void initialize() const {
    // The other loader warps follow the notices, so they too must let go of each query stage.
    query_barriers.initialize(kMathWarps + 2 * kWarpsPerOperand - 1, 1);
    constexpr int kWriters = Config::kGather ? kWarpsPerOperand * kWarpSize : 1;
    key_barriers.initialize(kMathWarps, kWriters);
    value_barriers.initialize(kMathWarps, kWriters);
    if constexpr (kStagedBias) {
      for (const uint64_t& barrier : bias_barriers) {
        barrier_init(__cvta_generic_to_shared(&barrier), 1);
      }
    }
    fence_barrier_init();
  }
};
static_assert(sizeof(Shared) <= kLayout.bytes());

}  // namespace treadle::backend::cuda
