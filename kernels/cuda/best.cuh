// The running maximum of each lane, and its tag: a number that grows with the tap's place in the
// window. The first maximum wins, or else the last NaN.
#pragma once

#include <climits>
#include <limits>

#include "cuda/common.cuh"

namespace unpool::cuda {

template <class T>
__device__ T lowest() {
  if constexpr (std::is_integral_v<T>) return std::numeric_limits<T>::lowest();
  return T(-INFINITY);
}

template <class T, int G>
struct Best {
  static constexpr int kMaxTag = INT_MAX;
  Vector<T, G> value;
  Vector<int, G> tag;

  __device__ static Best before(int first_tag) {
    Best best;
#pragma unroll
    for (int i = 0; i < G; ++i) best.value[i] = lowest<T>(), best.tag[i] = first_tag;
    return best;
  }

  __device__ void offer(const Vector<T, G>& later, int later_tag) {
#pragma unroll
    for (int i = 0; i < G; ++i)
      if (later[i] > value[i] || !(later[i] == later[i])) value[i] = later[i], tag[i] = later_tag;
  }

  // The taps of `other` may come before or after these.
  __device__ void merge(const Best& other) {
#pragma unroll
    for (int i = 0; i < G; ++i) {
      bool is_later = other.tag[i] > tag[i];
      T first = is_later ? value[i] : other.value[i], second = is_later ? other.value[i] : value[i];
      if ((second > first || !(second == second)) == is_later)
        value[i] = other.value[i], tag[i] = other.tag[i];
    }
  }

  __device__ Best unpacked() const { return *this; }
};

// The same for 16-bit floats, two lanes to an instruction.
template <class T, int G>
struct PackedBest {
  static constexpr int kMaxTag = 0xffff;
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  unsigned value[G / 2], tag[G / 2];

  __device__ static PackedBest before(int first_tag) {
    PackedBest best;
    auto start = Best<T, G>::before(first_tag);
    memcpy(best.value, &start.value, sizeof value);
#pragma unroll
    for (int i = 0; i < G / 2; ++i) best.tag[i] = first_tag * 0x10001u;
    return best;
  }

  __device__ void offer(const Vector<T, G>& later, int later_tag) {
#pragma unroll
    for (int i = 0; i < G / 2; ++i) {
      Pair pair{later[2 * i], later[2 * i + 1]}, best;
      unsigned bits;
      memcpy(&bits, &pair, 4);
      memcpy(static_cast<void*>(&best), &value[i], 4);
      unsigned wins = __hgt2_mask(pair, best) | __hneu2_mask(pair, pair);
      value[i] = (bits & wins) | (value[i] & ~wins);
      tag[i] = (later_tag * 0x10001u & wins) | (tag[i] & ~wins);
    }
  }

  __device__ Best<T, G> unpacked() const {
    Best<T, G> best;
    memcpy(static_cast<void*>(&best.value), value, sizeof value);
#pragma unroll
    for (int i = 0; i < G; ++i) best.tag[i] = i % 2 ? tag[i / 2] >> 16 : tag[i / 2] & 0xffff;
    return best;
  }
};

template <class T, int G>
using Running =
    std::conditional_t<kIsTuned<T> && sizeof(T) == 2 && G % 2 == 0, PackedBest<T, G>, Best<T, G>>;

}  // namespace unpool::cuda
