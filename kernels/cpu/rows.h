// Walking through a tensor by rows: a row is the last spatial axis with the inner one.
#pragma once

#include <algorithm>
#include <type_traits>

#include "core/window.h"
#include "cpu/parallel.h"

namespace unpool::cpu {

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

struct RowCursor {
  int outer, d, h;

  RowCursor(const Axes<int>& size, int row)
      : outer(row / size[1] / size[0]), d(row / size[1] % size[0]), h(row % size[1]) {}

  void advance(const Axes<int>& size) {
    if (++h < size[1]) return;
    h = 0;
    if (++d == size[0]) d = 0, ++outer;
  }
};

inline size_t bytes_moved(const Job& job) {
  return (size_t(job.x_count()) + job.y_count()) * element_size(job.dtype);
}

// Cuts the rows of y into tiles of `width` positions. Each task makes a worker, and calls
// worker(positions, rows) on pieces of one tile, so that a plan for the positions serves many rows.
template <class MakeWorker>
void parallel_tiles(const Job& job, const Device& device, int width, MakeWorker make_worker) {
  int rows = job.outer * job.out[0] * job.out[1], tiles = ceil_div(job.out[2], width);
  parallel_ranges(device, tiles * rows, bytes_moved(job), [&](int begin, int end) {
    auto worker = make_worker();
    while (begin < end) {
      int first = begin / rows * width, row = begin % rows;
      int count = std::min(rows - row, end - begin);
      worker(Span{first, first + std::min(width, job.out[2] - first)}, Span{row, row + count});
      begin += count;
    }
  });
}

// The sliding windows that have all their taps inside the axis. The span may be empty or inverted.
inline Span whole_windows(const Window& window) {
  int room = window.size + window.pad - window.reach();
  if (window.is_adaptive() || room < 0) return {0, 0};
  return {ceil_div(window.pad, window.stride), std::min(room / window.stride + 1, window.count)};
}

// Asks for the memory `ahead` elements past `from`, which need not exist.
template <class T>
void prefetch(const T* from, size_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(from) + ahead * sizeof(T)));
}

// Where the index or code of an element of the pooled tensor is kept.
struct IndexLayout {
  size_t slice, position_step, channel_step;

  IndexLayout(const Job& job, const Axes<int>& pooled)
      : slice(size_t(volume(pooled)) * job.inner),
        position_step(job.planar_indices ? 1 : job.inner),
        channel_step(job.planar_indices ? volume(pooled) : 1) {}

  size_t at(int outer, int position, int channel) const {
    return outer * slice + position * position_step + channel * channel_step;
  }
};

// Calls body with a zero of the unsigned type that has the size of `dtype`.
template <class Body>
void with_word(int dtype, Body body) {
  switch (element_size(dtype)) {
    case 1: return body(uint8_t{});
    case 2: return body(uint16_t{});
    case 4: return body(uint32_t{});
    default: return body(uint64_t{});
  }
}

}  // namespace unpool::cpu
