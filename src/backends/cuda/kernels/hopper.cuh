// Hopper's data movement and synchronisation (sm_90a): transaction barriers, the tensor memory
// accelerator (TMA), clusters and warp specialisation. Shared memory is named by its 32-bit
// address. Tensor coordinates are given innermost first.
#pragma once

#include "common.cuh"

namespace treadle::backend::cuda {

// Transaction barriers: 8 bytes of shared memory each. A phase ends when all its arrivals and all
// its expected bytes have come.

__device__ __forceinline__ void barrier_init(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

/// Between initialising barriers and the block or cluster synchronisation that publishes them.
__device__ __forceinline__ void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void barrier_arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// Arrives, and adds `bytes` to what the phase waits for.
__device__ __forceinline__ void barrier_arrive_expect(unsigned barrier, unsigned bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

/// Arrives once this thread's earlier cp.async copies have landed. It counts as one of the arrivals
/// that the barrier was initialised with.
__device__ __forceinline__ void barrier_arrive_after_copies(unsigned barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/// Waits for the end of the phase of this parity. The first phase has parity 0; on a new barrier,
/// waiting for parity 1 returns at once.
__device__ __forceinline__ void barrier_wait(unsigned barrier, unsigned parity) {
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
      "again:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;\n"
      "}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

/// The same, for a phase that other blocks of the cluster complete with data.
__device__ __forceinline__ void barrier_wait_for_cluster(unsigned barrier, unsigned parity) {
  asm volatile(
      "{\n"
      ".reg .pred done;\n"
      "again:\n"
      "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;\n"
      "}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

/// A position in a ring of buffers, with the parity of its lap. A consumer waits on the stage's
/// "full" barrier with `parity`, a producer on its "empty" barrier with `parity ^ 1`.
template <int kStages>
struct RingPosition {
  unsigned stage = 0;
  unsigned parity = 0;

  __device__ __forceinline__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
  }
  __device__ __forceinline__ void advance(unsigned steps) {
    stage += steps;
    parity ^= (stage / kStages) & 1;
    stage %= kStages;
  }
};

// Named barriers: ids 1 to 15 (0 is __syncthreads). `threads` counts those that wait and those that
// only arrive, in whole warps.

__device__ __forceinline__ void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Warp roles.

/// True in one lane, the same each time, of a converged warp.
__device__ __forceinline__ bool elect_one() {
  unsigned elected;
  asm volatile(
      "{\n"
      ".reg .pred chosen;\n"
      "elect.sync _|chosen, 0xffffffff;\n"
      "selp.u32 %0, 1, 0, chosen;\n"
      "}"
      : "=r"(elected));
  return elected != 0;
}

/// Lane 0's value. The compiler then knows that it is the same across the warp, and keeps what is
/// derived from it, such as wgmma descriptors, in uniform registers.
__device__ __forceinline__ int warp_uniform(int value) {
  return __shfl_sync(kAllLanes, value, 0);
}

/// Set each thread's register count, a multiple of 8, for a whole warpgroup. The kernel needs
/// __launch_bounds__(threads, blocks), and each role must be one branch of a single if/else.
template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// TMA. `map` points to a tensor map in a __grid_constant__ parameter or in global memory. A box in
// shared memory starts at a multiple of 128 bytes; a 128-byte swizzle repeats every 1024.

/// L2 eviction policies, in the encoding that createpolicy gives for a fraction of 1.
enum class CacheHint : unsigned long long {
  normal = 0x1000000000000000ULL,
  evict_first = 0x12F0000000000000ULL,
  evict_last = 0x14F0000000000000ULL,
};

__device__ __forceinline__ void prefetch_tensor_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/// Orders this thread's ordinary accesses to shared memory with those of TMA and wgmma. Each writer
/// calls it before the barrier that hands the data over.
__device__ __forceinline__ void fence_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Expands to an instruction on a tensor of `kRank` axes, whose coordinates `at` are operands 0
// to 4.
#define TREADLE_TMA_OF_RANK(rank, coordinates, before, after, ...)                        \
  if constexpr (kRank == rank) {                                                          \
    asm volatile(before(#rank "d") coordinates after::"r"(at[0]), "r"(at[1]), "r"(at[2]), \
                 "r"(at[3]), "r"(at[4]), __VA_ARGS__                                      \
                 : "memory");                                                             \
  }
#define TREADLE_TMA(...)                                  \
  constexpr int kRank = sizeof...(Coordinates);           \
  static_assert(kRank >= 2 && kRank <= 5);                \
  const int at[5] = {static_cast<int>(coordinates)...};   \
  TREADLE_TMA_OF_RANK(2, "{%0, %1}", __VA_ARGS__)         \
  TREADLE_TMA_OF_RANK(3, "{%0, %1, %2}", __VA_ARGS__)     \
  TREADLE_TMA_OF_RANK(4, "{%0, %1, %2, %3}", __VA_ARGS__) \
  TREADLE_TMA_OF_RANK(5, "{%0, %1, %2, %3, %4}", __VA_ARGS__)

#define TREADLE_TMA_LOAD(rank) \
  "cp.async.bulk.tensor." rank \
  ".shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%5], [%6, "
#define TREADLE_TMA_MULTICAST(rank)                                                               \
  "cp.async.bulk.tensor." rank                                                                    \
  ".shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint [%5], " \
  "[%6, "
#define TREADLE_TMA_PREFETCH(rank) "cp.async.bulk.prefetch.tensor." rank ".L2.global [%5, "
#define TREADLE_TMA_STORE(rank) "cp.async.bulk.tensor." rank ".global.shared::cta.bulk_group [%5, "

/// Loads a box, with zeros outside the tensor. The whole box's bytes count on `barrier`.
template <typename... Coordinates>
__device__ __forceinline__ void tma_load(unsigned target, const void* map, unsigned barrier,
                                         CacheHint hint, Coordinates... coordinates) {
  TREADLE_TMA(TREADLE_TMA_LOAD, "], [%7], %8;", "r"(target), "l"(map), "r"(barrier),
              "l"(static_cast<unsigned long long>(hint)))
}

/// Loads a box into each block of the cluster whose rank's bit is set in `blocks`: at the same
/// address, and counting on the barrier at the same address, in each.
template <typename... Coordinates>
__device__ __forceinline__ void tma_load_multicast(unsigned target, const void* map,
                                                   unsigned barrier, unsigned short blocks,
                                                   CacheHint hint, Coordinates... coordinates) {
  TREADLE_TMA(TREADLE_TMA_MULTICAST, "], [%7], %8, %9;", "r"(target), "l"(map), "r"(barrier),
              "h"(blocks), "l"(static_cast<unsigned long long>(hint)))
}

/// Brings a box into L2.
template <typename... Coordinates>
__device__ __forceinline__ void tma_prefetch(const void* map, Coordinates... coordinates) {
  TREADLE_TMA(TREADLE_TMA_PREFETCH, "];", "l"(map))
}

/// Stores the part of a box that lies inside the tensor.
template <typename... Coordinates>
__device__ __forceinline__ void tma_store(const void* map, unsigned source,
                                          Coordinates... coordinates) {
  TREADLE_TMA(TREADLE_TMA_STORE, "], [%6];", "l"(map), "r"(source));
}

#undef TREADLE_TMA_OF_RANK
#undef TREADLE_TMA
#undef TREADLE_TMA_LOAD
#undef TREADLE_TMA_MULTICAST
#undef TREADLE_TMA_PREFETCH
#undef TREADLE_TMA_STORE

// TMA without a map, for contiguous bytes. Addresses and sizes are multiples of 16.

__device__ __forceinline__ void bulk_load(unsigned target, const void* source, unsigned bytes,
                                          unsigned barrier, CacheHint hint = CacheHint::normal) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1], %2, [%3], %4;" ::"r"(target),
      "l"(source), "r"(bytes), "r"(barrier), "l"(static_cast<unsigned long long>(hint))
      : "memory");
}

__device__ __forceinline__ void bulk_load_multicast(unsigned target, const void* source,
                                                    unsigned bytes, unsigned barrier,
                                                    unsigned short blocks) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1], %2, [%3], %4;" ::"r"(target),
      "l"(source), "r"(bytes), "r"(barrier), "h"(blocks)
      : "memory");
}

__device__ __forceinline__ void bulk_store(void* target, unsigned source, unsigned bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target),
               "r"(source), "r"(bytes)
               : "memory");
}

/// Closes a group of this thread's TMA stores.
__device__ __forceinline__ void tma_store_commit() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/// Waits until at most kPending groups still have shared memory to read. A block must not exit, or
/// reuse that memory, before then.
template <int kPending>
__device__ __forceinline__ void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

/// The inverse of load_matrices: lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed = false>
__device__ __forceinline__ void store_matrices(unsigned address, const unsigned (&matrices)[4]) {
  if constexpr (kTransposed) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
        "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
        : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
                 : "memory");
  }
}

// Clusters. A block's shared memory may be reached only after a cluster synchronisation has shown
// that it runs, and it must not exit while others may still reach it.

/// Every thread of the cluster that has not exited arrives, and then waits.
__device__ __forceinline__ void cluster_arrive() {
  asm volatile("barrier.cluster.arrive.release;" ::: "memory");
}

/// An arrival that publishes nothing but what fence_barrier_init() has ordered. It is much cheaper.
__device__ __forceinline__ void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void cluster_wait() {
  asm volatile("barrier.cluster.wait.acquire;" ::: "memory");
}

/// Both of those for a whole warp, which need not have converged.
__device__ __forceinline__ void meet_cluster() {
  __syncwarp();
  cluster_arrive_relaxed();
  cluster_wait();
}

/// Where `address` of this block's shared memory lies in block `rank`, for the functions below.
__device__ __forceinline__ unsigned remote_address(unsigned address, unsigned rank) {
  unsigned remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

/// Frees a buffer for another block's producer. It does not publish this thread's writes.
__device__ __forceinline__ void barrier_arrive_remote(unsigned remote_barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote_barrier) : "memory");
}

__device__ __forceinline__ void store_remote(unsigned remote, float value) {
  asm volatile("st.shared::cluster.f32 [%0], %1;" ::"r"(remote), "f"(value) : "memory");
}

__device__ __forceinline__ void store_remote(unsigned remote, float4 value) {
  asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(remote), "f"(value.x),
               "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}

/// Stores whose bytes count on a barrier of the receiving block, which so needs no cluster
/// synchronisation to read them.
__device__ __forceinline__ void send_remote(unsigned remote, float value, unsigned remote_barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
          remote),
      "f"(value), "r"(remote_barrier)
      : "memory");
}

__device__ __forceinline__ void send_remote(unsigned remote, float4 value,
                                            unsigned remote_barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(remote),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(remote_barrier)
      : "memory");
}

/// Copies from this block's shared memory, in multiples of 16 bytes, which count on a barrier of
/// the receiving block. This block must outlive the copy.
__device__ __forceinline__ void copy_to_remote(unsigned remote, unsigned source, unsigned bytes,
                                               unsigned remote_barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(remote),
      "r"(source), "r"(bytes), "r"(remote_barrier)
      : "memory");
}

}  // namespace treadle::backend::cuda
