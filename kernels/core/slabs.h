// One channels-last sample past kMaxElements, which kernels cannot count in 32 bits. A "slab" is
// one position of its first spatial axis: a frame of a video, or a row of an image.
#pragma once

#include <algorithm>

#include "core/window.h"

namespace unpool {

inline bool needs_slabs(const Job& job) {
  return int64_t{job.inner} * std::max(volume(job.in), volume(job.out)) > kMaxElements;
}

inline int slab_axis(const Job& job) {
  return job.in[0] > 1 || job.out[0] > 1 ? 0 : job.in[1] > 1 || job.out[1] > 1 ? 1 : 2;
}

// The job that makes one slab of y, and its indices, from a span of the slabs of x.
inline Job slab_job(const Job& job, Span from, int to) {
  const int axis = slab_axis(job);
  const int64_t x_slab = int64_t{volume(job.in) / job.in[axis]} * job.inner;
  const int64_t y_slab = int64_t{volume(job.out) / job.out[axis]} * job.inner;
  Job slab = job;
  slab.in[axis] = from.end - from.begin, slab.out[axis] = 1;
  slab.x = static_cast<const char*>(job.x) + from.begin * x_slab * element_size(job.dtype);
  slab.y = static_cast<char*>(job.y) + to * y_slab * element_size(job.dtype);
  if (job.indices)
    slab.indices = static_cast<char*>(job.indices) + to * y_slab * (job.compact ? 1 : 8);
  return slab;
}

inline int adaptive_slabs_read(int in, int out) {
  return Window::adaptive(in, std::max(out, 1)).kernel;
}

// These run the kernel of their name on a job of any size, with a job for each slab of y if needed.
void run_max_pool(const Job& job, const Windows& windows, const Device& device);
void run_average_pool(const Job& job, const Device& device);

}  // namespace unpool
