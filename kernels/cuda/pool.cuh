// What the max pooling kernels share.
#pragma once

#include "core/kernels.h"
#include "cuda/best.cuh"
#include "cuda/lanes.cuh"
#include "cuda/pool_plan.h"
#include "cuda/stage.cuh"

namespace unpool::cuda {

struct PoolIo {
  LaneGrid grid;
  const void* x;
  void* y;
  void* indices;
  IndexLayout index_layout;
  bool compact, index_vectors;
  Stage stage;
  int planes_per_sample;

  PoolIo(const Job& job, const LaneGrid& lanes)
      : grid(lanes),
        x(job.x),
        y(job.y),
        indices(job.indices),
        index_layout(job, job.out),
        compact(job.compact),
        index_vectors(job.indices && !job.planar_indices && is_aligned(job.indices)),
        stage(job.stage),
        planes_per_sample(job.planes_per_sample) {}
};

// Applies the job's stage to the values that it is given; or does nothing.
template <class L, bool kStaged>
struct LaneStage {
  using T = typename L::T;
  StageLanes<T, L::kCount> stage;
  Activation activation;

  __device__ LaneStage(const PoolIo& io, const L& lanes) : activation(io.stage.activation) {
    if constexpr (kStaged) {
      if constexpr (L::kAlongChannels) {
        if (!io.planes_per_sample && stage.has_vectors(io.stage)) {
          stage.load_vectors(io.stage, lanes.outer, lanes.channel);
          return;
        }
      }
#pragma unroll
      for (int i = 0; i < L::kCount; ++i) {
        int sample = lanes.outer + (L::kAlongChannels ? 0 : i * lanes.g.lane_step);
        int channel = lanes.channel + (L::kAlongChannels ? i : 0);
        if (io.planes_per_sample)
          channel = sample % io.planes_per_sample, sample /= io.planes_per_sample;
        stage.load_lane(i, io.stage, sample, channel);
      }
    }
  }

  __device__ typename L::Values operator()(typename L::Values x) const {
    if constexpr (kStaged) {
      float wide[L::kCount];
#pragma unroll
      for (int i = 0; i < L::kCount; ++i) wide[i] = float(x[i]);
      stage.apply(wide, activation, [](int) { return -0.0f; });
      x = narrowed<T>(wide);
    }
    return x;
  }
};

// Writes indices or codes, `shift` elements past their place.
template <class L>
__device__ void store_tags(const PoolIo& io, const L& lanes, const Vector<int, L::kCount>& tags,
                           int shift = 0) {
  constexpr int G = L::kCount;
  const unsigned at = io.index_layout.at(lanes.outer, lanes.position, lanes.channel) + shift;
  const int64_t step = L::kAlongChannels ? io.index_layout.channel_stride : lanes.g.y_lane;
  if (io.compact) {
    uint8_t* to = static_cast<uint8_t*>(io.indices) + at;
    Vector<uint8_t, G> codes;
#pragma unroll
    for (int i = 0; i < G; ++i) codes[i] = tags[i];
    if constexpr (L::kAlongChannels) {
      if (io.index_vectors) return store_vector(to, codes);
    }
#pragma unroll
    for (int i = 0; i < G; ++i) to[i * step] = codes[i];
  } else {
    uint64_t* to = static_cast<uint64_t*>(io.indices) + at;
#pragma unroll
    for (int i = 0; i < G; ++i) to[i * step] = unsigned(tags[i]);
  }
}

// For sliding windows of up to kMaxSmallTaps. False if it has no kernel for the job.
bool try_small_pool(const Job& job, const Windows& windows, const Device& device);
// For windows that overlap enough for `plan_strip`. Likewise.
bool try_walking_pool(Job job, Windows windows, const Device& device);

}  // namespace unpool::cuda
