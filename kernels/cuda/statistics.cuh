// The statistics of a norm. Each block of the fused kernel reduces its positions to a mean and a
// sum of squared deviations per channel; a second kernel merges those. The order is fixed
// throughout.
#pragma once

#include "core/fused_job.h"
#include "cuda/dependent_launch.cuh"

namespace unpool::cuda {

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

struct MergeParams {
  Norm norm;
  const float2* partials;  // [sample, channel, chunk]: a mean, and the squared deviations from it
  Divisor chunks, groups;
  int channels, positions, positions_per_chunk;
};

// A block to each group of each sample.
__global__ static void merge_moments_kernel(const MergeParams p) {
  wait_for_earlier_kernels();
  unsigned sample = blockIdx.x;
  const int per_group = p.groups.divide(p.channels), first = p.groups.take(sample) * per_group;
  const int count = per_group * p.chunks.value;
  const float2* partials = p.partials + int64_t{blockIdx.x} * count;
  const double pivot = partials[0].x;
  double sum = 0, squares = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    unsigned channel = i;
    const int weight =
        min(p.positions_per_chunk, p.positions - p.chunks.take(channel) * p.positions_per_chunk);
    const float2 partial = partials[i];
    const double deviation = partial.x - pivot;
    sum += deviation * weight, squares += deviation * deviation * weight + partial.y;
  }
  auto sum_over_warp = [&] {
    for (int step = 16; step > 0; step /= 2)
      sum += __shfl_xor_sync(~0u, sum, step), squares += __shfl_xor_sync(~0u, squares, step);
  };
  sum_over_warp();
  if (blockDim.x > 32) {
    __shared__ double2 warps[32];
    const unsigned lane = threadIdx.x % 32;
    if (lane == 0) warps[threadIdx.x / 32] = {sum, squares};
    __syncthreads();
    const double2 mine = lane < blockDim.x / 32 ? warps[lane] : double2{};
    sum = mine.x, squares = mine.y;
    sum_over_warp();
  }
  const double share = 1 / (double(per_group) * p.positions), offset = sum * share;
  for (int c = threadIdx.x; c < per_group; c += blockDim.x)
    p.norm.write(sample, first + c, p.channels, pivot + offset, squares * share - offset * offset);
}

}  // namespace unpool::cuda
