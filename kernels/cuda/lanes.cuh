// How the reducing kernels share out their work. A thread takes one output position in G
// independent lanes, so that it works out that position's taps once for all of them. The lanes are
// neighbouring channels, moved as one vector, or else neighbouring planes.
#pragma once

#include "cuda/common.cuh"

namespace unpool::cuda {

struct LaneGrid {
  Divisor inner, width, height, depth;  // `inner` counts threads
  unsigned items;
  int outer, channels, x_slice, y_slice;
  Axes<int> in;
};

template <class Element, int G, bool kChannels>
struct Lanes {
  using T = Element;
  using Values = Vector<T, G>;
  static constexpr int kCount = G;
  static constexpr bool kAlongChannels = kChannels;

  static LaneGrid grid(const Job& job) {
    int inner = kChannels ? job.inner / G : job.inner;
    int outer = kChannels ? job.outer : ceil_div(job.outer, G);
    return {inner,
            job.out[2],
            job.out[1],
            job.out[0],
            unsigned(outer * volume(job.out) * inner),
            job.outer,
            job.inner,
            volume(job.in) * job.inner,
            volume(job.out) * job.inner,
            job.in};
  }

  const LaneGrid& g;
  int outer, channel, position;  // of the first lane
  Axes<int> at;

  __device__ Lanes(const LaneGrid& grid, unsigned item) : g(grid) {
    channel = g.inner.take(item) * (kChannels ? G : 1);
    at[2] = g.width.take(item);
    at[1] = g.height.take(item);
    at[0] = g.depth.take(item);
    position = (at[0] * g.height.value + at[1]) * g.width.value + at[2];
    // The last planes overlap those before them, and write the same results again.
    outer = kChannels ? item : min(int(item) * G, g.outer - G);
  }

  __device__ Values load(const void* x, int x_position) const {
    auto* from = static_cast<const T*>(x);
    unsigned offset = outer * g.x_slice + channel + x_position * g.channels;
    Values values;
    if constexpr (kChannels) {
      values = load_vector<G>(from + offset);
    } else {
#pragma unroll
      for (int i = 0; i < G; ++i) values[i] = __ldg(from + (offset + i * g.x_slice));
    }
    return values;
  }

  __device__ void store(void* y, const Values& values) const {
    T* to = static_cast<T*>(y) + unsigned(outer * g.y_slice + position * g.channels + channel);
    if constexpr (kChannels) {
      store_vector(to, values);
    } else {
#pragma unroll
      for (int i = 0; i < G; ++i) to[i * g.y_slice] = values[i];
    }
  }
};

// Calls body((Lanes*) nullptr) with the lanes that suit the job.
template <class T, int kPlanes, class Body>
void with_lanes(const Job& job, Body body) {
  if constexpr (kIsTuned<T>) {
    if (fits_words(job)) return body(static_cast<Lanes<T, kLanes<T>, true>*>(nullptr));
    if (job.outer >= kPlanes && job.y_count() >= kResidentThreads / 2)
      return body(static_cast<Lanes<T, kPlanes, false>*>(nullptr));
  }
  body(static_cast<Lanes<T, 1, false>*>(nullptr));
}

// Steps through a box of taps in row-major order.
struct TapCursor {
  int z, y, x;
  __device__ void advance(const Axes<int>& count) {
    if (++x < count[2]) return;
    x = 0;
    if (++y == count[1]) y = 0, ++z;
  }
};

}  // namespace unpool::cuda
