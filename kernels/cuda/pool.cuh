// What the max pooling kernels share.
#pragma once

#include "core/kernels.h"
#include "cuda/best.cuh"
#include "cuda/lanes.cuh"
#include "cuda/pool_plan.h"

namespace unpool::cuda {

struct PoolIo {
  LaneGrid grid;
  const void* x;
  void* y;
  void* indices;
  IndexLayout index_layout;
  bool compact, index_vectors;
  Bias bias;

  PoolIo(const Job& job, const LaneGrid& lanes)
      : grid(lanes),
        x(job.x),
        y(job.y),
        indices(job.indices),
        index_layout(job, job.out),
        compact(job.compact),
        index_vectors(job.indices && !job.planar_indices && is_aligned(job.indices)),
        bias(job.bias) {}
};

// Adds each lane's bias to the values that it is given; or does nothing.
template <class L, bool kBiased>
struct LaneBias {
  typename L::Values values;
  bool relu;

  __device__ LaneBias(const Bias& bias, const L& lanes) : relu(bias.relu) {
    if constexpr (kBiased) {
#pragma unroll
      for (int i = 0; i < L::kCount; ++i) {
        unsigned outer =
            unsigned(bias.first) + lanes.outer + (L::kAlongChannels ? 0 : i * lanes.g.lane_step);
        int inner = lanes.channel + (L::kAlongChannels ? i : 0);
        values[i] = static_cast<const typename L::T*>(
            bias.values)[bias.along_inner ? inner : outer % bias.channels];
      }
    }
  }

  __device__ typename L::Values operator()(typename L::Values x) const {
    if constexpr (kBiased) {
#pragma unroll
      for (int i = 0; i < L::kCount; ++i) x[i] = add_bias(x[i], values[i], relu);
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
