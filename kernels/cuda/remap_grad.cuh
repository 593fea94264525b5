// The gradient of a remap (see core/remap.h): each element gathers and sums its copies.
#pragma once

#include "core/window.h"
#include "cuda/lanes.cuh"

namespace unpool::cuda {

template <class Map>
struct RemapGradParams {
  LaneGrid grid;
  Axes<Map> maps;
  const void* x;
  void* y;
};

// Steps through a box of copies in row-major order.
struct Cursor {
  int z, y, x;
  __device__ void advance(const Axes<int>& count) {
    if (++x < count[2]) return;
    x = 0;
    if (++y == count[1]) y = 0, ++z;
  }
};

template <class Map, class L>
__global__ __launch_bounds__(kThreads, L::kAlongChannels ? 0 : 4) void remap_grad_kernel(
    const RemapGradParams<Map> p) {
  using T = typename L::T;
  constexpr int G = L::kCount, U = Map::kUsualCopies;
  unsigned item = blockIdx.x * kThreads + threadIdx.x;
  if (item >= p.grid.items) return;
  const L lanes(p.grid, item);
  const auto z = p.maps[0].copies(lanes.at[0]), y = p.maps[1].copies(lanes.at[1]),
             x = p.maps[2].copies(lanes.at[2]);
  const Axes<int> count{{z.count, y.count, x.count}};

  Sum<T> sums[G] = {};
  Cursor tap{};
#pragma unroll 1
  for (int left = volume(count); left > 0; left -= U) {
    typename L::Values values[U];
#pragma unroll
    for (int u = 0; u < U; ++u) {
      if (u >= left) break;
      values[u] = lanes.load(p.x, (z[tap.z] * p.grid.in[1] + y[tap.y]) * p.grid.in[2] + x[tap.x]);
      tap.advance(count);
    }
#pragma unroll
    for (int u = 0; u < U; ++u) {
      if (u >= left) break;
#pragma unroll
      for (int i = 0; i < G; ++i) sums[i] += Sum<T>(values[u][i]);
    }
  }
  typename L::Values result;
#pragma unroll
  for (int i = 0; i < G; ++i) result[i] = T(sums[i]);
  lanes.store(p.y, result);
}

template <class Map>
void remap_grad(const Job& job, const Axes<Map>& maps, const Device& device) {
  with_float_type(job.dtype, [&](auto type) {
    using T = decltype(type);
    // Enough planes to keep 32 bytes in flight for each thread.
    constexpr int kPlanes = std::max<int>(kLanes<T>, 32 / sizeof(T) / Map::kUsualCopies);
    with_lanes<T, kPlanes>(job, [&](auto lanes) {
      using L = typename decltype(lanes)::Type;
      RemapGradParams<Map> p{L::grid(job), maps, job.x, job.y};
      launch(remap_grad_kernel<Map, L>, p, device, ceil_div<unsigned>(p.grid.items, kThreads));
    });
  });
}

}  // namespace unpool::cuda
