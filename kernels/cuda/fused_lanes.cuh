// Loading and storing one thread's channels at one position, for the fused kernel.
#pragma once

#include "cuda/common.cuh"

namespace unpool::cuda {

// V elements as they were loaded: as one vector, or else each in a word of its own. They are kept
// in plain words, because the compiler would give each element of a 16-bit vector its own register.
template <class T, int V, bool kVector>
struct LoadedLanes {
  static constexpr int kPerWord = kVector ? 4 / sizeof(T) : 1, kWords = V / kPerWord;
  unsigned words[kWords] = {};

  template <class Bits>
  __device__ static LoadedLanes of(const Bits& vector) {
    static_assert(sizeof vector == sizeof words);
    LoadedLanes lanes;
    const Bits copy = vector;
    memcpy(lanes.words, &copy, sizeof copy);
    return lanes;
  }

  __device__ Word<4 * kWords> as_word() const {
    Word<4 * kWords> word;
    memcpy(&word, words, sizeof word);
    return word;
  }

  // Loads the first `count` lanes, or as a vector all or none. The rest are zero.
  __device__ void load(const T* from, int64_t lane_step, int count) {
    *this = {};
    if constexpr (kVector) {
      if (count <= 0) return;
      const auto vector = __ldg(reinterpret_cast<const Word<4 * kWords>*>(from));
      memcpy(words, &vector, sizeof vector);
    } else {
#pragma unroll
      for (int i = 0; i < V; ++i, from += lane_step)
        if (i < count) words[i] = __ldg(reinterpret_cast<const Word<sizeof(T)>*>(from));
    }
  }

  // The bits of one lane.
  __device__ unsigned bits(int i) const {
    return Word<sizeof(T)>(words[i / kPerWord] >> i % kPerWord * 8 * sizeof(T));
  }

  __device__ float operator[](int i) const {
    return sizeof(T) == 4 ? __uint_as_float(bits(i)) : __half2float(__ushort_as_half(bits(i)));
  }

  // Takes the lanes of `values` whose code is `code`, and sets their bytes in `chosen`.
  __device__ void choose(const LoadedLanes& values, const LoadedLanes<uint8_t, V, kVector>& codes,
                         unsigned code, unsigned (&chosen)[V / 4]) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int lane = i * kPerWord;
      unsigned mask;
      if constexpr (kVector) {
        const unsigned equal = __vcmpeq4(codes.words[lane / 4], code * 0x01010101u);
        mask = __byte_perm(equal, 0, kPerWord == 1 ? 0x1111 * i : i % 2 ? 0x3322 : 0x1100);
        chosen[lane / 4] |= equal;
      } else {
        mask = codes.bits(lane) == code ? ~0u : 0;
        chosen[lane / 4] |= mask & 0xffu << lane % 4 * 8;
      }
      words[i] = (values.words[i] & mask) | (words[i] & ~mask);
    }
  }
};

// V floats in shared memory, aligned as a vector.
template <int V>
__device__ Vector<float, V> shared_vector(const float* first) {
  return *reinterpret_cast<const Vector<float, V>*>(first);
}

// Each keeps the compiler from computing its argument anew in every turn of a loop, as it would to
// save registers. The pointer is to global memory.
template <class T>
__device__ T* computed_once(T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

__device__ inline int computed_once(int number) {
  asm("" : "+r"(number));
  return number;
}

// This is one instruction if `element_bytes` is no constant. With one the compiler would take up to
// four.
template <class T>
__device__ const T* offset_by(const T* start, unsigned offset, unsigned element_bytes) {
  const T* sum;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(sum) : "r"(offset), "r"(element_bytes), "l"(start));
  return sum;
}

// Asks for the memory at this address to be brought into the L2 cache.
__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Stores the first `count` lanes. With kVector the caller knows that they are all or none, aligned.
template <bool kVector, class T, int V>
__device__ void store_lanes(T* to, int64_t lane_step, int count, const Vector<T, V>& lanes) {
  if (kVector || (lane_step == 1 && count == V && is_aligned(to, V * sizeof(T)))) {
    if (count > 0) store_vector(to, lanes);
  } else if (lane_step == 1 && count == V / 2 && is_aligned(to, V / 2 * sizeof(T))) {
    Vector<T, V / 2> half;
    memcpy(static_cast<void*>(&half), &lanes, sizeof half);
    store_vector(to, half);
  } else {
#pragma unroll
    for (int i = 0; i < V; ++i, to += lane_step)
      if (i < count) *to = lanes[i];
  }
}

}  // namespace unpool::cuda
