// Neighbouring elements that move in one access, or in two of 16 bytes.
#pragma once

#include "common.cuh"

namespace treadle::backend::cuda {

#define TREADLE_IF(condition, instruction) \
  "{\n.reg .pred wanted;\nsetp.ne.s32 wanted, " condition ", 0;\n@wanted " instruction ";\n}"

/// kCount elements as they lie in memory, at an address that is a multiple of their size or of 16.
/// It holds whole words, since the compiler splits the access to an array of narrower elements.
template <typename Element, int kCount>
struct Packed {
  static constexpr int kBytes = kCount * sizeof(Element);
  static constexpr int kWords = (kBytes + 3) / 4;

  uint32_t words[kWords];

  /// From element `index` of `base` on.
  static __device__ __forceinline__ Packed load(const void* base, int64_t index) {
    const void* address = static_cast<const Element*>(base) + index;
    Packed packed;
    if constexpr (kBytes >= 16) {
#pragma unroll
      for (int word = 0; word < kWords; word += 4) {
        const uint4 four = static_cast<const uint4*>(address)[word / 4];
        packed.words[word] = four.x;
        packed.words[word + 1] = four.y;
        packed.words[word + 2] = four.z;
        packed.words[word + 3] = four.w;
      }
    } else if constexpr (kBytes == 8) {
      const uint2 two = *static_cast<const uint2*>(address);
      packed.words[0] = two.x;
      packed.words[1] = two.y;
    } else if constexpr (kBytes == 4) {
      packed.words[0] = *static_cast<const uint32_t*>(address);
    } else if constexpr (kBytes == 2) {
      packed.words[0] = *static_cast<const uint16_t*>(address);
    } else {
      packed.words[0] = *static_cast<const uint8_t*>(address);
    }
    return packed;
  }

  __device__ __forceinline__ void store(void* base, int64_t index) const {
    void* address = static_cast<Element*>(base) + index;
    if constexpr (kBytes >= 16) {
#pragma unroll
      for (int word = 0; word < kWords; word += 4) {
        static_cast<uint4*>(address)[word / 4] = {words[word], words[word + 1], words[word + 2],
                                                  words[word + 3]};
      }
    } else if constexpr (kBytes == 8) {
      *static_cast<uint2*>(address) = {words[0], words[1]};
    } else if constexpr (kBytes == 4) {
      *static_cast<uint32_t*>(address) = words[0];
    } else if constexpr (kBytes == 2) {
      *static_cast<uint16_t*>(address) = static_cast<uint16_t>(words[0]);
    } else {
      *static_cast<uint8_t*>(address) = static_cast<uint8_t>(words[0]);
    }
  }

  /// For global memory, and 4, 8 or 16 bytes. Unlike an `if`, these never become a branch.
  __device__ __forceinline__ void load_if(bool condition, const void* base, int64_t index) {
    const void* address = static_cast<const Element*>(base) + index;
    if constexpr (kBytes == 16) {
      asm volatile(TREADLE_IF("%5", "ld.global.v4.b32 {%0, %1, %2, %3}, [%4]")
                   : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                   : "l"(address), "r"(int{condition}));
    } else if constexpr (kBytes == 8) {
      asm volatile(TREADLE_IF("%3", "ld.global.v2.b32 {%0, %1}, [%2]")
                   : "+r"(words[0]), "+r"(words[1])
                   : "l"(address), "r"(int{condition}));
    } else {
      static_assert(kBytes == 4);
      asm volatile(TREADLE_IF("%2", "ld.global.b32 %0, [%1]")
                   : "+r"(words[0])
                   : "l"(address), "r"(int{condition}));
    }
  }

  __device__ __forceinline__ void store_if(bool condition, void* base, int64_t index) const {
    void* address = static_cast<Element*>(base) + index;
    if constexpr (kBytes == 16) {
      asm volatile(TREADLE_IF("%0", "st.global.v4.b32 [%1], {%2, %3, %4, %5}")::"r"(int{condition}),
                   "l"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
    } else if constexpr (kBytes == 8) {
      asm volatile(TREADLE_IF("%0", "st.global.v2.b32 [%1], {%2, %3}")::"r"(int{condition}),
                   "l"(address), "r"(words[0]), "r"(words[1]));
    } else {
      static_assert(kBytes == 4);
      asm volatile(TREADLE_IF("%0", "st.global.b32 [%1], %2")::"r"(int{condition}), "l"(address),
                   "r"(words[0]));
    }
  }

  /// For floating types. `index` must be known when the kernel is compiled.
  __device__ __forceinline__ float operator[](int index) const {
    if constexpr (kSameType<Element, float>) {
      return __uint_as_float(words[index]);
    } else {
      const float2 pair = unpack_two<Element>(words[index / 2]);
      return index % 2 == 0 ? pair.x : pair.y;
    }
  }

  /// Rounds value_at(0), value_at(1)... to the floating type.
  template <typename ValueAt>
  static __device__ __forceinline__ Packed from(const ValueAt& value_at) {
    Packed packed;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if constexpr (kSameType<Element, float>) {
        packed.words[word] = __float_as_uint(value_at(word));
      } else if constexpr (kCount == 1) {
        packed.words[word] = from_float<Element>(value_at(0)).bits;
      } else {
        packed.words[word] = pack_two<Element>(value_at(2 * word), value_at(2 * word + 1));
      }
    }
    return packed;
  }

  /// Keeps the bits if the type is the same.
  template <typename Target>
  __device__ __forceinline__ Packed<Target, kCount> as() const {
    if constexpr (kSameType<Element, Target>) {
      return *this;
    } else {
      return Packed<Target, kCount>::from([&](int index) { return (*this)[index]; });
    }
  }
};

/// Starts a line on its way into L2. Every write goes through L2, so this cannot make a later read
/// stale, and may come before wait_for_previous_kernel().
template <typename Element>
__device__ __forceinline__ void prefetch_element(const void* base, int64_t index) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const Element*>(base) + index));
}

#undef TREADLE_IF

}  // namespace treadle::backend::cuda
