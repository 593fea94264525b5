// Max pooling with small sliding windows, one to a thread.
#include "cuda/tap_table.cuh"

namespace unpool::cuda {
namespace {

struct SmallParams {
  PoolIo io;
  TapTable table;
};

// The indices of a warp's vectors, as one contiguous run. Each thread's own would be 16 bytes in
// every 32 or 64, so they change hands in shared memory first.
template <int G>
__device__ void store_index_vectors(const PoolIo& io, unsigned item, const Vector<int, G>& tags) {
  __shared__ Vector<int, G> shared[kThreads];
  int lane = threadIdx.x % 32;
  shared[threadIdx.x] = tags;
  __syncwarp();
  auto* pairs = reinterpret_cast<const int2*>(shared + threadIdx.x - lane);
  unsigned first = (item - lane) * (G / 2);
#pragma unroll
  for (int k = 0; k < G / 2; ++k) {
    int i = lane + 32 * k;
    if (first + i < io.grid.items * (G / 2))
      static_cast<int4*>(io.indices)[first + i] = make_int4(pairs[i].x, 0, pairs[i].y, 0);
  }
}

template <class L, bool kStaged>
__global__ __launch_bounds__(kThreads) void small_pool_kernel(
    const __grid_constant__ SmallParams p) {
  constexpr int G = L::kCount;
  const unsigned item = blockIdx.x * kThreads + threadIdx.x;
  const L lanes(p.io.grid, min(item, p.io.grid.items - 1));
  const TableWindow window(p.table, lanes.at);
  const LaneStage<L, kStaged> staged(p.io, lanes);
  auto best = window.best(p.table, p.io.x, lanes, staged).unpacked();
  if (item < p.io.grid.items) lanes.store(p.io.y, best.value);
  if (!p.io.indices) return;
#pragma unroll
  for (int i = 0; i < G; ++i) best.tag[i] += p.io.compact ? 0 : window.origin;
  if constexpr (L::kAlongChannels) {
    if (p.io.index_vectors && !p.io.compact) return store_index_vectors(p.io, item, best.tag);
  }
  if (item < p.io.grid.items) store_tags(p.io, lanes, best.tag);
}

}  // namespace

bool try_small_pool(const Job& job, const Windows& windows, const Device& device) {
  return with_table_lanes(job, windows, [&](auto lanes, auto staged) {
    using L = typename decltype(lanes)::Type;
    const SmallParams p{PoolIo(job, L::grid(job)), TapTable(windows, job.compact)};
    launch(small_pool_kernel<L, staged>, p, device, ceil_div<unsigned>(p.io.grid.items, kThreads));
    return true;
  });
}

}  // namespace unpool::cuda
