// The running maximum of each lane, and its tag: a number that grows with the tap's place in the
// window. The first maximum wins, or else the last NaN.
#pragma once

#include <climits>
#include <limits>

#include "cuda/common.cuh"

namespace unpool::cuda {

template <class T, int G>
__device__ Vector<T, G> lowest() {
  Vector<T, G> values;
#pragma unroll
  for (int i = 0; i < G; ++i) {
    if constexpr (std::is_integral_v<T>)
      values[i] = std::numeric_limits<T>::lowest();
    else
      values[i] = T(-INFINITY);
  }
  return values;
}

template <class T, int G>
struct Best {
  static constexpr int kMaxTag = INT_MAX;
  Vector<T, G> value;
  Vector<int, G> tag;

  __device__ static Best of(const Vector<T, G>& values, int their_tag) {
    return Best{values, {}}.shifted(their_tag);
  }

  __device__ void follow_with(const Best& later) {
#pragma unroll
    for (int i = 0; i < G; ++i)
      if (later.value[i] > value[i] || !(later.value[i] == later.value[i]))
        value[i] = later.value[i], tag[i] = later.tag[i];
  }

  __device__ Best shifted(unsigned by) const {
    Best best = *this;
#pragma unroll
    for (int i = 0; i < G; ++i) best.tag[i] += by;
    return best;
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

  __device__ static PackedBest of(const Vector<T, G>& values, int their_tag) {
    PackedBest best{};
#pragma unroll
    for (int i = 0; i < G / 2; ++i) {
      Pair pair{values[2 * i], values[2 * i + 1]};
      memcpy(&best.value[i], &pair, 4);
    }
    return best.shifted(their_tag);
  }

  __device__ void follow_with(const PackedBest& later) {
#pragma unroll
    for (int i = 0; i < G / 2; ++i) {
      Pair pair, best;
      memcpy(static_cast<void*>(&pair), &later.value[i], 4);
      memcpy(static_cast<void*>(&best), &value[i], 4);
      unsigned wins = __hgt2_mask(pair, best) | __hneu2_mask(pair, pair);
      value[i] = (later.value[i] & wins) | (value[i] & ~wins);
      tag[i] = (later.tag[i] & wins) | (tag[i] & ~wins);
    }
  }

  __device__ PackedBest shifted(unsigned by) const {
    PackedBest best = *this;
#pragma unroll
    for (int i = 0; i < G / 2; ++i) best.tag[i] += by * 0x10001u;
    return best;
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
