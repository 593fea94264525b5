// The running maxima of two lanes of 16-bit floats, in three instructions to a step.
//
// It is cheaper than PackedBest because it leaves the rare cases to its user: a result that is NaN
// does not say where the last NaN was, and a zero does not say which sign it had.
#pragma once

#include "cuda/common.cuh"

namespace unpool::cuda {

template <class T>
using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

template <class To, class From>
__device__ To with_bits_of(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// A value and its position as one int. The greatest key is that of the first maximum.
template <class T>
struct MaxKey {
  static constexpr int kMaxPosition = 0xffff;
  int bits;

  __device__ int position() const { return ~bits & kMaxPosition; }
  __device__ T value() const {
    return with_bits_of<T>(uint16_t(bits >> 16 ^ (bits < 0 ? 0x7fff : 0)));
  }
};

template <class T>
struct PairMaxima {
  Pair<T> value{T(-INFINITY), T(-INFINITY)};
  unsigned positions = 0;  // 16 bits for each lane

  // Positions must grow from one call to the next.
  __device__ void take(Pair<T> pair, unsigned their_positions) {
    const unsigned wins = __hgt2_mask(pair, value);
    positions = (their_positions & wins) | (positions & ~wins);
    value = __hmax2_nan(value, pair);
  }

  // The bits of each lane's MaxKey, with `offsets` added to the positions.
  __device__ int2 keys(unsigned offsets = 0) const {
    const Pair<T> zero{T(0.0f), T(0.0f)};
    // Both zeros become +0, and the negative numbers are put in the order of integers.
    const unsigned bits = with_bits_of<unsigned>(value);
    const unsigned ordered =
        (bits ^ (__hlt2_mask(value, zero) & 0x7fff7fff)) & __hneu2_mask(value, zero);
    const unsigned earliness = ~(positions + offsets);
    return {int(__byte_perm(earliness, ordered, 0x5410)),
            int(__byte_perm(earliness, ordered, 0x7632))};
  }
};

}  // namespace unpool::cuda
