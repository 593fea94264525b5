// The statistics of a norm. Each block reduces its positions to a mean and a
// sum of squared deviations per channel; a second kernel merges those. The order is fixed
// throughout.
#pragma once

#include "core/fused_job.h"
#include "cuda/dependent_launch.cuh"

namespace unpool::cuda {

__device__ inline float median(float a, float b, float c) {
  return fmaxf(fminf(a, b), fminf(fmaxf(a, b), c));
}

// One thread's sums for V channels. They are taken about its first values, so that a large mean
// does not cancel.
template <int V>
struct LaneMoments {
  float count = 0, pivot[V] = {}, sum[V] = {}, squares[V] = {};

  __device__ void add(const float (&values)[V], bool is_first) {
    ++count;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      if (is_first) pivot[i] = values[i];
      const float deviation = values[i] - pivot[i];
      sum[i] += deviation, squares[i] += deviation * deviation;
    }
  }

  // Merges the threads at `rank` 0 to `size` - 1, which lie `stride` apart in the block. Afterwards
  // the one at rank 0 holds the mean in `pivot`, and the squared deviations from it in `squares`.
  __device__ void reduce(int rank, int size, int stride) {
    __shared__ float shared[2 * V + 1][kThreads];
    const float share = count > 0 ? 1 / count : 0;
#pragma unroll
    for (int i = 0; i < V; ++i) pivot[i] += sum[i] * share, squares[i] -= sum[i] * (sum[i] * share);
#pragma unroll 1
    for (int half = 1 << (31 - __clz(size - 1)); half > 0; half /= 2) {
      if (rank >= half && rank < 2 * half) {
        shared[2 * V][threadIdx.x] = count;
#pragma unroll
        for (int i = 0; i < V; ++i)
          shared[i][threadIdx.x] = pivot[i], shared[V + i][threadIdx.x] = squares[i];
      }
      __syncthreads();
      if (rank >= half || rank + half >= size) continue;
      const int other = threadIdx.x + half * stride;
      const float more = shared[2 * V][other];
      if (more == 0) continue;
      const float weight = more / (count + more);
#pragma unroll
      for (int i = 0; i < V; ++i) {
        const float step = shared[i][other] - pivot[i];
        pivot[i] += step * weight;
        squares[i] += shared[V + i][other] + step * step * (count * weight);
      }
      count += more;
    }
  }
};

// Merges partial statistics, [sample, channel / pooled_channels, chunk], into the job's norm. Each
// is a mean and the squared deviations from it, over `positions_per_chunk` positions or the last
// ones.
void merge_statistics(const FusedJob& job, int positions_per_chunk, int pooled_channels,
                      const Device& device);

inline float2* partial_statistics(const Device& device) {
  return reinterpret_cast<float2*>((uintptr_t(device.workspace) + 7) / 8 * 8);
}

// For a norm of x as it is stored, but for one stage. False for any other job.
bool try_plain_statistics(const FusedJob& job, const Device& device);

}  // namespace unpool::cuda
