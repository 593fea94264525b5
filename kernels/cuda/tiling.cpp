#include "cuda/tiling.h"

#include <algorithm>

namespace unpool::cuda {
namespace {

constexpr int kEnoughTiles = 256, kLeastCapacity = 2048;
constexpr int kTileChannels = 32;

int round_up(int n, int step) { return ceil_div(n, step) * step; }

// The smallest multiple of `step` that cuts `size` into no more pieces than `most` does.
int balance(int size, int most, int step) {
  return std::min({round_up(ceil_div(size, ceil_div(size, most)), step), most, size});
}

// Grows a box to `room` positions, each time along the axis where its edges waste the most: on
// inputs that the neighbouring tile reads too, or on short runs of output.
Axes<int> spatial_extent(const Windows& windows, int room, int bytes_per_position) {
  Axes<int> step, extent;
  Axes<float> shared;
  for (int a = 0; a < 3; ++a) {
    const Window& w = windows[a];
    bool dense = !w.is_adaptive() && w.stride <= 4;
    step[a] = dense && room >= 64 ? w.stride : 1;
    extent[a] = std::min(step[a], w.size);
    shared[a] = dense ? float(std::max(w.reach() - 1 - (w.pad ? 0 : w.stride - 1), 0)) : 0.0f;
  }
  for (;;) {
    int best = -1, best_extent = 0;
    float most = -1, run = float(bytes_per_position);
    for (int a = 2; a >= 0; --a) {
      int fits = room / (volume(extent) / extent[a]), size = windows[a].size;
      int grown = size <= std::min(fits, 2 * extent[a])
                      ? size
                      : std::min(fits, 2 * extent[a]) / step[a] * step[a];
      float waste = (shared[a] + (run > 0 ? 256 / run : 0)) / float(extent[a]);
      if (grown > extent[a] && waste > most) best = a, best_extent = grown, most = waste;
      run = extent[a] == size ? run * float(size) : 0;
    }
    if (best < 0) break;
    extent[best] = best_extent;
  }
  for (int a = 0; a < 3; ++a) extent[a] = balance(windows[a].size, extent[a], step[a]);
  return extent;
}

// The most windows that one tile reads along an axis.
int most_windows(const Window& w, int extent) {
  auto count = [&](int begin) {
    Span read = windows_to_read(w, {begin, std::min(begin + extent, w.size)});
    return read.end - read.begin;
  };
  int outer = std::max({1, count(0), count((w.size - 1) / extent * extent)});
  if (w.size <= 2 * extent) return outer;
  int64_t between;
  if (w.is_adaptive()) {
    between = int64_t{extent} * w.count / w.size + 2;
  } else {
    // The origins that meet a tile span this much, the last of them `gap` before its end.
    int gap = extent % w.stride ? 0 : (extent - 1 + w.pad) % w.stride;
    between = ceil_div<int64_t>(int64_t{extent} + w.reach() - 1 - gap, w.stride);
  }
  return std::max(outer, int(std::min<int64_t>(between, w.count)));
}

}  // namespace

Tiling plan_tiles(const Job& job, const Windows& windows, int capacity, int vector) {
  Tiling t{{job.outer, job.out[0], job.out[1], job.out[2], job.inner}};
  capacity = std::min(capacity, std::max(job.y_count() / kEnoughTiles, kLeastCapacity));
  t.lane_dim = job.inner >= 2 * kTileLanes ? 4 : 0;
  int channels = job.inner < 2 * kTileChannels ? job.inner : kTileChannels;
  int planes = t.lane_dim == 0 ? std::min(kTileLanes, job.outer) : 1;
  Axes<int> box = spatial_extent(windows, capacity / (channels * planes), channels * 16 / vector);
  planes *= capacity / (channels * planes * volume(box));
  const int extent[] = {std::min(planes, job.outer), box[0], box[1], box[2], channels};
  std::copy_n(extent, kDims, t.extent);
  std::copy_n(extent, kDims, t.scan);
  for (int a = 0; a < 3; ++a) t.scan[a + 1] = most_windows(windows[a], box[a]);

  t.run_dim = kDims - 1;
  while (t.run_dim > 0 && t.extent[t.run_dim] == t.size[t.run_dim]) --t.run_dim;
  t.stride[kDims - 1] = t.pitch[kDims - 1] = 1;
  for (int d = kDims - 2; d >= 0; --d) {
    t.stride[d] = t.stride[d + 1] * t.size[d + 1];
    int least = t.pitch[d + 1] * t.extent[d + 1];
    t.pitch[d] = least + ((t.stride[d] - least) & (vector - 1));
  }
  t.elements = round_up(t.pitch[0] * t.extent[0] + vector - 1, vector);
  return t;
}

}  // namespace unpool::cuda
