// What a kernel is given: pointers and sizes, already checked.
#pragma once

#include <cstdint>

#include "core/stage.h"
#include "unpool.h"

namespace unpool {

constexpr bool kHasCuda = UNPOOL_CUDA;

// No tensor of a Job is larger, so kernels count in 32 bits. Larger tensors become several Jobs.
constexpr int64_t kMaxElements = 2'000'000'000;

constexpr int element_size(int dtype) {
  switch (dtype) {
    case UNPOOL_UINT8:
    case UNPOOL_INT8: return 1;
    case UNPOOL_INT16:
    case UNPOOL_FLOAT16:
    case UNPOOL_BFLOAT16: return 2;
    case UNPOOL_INT32:
    case UNPOOL_FLOAT32: return 4;
    default: return 8;
  }
}

template <class T>
UNPOOL_SHARED constexpr T ceil_div(T n, T d) {
  return n / d + (n % d > 0);
}

// One thing for each of depth, height and width. 1D and 2D operators have leading axes of size 1.
template <class T>
struct Axes {
  T axis[3];
  UNPOOL_SHARED T& operator[](int i) { return axis[i]; }
  UNPOOL_SHARED const T& operator[](int i) const { return axis[i]; }
};

UNPOOL_SHARED int volume(const Axes<int>& size) { return size[0] * size[1] * size[2]; }

// Reads x [outer, in..., inner] and writes all of y [outer, out..., inner]. Neither is empty.
struct Job {
  int dtype, outer, inner;
  Axes<int> in, out;
  const void* x;
  void* y;
  // One per element of the pooled tensor, or null: int64 indices, or uint8 codes if `compact`.
  // A code numbers the taps of the unclipped window in row-major order.
  void* indices;
  bool compact;
  bool planar_indices;  // they are stored [outer, inner, spatial...]; only set where inner > 1
  // Applied to x as it is read, and rounded to its type. The channel is the inner index, or with
  // `planes_per_sample` the outer index modulo that number.
  Stage stage;
  int planes_per_sample;

  int x_count() const { return outer * volume(in) * inner; }
  int y_count() const { return outer * volume(out) * inner; }
};

// Where a Job runs.
struct Device : unpool_context {
  int* fault;      // CUDA: a kernel that meets a bad index stores `fault_code` here, unless null
  int fault_code;  // names the operator
};

}  // namespace unpool
