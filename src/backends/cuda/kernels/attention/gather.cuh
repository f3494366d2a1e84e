// Copies rows of q, k or v into shared memory with cp.async, wherever each row lies.
//
// A warp copies four rows at a time: eight lanes take 128 bytes of each.
#pragma once

#include "attention/sequence.cuh"
#include "e4m3.cuh"
#include "mma.cuh"

namespace treadle::backend::cuda {

/// A lane's place among rows in shared memory that are cut into lines of 128 bytes, with chunk c of
/// row r stored at c ^ (r % 8). That puts the same chunk of eight consecutive rows in different
/// banks.
template <int kLineStride>
class SwizzledCursor {
 public:
  /// `rows` is the address of row 0, and `chunk` is below 8.
  __device__ __forceinline__ SwizzledCursor(unsigned rows, unsigned row, unsigned chunk)
      : address_(rows + row * 128 + (chunk ^ row % 8) * 16) {}

  /// Where this lane puts its part of a warp's copies, which start at `first_row`.
  static __device__ __forceinline__ SwizzledCursor for_copies(unsigned rows, unsigned first_row) {
    return {rows, first_row + lane_index() / 8, threadIdx.x % 8};
  }

  /// The address some rows (a multiple of 4) and chunks on. Adding `chunks` to the cursor's own
  /// must not carry. With constants this is at most one instruction.
  __device__ __forceinline__ unsigned operator()(unsigned rows, unsigned chunks) const {
    return (address_ ^ (chunks % 8 ^ rows % 8) * 16) + rows * 128 + chunks / 8 * kLineStride;
  }

 private:
  unsigned address_;
};

/// Whether rows move by cp.async, and not an element at a time.
template <typename Row>
constexpr bool kCopiesChunks =
    Config::kAligned && kSameType<typename Row::Source, typename Row::Shared>;

template <typename Shared, typename Source>
__device__ __forceinline__ Shared widened(Source element) {
  if constexpr (kSameType<Shared, Source>) {
    return element;
  } else if constexpr (kSameType<Source, uint8_t>) {
    return e4m3_to_float(element);
  } else {
    return to_float(element);
  }
}

/// A chunk from `source`, of which only `count` elements are read, and the rest are zeros.
template <typename Row>
__device__ __forceinline__ void copy_chunk(unsigned target, const typename Row::Source* source,
                                           int count) {
  if constexpr (kCopiesChunks<Row>) {
    // This form takes half the instructions of copy_async()'s, which has a size. L2 fetches whole
    // lines only for rows that are made of them: the rest of a line is another block's.
#define TREADLE_COPY_CHUNK(fetched)                                                        \
  asm volatile(                                                                            \
      "{\n.reg .pred zeros;\nsetp.le.s32 zeros, %2, 0;\n"                                  \
      "cp.async.cg.shared.global.L2::" fetched " [%0], [%1], 16, zeros;\n}" ::"r"(target), \
      "l"(source), "r"(count)                                                              \
      : "memory")
    if constexpr (Row::kDim * sizeof(*source) % kLineBytes == 0) {
      TREADLE_COPY_CHUNK("128B");
    } else {
      TREADLE_COPY_CHUNK("64B");
    }
#undef TREADLE_COPY_CHUNK
  } else {
    union {
      typename Row::Shared elements[Row::kChunkElements];
      uint4 words;
    } chunk = {};
#pragma unroll
    for (int i = 0; i < Row::kChunkElements; ++i) {
      if (i < count) {
        chunk.elements[i] = widened<typename Row::Shared>(source[i]);
      }
    }
    *static_cast<uint4*>(__cvta_shared_to_generic(target)) = chunk.words;
  }
}

/// This lane's part of the row that is `row` on from `place`: from `source` if the row exists, or
/// else zeros.
template <typename Row, typename Place>
__device__ __forceinline__ void copy_row(unsigned row, const typename Row::Source* source,
                                         bool exists, const Place& place) {
  constexpr int kUnrolled = kCopiesChunks<Row> ? Row::kChunks : 1;
#pragma unroll kUnrolled
  for (unsigned first = 0; first < Row::kChunks; first += 8) {
    const unsigned chunk = first + threadIdx.x % 8;
    const int column = chunk * Row::kChunkElements;
    if (chunk < Row::kChunks) {
      copy_chunk<Row>(place(row, first), source + column, exists ? Row::kDim - column : 0);
    }
  }
}

/// kRows rows, up to 32. Lane r names row r, or gives null for zeros.
template <typename Row, int kRows, typename Place>
__device__ __forceinline__ void gather_rows(const typename Row::Source* my_row,
                                            const Place& place) {
  constexpr int kUnrolled = kCopiesChunks<Row> ? 4 : 1;
#pragma unroll kUnrolled
  for (unsigned first = 0; first < kRows; first += 4) {
    const auto* source = reinterpret_cast<const typename Row::Source*>(__shfl_sync(
        kAllLanes, reinterpret_cast<unsigned long long>(my_row), first + lane_index() / 8));
    copy_row<Row>(first, source, source != nullptr, place);
  }
}

/// The id of the page that holds `key`, unchecked; 0 for a key that is not wanted.
template <bool kEarly = false>
__device__ __forceinline__ int load_page_id(const AttentionProblem& problem, int sequence,
                                            KeyRange wanted, int key) {
  if (!Config::kPaged || key < wanted.begin || key >= wanted.end) {
    return 0;
  }
  return load_index<kEarly>(problem.page_table + sequence * problem.page_table_stride +
                            key / problem.page_size);
}

/// The page ids of kKeys keys that one warp copies. Loading them is a step of its own, so that it
/// can be started a block early.
///
/// The keys are taken in runs. With kWholeRuns a run never crosses a page, so it has one id and
/// evenly spaced rows; otherwise each lane looks after one key of the run.
template <int kKeys>
struct PageIds {
  static constexpr int kLongestRun = Config::kWholeRuns ? 16 : kWarpSize;
  static constexpr int kRunKeys = (kKeys | kLongestRun) & -(kKeys | kLongestRun);
  static constexpr int kRuns = kKeys / kRunKeys;
  static_assert(kRunKeys % 4 == 0);
  int ids[kRuns];

  /// The id for the run that starts at `first_key`, a multiple of its length.
  static __device__ __forceinline__ int load_one(const AttentionProblem& problem, int sequence,
                                                 KeyRange wanted, int first_key) {
    return Config::kWholeRuns
               ? load_page_id(problem, sequence, {wanted.begin - kRunKeys + 1, wanted.end},
                              first_key)
               : load_page_id(problem, sequence, wanted, first_key + lane_index() % kRunKeys);
  }

  __device__ __forceinline__ void load(const AttentionProblem& problem, int sequence,
                                       KeyRange wanted, int first_key) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      ids[run] = load_one(problem, sequence, wanted, first_key + run * kRunKeys);
    }
  }
};

/// The keys, or the values, of one sequence and K/V head.
template <typename Row>
class KvRows {
 public:
  __device__ __forceinline__ KvRows(const AttentionProblem& problem, const Sequence& sequence,
                                    int kv_head, KeyRange wanted)
      : page_size_(problem.page_size), wanted_(wanted) {
    HeadsView view = Row::kIsValues ? problem.kv.v : problem.kv.k;
    pages_ = problem.kv.pages;
    if constexpr (Config::kPoolList) {
      const KvSource& pool = problem.pools[sequence.pool];
      view = Row::kIsValues ? pool.v : pool.k;
      pages_ = pool.pages;
    }
    first_ = row_address<const KvElement>(view, Config::kPaged ? 0 : sequence.index,
                                          sequence.kv_start, kv_head);
    page_stride_ = view.outer_stride;
    token_stride_ = view.token_stride;
  }

  /// Null for a key that is not wanted, and for a bad page, which also sets `poisoned`.
  __device__ __forceinline__ const KvElement* locate(int key, int page_id, bool& poisoned) const {
    const bool is_wanted = key >= wanted_.begin && key < wanted_.end;
    poisoned |= is_wanted && is_bad(page_id);
    return is_wanted && !is_bad(page_id) ? address(key, page_id) : nullptr;
  }

  /// Copies the keys from `first_key` on, with zeros for those that locate() would not find.
  template <int kKeys, typename Place>
  __device__ __forceinline__ void copy(int first_key, const PageIds<kKeys>& pages, bool& poisoned,
                                       const Place& place) const {
    constexpr int kRunKeys = PageIds<kKeys>::kRunKeys;
#pragma unroll
    for (int run = 0; run < PageIds<kKeys>::kRuns; ++run) {
      const auto place_in_run = [&](unsigned row, unsigned chunk) {
        return place(run * kRunKeys + row, chunk);
      };
      const int key = first_key + run * kRunKeys;
      if constexpr (Config::kWholeRuns) {
        copy_run<kRunKeys>(key, pages.ids[run], poisoned, place_in_run);
      } else {
        gather_rows<Row, kRunKeys>(locate(key + lane_index() % kRunKeys, pages.ids[run], poisoned),
                                   place_in_run);
      }
    }
  }

  /// Asks L2 for the same keys.
  template <int kKeys>
  __device__ __forceinline__ void prefetch(int first_key, const PageIds<kKeys>& pages) const {
    constexpr int kRunKeys = PageIds<kKeys>::kRunKeys;
    constexpr int kLineElements = kLineBytes / sizeof(KvElement);
#pragma unroll
    for (int run = 0; run < PageIds<kKeys>::kRuns; ++run) {
      bool poisoned = false;
      const KvElement* const row =
          locate(first_key + run * kRunKeys + lane_index() % kRunKeys, pages.ids[run], poisoned);
      for (int column = lane_index() / kRunKeys * kLineElements;
           row != nullptr && column < Row::kDim; column += kWarpSize / kRunKeys * kLineElements) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(row + column));
      }
    }
  }

 private:
  __device__ __forceinline__ bool is_bad(int page_id) const {
    return Config::kPaged && static_cast<unsigned>(page_id) >= pages_;
  }

  __device__ __forceinline__ const KvElement* address(int key, int page_id) const {
    return Config::kPaged ? first_ + page_id * page_stride_ + key % page_size_ * token_stride_
                          : first_ + key * token_stride_;
  }

  template <int kRunKeys, typename Place>
  __device__ __forceinline__ void copy_run(int first_key, int page_id, bool& poisoned,
                                           const Place& place) const {
    poisoned |= is_bad(page_id) && first_key < wanted_.end && first_key + kRunKeys > wanted_.begin;
    const int my_key = first_key + lane_index() / 8;
    const int begin = wanted_.begin - my_key;
    const int end = is_bad(page_id) ? 0 : wanted_.end - my_key;
    const KvElement* source = address(my_key, page_id);
    constexpr int kUnrolled = kCopiesChunks<Row> ? kRunKeys : 1;
#pragma unroll kUnrolled
    for (int ahead = 0; ahead < kRunKeys; ahead += 4, source += 4 * token_stride_) {
      copy_row<Row>(ahead, source, ahead < end && (!Config::kLeftWindow || ahead >= begin), place);
    }
  }

  const KvElement* first_;
  int64_t page_stride_;
  int64_t token_stride_;
  Divisor page_size_;
  unsigned pages_;
  KeyRange wanted_;
};

}  // namespace treadle::backend::cuda
