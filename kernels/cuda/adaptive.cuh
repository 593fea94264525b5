// What the kernels for adaptive windows share.
#pragma once

#include <climits>

#include "core/window.h"
#include "cuda/common.cuh"

namespace unpool::cuda {

// The spans of `Window`, from multiplications in place of divisions where they fit 31 bits.
struct AdaptiveAxis {
  Divisor size, count;
  bool is_short;

  AdaptiveAxis() = default;
  AdaptiveAxis(int size, int count)
      : size(size), count(count), is_short((size + int64_t{1}) * (count + 1) <= INT_MAX) {}

  // The positions of window j.
  __device__ Span taps(int j) const { return scaled(j, size, count); }
  // The windows that hold position i.
  __device__ Span holding(int i) const { return scaled(i, count, size); }

 private:
  __device__ Span scaled(int j, const Divisor& times, const Divisor& over) const {
    if (!is_short) return Window{int(times.value), int(over.value), 0, 0, 0, 1}.taps(j);
    const unsigned product = j * times.value;
    return {int(over.divide(product)), int(over.divide(product + times.value + over.value - 1))};
  }
};

inline Axes<AdaptiveAxis> adaptive_axes(const Axes<int>& size, const Axes<int>& count) {
  return {{{size[0], count[0]}, {size[1], count[1]}, {size[2], count[2]}}};
}

enum class Reduction { kMaximum, kMean };

// Adaptive pools of 16-bit floats, channels first, that read whole vectors whatever the width of a
// row. Each returns false, and launches nothing, if the job does not suit it.
bool try_pool_planes(const Job& job, Reduction reduction, const Device& device);
bool try_pool_columns(const Job& job, Reduction reduction, const Device& device);
// Likewise for the average's gradient, which writes whole vectors.
bool try_spread_rows(const Job& job, const Device& device);

inline bool has_half_planes(const Job& job) {
  return job.inner == 1 && (job.dtype == UNPOOL_FLOAT16 || job.dtype == UNPOOL_BFLOAT16);
}

}  // namespace unpool::cuda
