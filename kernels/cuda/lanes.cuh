// How the reducing kernels share out their work. A thread takes one output position in G
// independent lanes, so that it works out that position's taps once for all of them. The lanes are
// neighbouring channels, moved as one vector, or else planes.
#pragma once

#include "cuda/common.cuh"

namespace unpool::cuda {

struct LaneGrid {
  Divisor inner, width, height, depth;  // `inner` counts threads
  unsigned items;
  int channels, x_slice, y_slice;
  // In planes: from one thread's first lane to the next thread's, and the last first lane.
  int thread_step, last_outer;
  // From one lane to the next: in planes, and in elements of x and of y.
  int lane_step, x_lane, y_lane;
  Axes<int> in;
};

template <class Element, int G, bool kChannels = false>
struct Lanes {
  using T = Element;
  using Values = Vector<T, G>;
  static constexpr int kCount = G;
  static constexpr bool kAlongChannels = kChannels;

  // Where the planes are no multiple of G, some are done twice, with the same result.
  // A thread stands for `strip` positions along the first axis.
  static LaneGrid grid(const Job& job, int strip = 1) {
    constexpr int kPlanes = kChannels ? 1 : G;
    int inner = kChannels ? job.inner / G : job.inner;
    // Where planes are many and small, neighbouring threads must take neighbouring ones.
    bool spread = job.outer >= 2048 && volume(job.out) * job.inner < 256;
    int lane_step = spread ? job.outer / kPlanes : 1, thread_step = spread ? 1 : kPlanes;
    int last_outer = job.outer - 1 - (kPlanes - 1) * lane_step;
    int x_slice = volume(job.in) * job.inner, y_slice = volume(job.out) * job.inner;
    int depth = ceil_div(job.out[0], strip);
    unsigned items =
        (ceil_div(last_outer, thread_step) + 1) * depth * job.out[1] * job.out[2] * inner;
    return {inner,
            job.out[2],
            job.out[1],
            depth,
            items,
            job.inner,
            x_slice,
            y_slice,
            thread_step,
            last_outer,
            lane_step,
            lane_step * x_slice,
            lane_step * y_slice,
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
    outer = min(int(item) * g.thread_step, g.last_outer);
  }

  __device__ Values load(const void* x, int x_position, bool once = false) const {
    auto* from =
        static_cast<const T*>(x) + unsigned(outer * g.x_slice + channel + x_position * g.channels);
    Values values;
    if constexpr (kChannels) {
      values = load_vector<G>(from, once);
    } else {
#pragma unroll
      for (int i = 0; i < G; ++i) values[i] = __ldg(from + i * int64_t{g.x_lane});
    }
    return values;
  }

  __device__ void store(void* y, const Values& values) const {
    T* to = static_cast<T*>(y) + unsigned(outer * g.y_slice + position * g.channels + channel);
    if constexpr (kChannels) {
      store_vector(to, values);
    } else {
#pragma unroll
      for (int i = 0; i < G; ++i) to[i * int64_t{g.y_lane}] = values[i];
    }
  }
};

template <class T>
struct Tag {
  using Type = T;
};

// Calls body(Tag<Lanes>) with the lanes that suit the job: channels, or the first of kPlanes that
// it has enough of, or one. A small job needs its threads more than it needs lanes.
template <class T, int... kPlanes, class Body>
void with_lanes(const Job& job, Body body) {
  if constexpr (kIsTuned<T>) {
    if (fits_words(job)) return body(Tag<Lanes<T, kLanes<T>, true>>());
    if (std::max(job.x_count(), job.y_count()) >= kResidentThreads &&
        ((job.outer >= kPlanes && (body(Tag<Lanes<T, kPlanes>>()), true)) || ...))
      return;
  }
  body(Tag<Lanes<T, 1>>());
}

}  // namespace unpool::cuda
