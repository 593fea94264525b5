// Max pooling with small sliding windows. All threads step through one table of taps, and each
// skips those that fall in the padding.
#include "cuda/pool.cuh"

namespace unpool::cuda {
namespace {

constexpr int kBatch = 4;  // taps loaded before any is compared

struct SmallParams {
  PoolIo io;
  Windows windows;
  Axes<Divisor> dilation;
  // Tap (z, y, x) is bit z * weight[0] + y * weight[1] + x. `pattern` has an axis's multiples.
  Axes<int> weight;
  Axes<uint64_t> pattern;
  int taps;
  // Of each tap: its place in the plane from the window's origin; and that again, or its code.
  int offset[kMaxSmallTaps], tag[kMaxSmallTaps];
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

template <class L, bool kBiased>
__global__ __launch_bounds__(kThreads) void small_pool_kernel(
    const __grid_constant__ SmallParams p) {
  constexpr int G = L::kCount;
  const unsigned item = blockIdx.x * kThreads + threadIdx.x;
  const L lanes(p.io.grid, min(item, p.io.grid.items - 1));

  uint64_t inside = 1;  // a bit for each tap
  unsigned origin = 0;
#pragma unroll
  for (int a = 0; a < 3; ++a) {
    const Window& w = p.windows[a];
    if (a < 2 && w.size == 1 && w.kernel == 1) continue;
    const int start = w.origin(lanes.at[a]);
    const int first = p.dilation[a].divide(max(w.dilation - 1 - start, 0));
    const int last = min(int(p.dilation[a].divide(w.size - 1 - start)), w.kernel - 1);
    inside *= p.pattern[a] >> (w.kernel - 1 - last + first) * p.weight[a] << first * p.weight[a];
    origin = origin * w.size + start;
  }

  auto running = Running<typename L::T, G>::before(p.tag[__ffsll(inside) - 1]);
  const LaneBias<L, kBiased> biased(p.io.bias, lanes);
#pragma unroll 1
  for (int t = 0; t < p.taps; t += kBatch, inside >>= kBatch) {
    typename L::Values values[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u)
      if (inside >> u & 1) values[u] = lanes.load(p.io.x, origin + p.offset[t + u]);
#pragma unroll
    for (int u = 0; u < kBatch; ++u)
      if (inside >> u & 1) running.offer(biased(values[u]), p.tag[t + u]);
  }

  auto best = running.unpacked();
  if (item < p.io.grid.items) lanes.store(p.io.y, best.value);
  if (!p.io.indices) return;
#pragma unroll
  for (int i = 0; i < G; ++i) best.tag[i] += p.io.compact ? 0 : origin;
  if constexpr (L::kAlongChannels) {
    if (p.io.index_vectors && !p.io.compact) return store_index_vectors(p.io, item, best.tag);
  }
  if (item < p.io.grid.items) store_tags(p.io, lanes, best.tag);
}

template <class L, bool kBiased>
bool try_launch(const Job& job, const Windows& windows, const Device& device) {
  SmallParams p{PoolIo(job, L::grid(job)), windows};
  p.taps = 1;
  int64_t last = 0, stride = 1;
  for (int a = 2; a >= 0; --a) {
    const Window& w = windows[a];
    p.dilation[a] = w.dilation;
    p.weight[a] = p.taps;
    for (int k = 0; k < w.kernel; ++k) {
      p.pattern[a] |= uint64_t{1} << k * p.taps;
      for (int t = 0; t < p.taps; ++t)
        p.offset[k * p.taps + t] = int(p.offset[t] + k * w.dilation * stride);
    }
    last += (w.reach() - 1) * stride;
    p.taps *= w.kernel;
    stride *= w.size;
  }
  for (int t = 0; t < p.taps; ++t) p.tag[t] = job.compact ? t : p.offset[t];
  if (job.indices && !job.compact && last > Running<typename L::T, L::kCount>::kMaxTag)
    return false;
  launch(small_pool_kernel<L, kBiased>, p, device, ceil_div<unsigned>(p.io.grid.items, kThreads));
  return true;
}

}  // namespace

bool try_small_pool(const Job& job, const Windows& windows, const Device& device) {
  bool launched = false;
  if (job.bias.values) {
    with_bias_type(job.dtype, [&](auto type) {
      with_lanes<decltype(type), 4>(job, [&](auto lanes) {
        launched = try_launch<typename decltype(lanes)::Type, true>(job, windows, device);
      });
    });
  } else {
    with_tuned_type(job.dtype, [&](auto type) {
      using T = decltype(type);
      // Three planes are one colour image.
      with_lanes<T, kLanes<T>, 3>(job, [&](auto lanes) {
        launched = try_launch<typename decltype(lanes)::Type, false>(job, windows, device);
      });
    });
  }
  return launched;
}

}  // namespace unpool::cuda
