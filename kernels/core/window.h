// Pooling windows along one axis, for the CPU and CUDA kernels alike.
#pragma once

#include "core/job.h"

namespace unpool {

struct Span {
  int begin, end;
};

// The ascending positions first, second, second + step, ...: where one element was copied to.
struct Copies {
  int count, first, second, step;

  UNPOOL_SHARED static Copies in(Span span) {
    return {span.end - span.begin, span.begin, span.begin + 1, 1};
  }
  UNPOOL_SHARED int operator[](int k) const { return k == 0 ? first : second + (k - 1) * step; }
};

struct Window {
  int size;   // of the unpooled axis
  int count;  // of windows
  // Window j has its taps at j * stride - pad + t * dilation. An adaptive axis has stride 0,
  // dilation 1, and in `kernel` an upper bound on its window lengths.
  int kernel, stride, pad, dilation;

  static Window adaptive(int size, int count) {
    if (size % count == 0) return {size, count, size / count, size / count, 0, 1};
    return {size, count, size / count + 2, 0, 0, 1};
  }

  UNPOOL_SHARED bool is_adaptive() const { return stride == 0; }
  UNPOOL_SHARED int reach() const { return (kernel - 1) * dilation + 1; }
  UNPOOL_SHARED int origin(int j) const { return j * stride - pad; }
  UNPOOL_SHARED bool overlaps() const { return count > 1 && reach() > stride; }

  // The taps of window j inside the axis: begin, begin + dilation, ... below end.
  UNPOOL_SHARED Span taps(int j) const {
    if (is_adaptive()) return {scale(j, size, 0, count), scale(j + 1, size, count - 1, count)};
    int begin = origin(j), end = begin + reach();
    if (begin < 0)
      begin = dilation == 1 ? 0 : begin + scale(-begin, 1, dilation - 1, dilation) * dilation;
    return {begin, end < size ? end : size};
  }

  // The windows whose extent meets the positions in `span`, which is not empty.
  UNPOOL_SHARED Span meeting(Span span) const {
    if (is_adaptive())
      return {scale(span.begin, count, 0, size), scale(span.end, count, size - 1, size)};
    int before = span.begin + pad - reach(), end = (span.end - 1 + pad) / stride + 1;
    return {before < 0 ? 0 : before / stride + 1, end < count ? end : count};
  }

 private:
  // (n * a + b) / c; 64-bit division is slow on a GPU, and its code is long.
  UNPOOL_SHARED_CALL static int scale(unsigned n, unsigned a, unsigned b, unsigned c) {
    uint64_t product = uint64_t{n} * a + b;
    return product >> 32 ? int(product / c) : int(unsigned(product) / c);
  }
};

using Windows = Axes<Window>;

inline Windows adaptive_windows(const Axes<int>& size, const Axes<int>& count) {
  Windows windows;
  for (int axis = 0; axis < 3; ++axis) windows[axis] = Window::adaptive(size[axis], count[axis]);
  return windows;
}

}  // namespace unpool
