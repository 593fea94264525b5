// Adaptive average pooling and its gradient, for any type and layout.
#include "core/kernels.h"
#include "cuda/adaptive.cuh"
#include "cuda/lanes.cuh"
#include "cuda/pool_plan.h"
#include "cuda/teams.cuh"

namespace unpool::cuda {
namespace {

struct AverageParams {
  LaneGrid grid;
  Axes<AdaptiveAxis> axes;
  const void* x;
  void* y;
};

template <class L>
struct Total {
  using T = typename L::T;
  Sum<T> lane[L::kCount];

  __device__ void merge(const Total& other) {
#pragma unroll
    for (int i = 0; i < L::kCount; ++i) lane[i] += other.lane[i];
  }
  __device__ void add(const typename L::Values& values, Sum<T> weight) {
#pragma unroll
    for (int i = 0; i < L::kCount; ++i) lane[i] += Sum<T>(values[i]) * weight;
  }
};

// A team of threads shares each window.
template <class L>
__global__ __launch_bounds__(kMaxPoolThreads, 2) void average_kernel(const AverageParams p) {
  using T = typename L::T;
  constexpr int kBatch = L::kCount > 4 && !L::kAlongChannels ? 2 : 4;  // taps loaded at once
  const unsigned item = (blockIdx.x * blockDim.z + threadIdx.z) * blockDim.x + threadIdx.x;
  const L lanes(p.grid, min(item, p.grid.items - 1));
  Axes<int> count;
  int corner = 0;
#pragma unroll
  for (int a = 0; a < 3; ++a) {
    const Span span = p.axes[a].taps(lanes.at[a]);
    count[a] = span.end - span.begin;
    corner = corner * p.grid.in[a] + span.begin;
  }

  Taps taps({{p.grid.in[1] * p.grid.in[2], p.grid.in[2], 1}}, count);
  const int mine = threadIdx.y < volume(count) ? taps.left : 0;
  Total<L> total{};
#pragma unroll 1
  for (int done = 0; done < mine; done += kBatch) {
    typename L::Values values[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (done + u < mine) values[u] = lanes.load(p.x, corner + taps.offset);
      taps.advance();
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u)
      if (done + u < mine) total.add(values[u], 1);
  }
  merge_team(total);
  if (threadIdx.y > 0 || item >= p.grid.items) return;
  typename L::Values mean;
#pragma unroll
  for (int i = 0; i < L::kCount; ++i) mean[i] = T(total.lane[i] / Sum<T>(volume(count)));
  lanes.store(p.y, mean);
}

// A thread writes a strip of positions along the height. Most of them are in the same windows as
// the one before, and so have the same gradient.
constexpr int kStrip = 8;

template <class L>
__global__ __launch_bounds__(kThreads) void spread_kernel(const AverageParams p) {
  using T = typename L::T;
  const unsigned item = blockIdx.x * kThreads + threadIdx.x;
  if (item >= p.grid.items) return;
  L lanes(p.grid, item);
  auto length = [&](int axis, int j) {
    const Span span = p.axes[axis].taps(j);
    return span.end - span.begin;
  };
  const int height = p.axes[1].size.value, width = p.axes[2].size.value, top = lanes.at[1] * kStrip;
  const Span deep = p.axes[0].holding(lanes.at[0]), wide = p.axes[2].holding(lanes.at[2]);
  Span known{0, 0};
  typename L::Values dx;
#pragma unroll 1
  for (int h = top; h < min(top + kStrip, height); ++h) {
    const Span high = p.axes[1].holding(h);
    if (high.begin != known.begin || high.end != known.end) {
      known = high;
      Total<L> total{};
#pragma unroll 1
      for (int z = deep.begin; z < deep.end; ++z) {
#pragma unroll 1
        for (int y = high.begin; y < high.end; ++y) {
          const int band = length(0, z) * length(1, y), row = z * p.grid.in[1] + y;
#pragma unroll 1
          for (int x = wide.begin; x < wide.end; ++x)
            total.add(lanes.load(p.x, row * p.grid.in[2] + x), 1 / Sum<T>(band * length(2, x)));
        }
      }
#pragma unroll
      for (int i = 0; i < L::kCount; ++i) dx[i] = T(total.lane[i]);
    }
    lanes.position = (lanes.at[0] * height + h) * width + lanes.at[2];
    lanes.store(p.y, dx);
  }
}

}  // namespace

void average_pool(const Job& given, const Device& device) {
  if (try_pool_planes(given, Reduction::kMean, device) ||
      try_pool_columns(given, Reduction::kMean, device))
    return;
  Job job = given;
  Windows windows = adaptive_windows(job.in, job.out);
  join_whole_rows(job, windows);
  with_float_type(job.dtype, [&](auto type) {
    auto launch_teams = [&](auto lanes) {
      using L = typename decltype(lanes)::Type;
      const AverageParams p{L::grid(job), adaptive_axes(job.in, job.out), job.x, job.y};
      const LaunchConfig config = plan_launch(windows, p.grid.items, p.grid.inner.value, false, 1);
      const dim3 block(config.beside, config.team, config.groups);
      launch(average_kernel<L>, p, device, ceil_div(p.grid.items, block.x * block.z), block,
             config.team > 1 ? block.x * block.y * block.z * sizeof(Total<L>) : 0);
    };
    // A window has one block at most, so few windows cannot spare any for lanes of planes.
    constexpr int kFewWindows = 256;
    if (job.inner == 1 && job.y_count() < kFewWindows)
      return launch_teams(Tag<Lanes<decltype(type), 1>>());
    with_lanes<decltype(type), kLanes<decltype(type)>>(job, launch_teams);
  });
}

void average_pool_grad(const Job& job, const Device& device) {
  if (try_spread_rows(job, device)) return;
  with_float_type(job.dtype, [&](auto type) {
    with_lanes<decltype(type), kLanes<decltype(type)>>(job, [&](auto lanes) {
      using L = typename decltype(lanes)::Type;
      AverageParams p{L::grid(job), adaptive_axes(job.out, job.in), job.x, job.y};
      p.grid.height = ceil_div(job.out[1], kStrip);
      p.grid.items = p.grid.items / job.out[1] * p.grid.height.value;
      launch(spread_kernel<L>, p, device, ceil_div<unsigned>(p.grid.items, kThreads));
    });
  });
}

}  // namespace unpool::cuda
