// Max pooling for any window, type and layout.
//
// A large window is shared by a team of threads along blockDim.y, which take its taps in turn. A
// huge one is also cut into parts along gridDim.y, and a second launch pools the parts' results.
#include "cuda/adaptive.cuh"
#include "cuda/pool.cuh"
#include "cuda/teams.cuh"

namespace unpool::cuda {
namespace {

struct PoolParams {
  PoolIo io;
  Windows windows;
  Axes<Divisor> dilation;
  Axes<int> step;  // in the plane, from one tap to the next
  // Taps from this offset on are not kept in the caches. A window's first slab may be the last of
  // the window before, which gets to it much later.
  int kept;
  int y_count;
  const int64_t* part_indices;  // in a second launch: what each tap of x stands for
};

// With kFolded the lanes are neighbours in one window's row, and `windows` counts vectors.
template <class L, bool kStaged, bool kFolded>
__global__ __launch_bounds__(kMaxPoolThreads, 2) void max_pool_kernel(const PoolParams p) {
  using T = typename L::T;
  constexpr int G = L::kCount;
  constexpr int kBatch = G > 4 && !L::kAlongChannels ? 2 : 4;  // taps loaded before any is compared
  const unsigned item = (blockIdx.x * blockDim.z + threadIdx.z) * blockDim.x + threadIdx.x;
  const L lanes(p.io.grid, min(item, p.io.grid.items - 1));

  Axes<int> count{{1, 1, 1}};
  int corner = 0;
#pragma unroll
  for (int a = 0; a < 3; ++a) {
    const Window& window = p.windows[a];
    if (a < 2 && window.size == 1 && window.kernel == 1) continue;
    Span span = window.taps(lanes.at[a]);
    count[a] = p.dilation[a].divide(span.end - span.begin - 1) + 1;
    corner = corner * window.size + span.begin;
  }

  Taps taps(p.step, count);
  using B = Running<T, G>;
  B running = B::of(lowest<T, G>(), 0);
  const LaneStage<L, kStaged> staged(p.io, lanes);
#pragma unroll 1
  for (int done = 0; done < taps.left; done += kBatch) {
    typename L::Values values[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (done + u < taps.left)
        values[u] = lanes.load(p.io.x, corner + taps.offset, taps.offset >= p.kept);
      taps.advance();
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u)
      if (done + u < taps.left) running.follow_with(B::of(staged(values[u]), done + u));
  }
  auto best = running.unpacked();
#pragma unroll
  for (int i = 0; i < G; ++i) best.tag[i] = taps.first + best.tag[i] * blockDim.y;

  const bool writes = threadIdx.y == 0 && item < p.io.grid.items;
  const int shift = blockIdx.y * p.y_count;
  T* y = static_cast<T*>(p.io.y) + shift;
  if constexpr (kFolded) {
    Best<T, 1> one{{best.value[0]}, {best.tag[0] * G}};
#pragma unroll
    for (int i = 1; i < G; ++i) one.merge({{best.value[i]}, {best.tag[i] * G + i}});
    merge_team(one);
    if (!writes) return;
    y[item] = one.value[0];
    unsigned tag = one.tag[0];
    if (p.io.indices)
      static_cast<int64_t*>(p.io.indices)[item + shift] =
          (corner + Taps::dot(taps.split(tag / G), p.step)) * G + tag % G;
  } else {
    merge_team(best);
    if (!writes) return;
    lanes.store(y, best.value);
    if (!p.io.indices) return;
    Axes<int> weight = p.step;
    if (p.io.compact) {
      weight = {{p.windows[1].kernel * p.windows[2].kernel, p.windows[2].kernel, 1}};
      corner = 0;
#pragma unroll
      for (int a = 0; a < 3; ++a) {
        const Window& window = p.windows[a];
        corner += p.dilation[a].divide(max(window.dilation - 1 - window.origin(lanes.at[a]), 0)) *
                  weight[a];
      }
    }
#pragma unroll
    for (int i = 0; i < G; ++i) best.tag[i] = corner + Taps::dot(taps.split(best.tag[i]), weight);
    if (G == 1 && p.part_indices)
      best.tag[0] = p.part_indices[best.tag[0] * p.y_count + lanes.channel];
    store_tags(p.io, lanes, best.tag, shift);
  }
}

// `job` and `windows` are as the kernel sees them. False if the tags would not fit these lanes.
template <class L, bool kStaged = false, bool kFolded = false>
bool try_launch(const Job& job, const Windows& windows, const Device& device,
                const int64_t* part_indices = nullptr) {
  using T = typename L::T;
  constexpr int G = L::kCount;
  const LaneGrid grid = L::grid(job);
  const int y_count = job.y_count() / (kFolded ? G : 1);
  const bool may_part =
      device.workspace && max_pool_workspace(job.x_count()) && !job.planar_indices && !job.compact;
  const LaunchConfig config = plan_launch(windows, grid.items, grid.inner.value, kFolded,
                                          may_part ? kMaxPartResults / y_count : 1);
  if (most_taps(windows) / config.team / config.parts >= Running<T, G>::kMaxTag) return false;

  PoolParams p{PoolIo(job, grid), windows, {}, {}, INT_MAX, y_count, part_indices};
  if (config.parts > 1) {
    auto* memory = reinterpret_cast<int64_t*>((uintptr_t(device.workspace) + 15) / 16 * 16);
    p.io.indices = job.indices ? memory : nullptr;
    p.io.y = memory + kMaxPartResults;
  }
  for (int a = 2, stride = 1; a >= 0; stride *= windows[a--].size) {
    p.dilation[a] = windows[a].dilation;
    p.step[a] = std::min(windows[a].dilation, windows[a].size) * stride;
  }
  if (windows[0].is_adaptive()) p.kept = p.step[0];

  const dim3 block(config.beside, config.team, config.groups);
  launch(max_pool_kernel<L, kStaged, kFolded>, p, device,
         dim3(ceil_div(grid.items, block.x * block.z), config.parts), block,
         config.team > 1 ? block.x * block.y * block.z * sizeof(Best < T, kFolded ? 1 : G >) : 0);

  if (config.parts > 1) {
    const Job rest{job.dtype,   1,      y_count, {{1, 1, config.parts}},
                   {{1, 1, 1}}, p.io.y, job.y,   job.indices};
    const Window one = Window::adaptive(1, 1);
    try_launch<Lanes<T, 1>>(rest, {{one, one, Window::adaptive(config.parts, 1)}}, device,
                            static_cast<const int64_t*>(p.io.indices));
  }
  return true;
}

template <class T>
void launch_pool(const Job& job, const Windows& windows, const Device& device) {
  if constexpr (kIsTuned<T>) {
    bool launched = false;
    with_lanes<T, kLanes<T>>(job, [&](auto lanes) {
      launched = try_launch<typename decltype(lanes)::Type>(job, windows, device);
    });
    if (launched) return;
  }
  try_launch<Lanes<T, 1>>(job, windows, device);
}

// Where the rows of every window are whole vectors.
bool try_folded(Job job, Windows windows, const Device& device) {
  const int lanes = 16 / element_size(job.dtype);
  Window& w = windows[2];
  if (job.inner > 1 || job.compact || !is_aligned(job.x) || w.is_adaptive() || w.dilation > 1 ||
      (w.size | w.kernel | w.stride | w.pad) % lanes)
    return false;
  w = {w.size / lanes, w.count, w.kernel / lanes, w.stride / lanes, w.pad / lanes, 1};
  job.in[2] = w.size, job.inner = lanes;
  if (int64_t{job.outer} * volume(job.out) * lanes > kMaxElements) return false;
  bool launched = false;
  with_tuned_type(job.dtype, [&](auto type) {
    using T = decltype(type);
    launched = try_launch<Lanes<T, kLanes<T>, true>, false, true>(job, windows, device);
  });
  return launched;
}

// Sliding windows count too if they tile their axis exactly.
bool are_adaptive(const Windows& windows) {
  return std::all_of(windows.axis, windows.axis + 3, [](const Window& w) {
    return w.is_adaptive() || (w.kernel == w.stride && w.pad == 0 && w.dilation == 1 &&
                               int64_t{w.kernel} * w.count == w.size);
  });
}

struct ShiftParams {
  int64_t* indices;
  int count, by;
};

__global__ __launch_bounds__(kThreads) void shift_kernel(const ShiftParams p) {
  const unsigned i = blockIdx.x * kThreads + threadIdx.x;
  if (i < p.count) p.indices[i] += p.by;
}

}  // namespace

void shift_indices(const Job& job, int by, const Device& device) {
  const ShiftParams p{static_cast<int64_t*>(job.indices), job.y_count(), by};
  launch(shift_kernel, p, device, ceil_div(p.count, kThreads));
}

void max_pool(const Job& given, const Windows& given_windows, const Device& device) {
  constexpr int kLargePlane = 1 << 14;
  Job job = given;
  Windows windows = given_windows;
  if (!job.compact) join_whole_rows(job, windows);
  const bool small = suits_small_pool(job, windows);
  const bool is_adaptive = !job.stage.is_active() && !job.compact && are_adaptive(given_windows);
  // Large planes are read fastest by columns, unless each has only one window.
  if (is_adaptive && !small && volume(job.in) >= kLargePlane && volume(job.out) > 1 &&
      try_pool_columns(given, Reduction::kMaximum, device))
    return;
  if (!job.stage.is_active() && (!small || most_taps(windows) > 16) &&
      try_folded(job, windows, device))
    return;
  if (try_walking_pool(job, windows, device)) return;
  if (small && try_small_pool(job, windows, device)) return;
  if (is_adaptive && (try_pool_planes(given, Reduction::kMaximum, device) ||
                      try_pool_columns(given, Reduction::kMaximum, device)))
    return;
  if (job.stage.is_active())
    with_stage_type(job.dtype, [&](auto type) {
      try_launch<Lanes<decltype(type), 1>, true>(job, windows, device);
    });
  else
    with_type(job.dtype, [&](auto type) { launch_pool<decltype(type)>(job, windows, device); });
}

}  // namespace unpool::cuda
