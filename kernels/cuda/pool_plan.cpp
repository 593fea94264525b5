#include "cuda/pool_plan.h"

#include <algorithm>
#include <climits>

namespace unpool::cuda {
namespace {

constexpr int kBusyThreads = 100'000;  // keep a large GPU's memory busy
constexpr int kLeastShare = 6;         // of taps, for a member of a team

// The distance in the plane between the windows of neighbouring threads.
int apart(const Windows& windows) {
  int distance = 1;
  for (int a = 2; a >= 0; --a) {
    distance *= windows[a].size / std::min(windows[a].count, windows[a].size);
    if (windows[a].count > 1) break;
  }
  return distance;
}

// Of the cache, when a warp has a window to each thread.
bool reads_few_lines(const Job& job, const Windows& windows) {
  return job.inner >= 8 || apart(windows) <= 5;
}

}  // namespace

int most_taps(const Windows& windows) {
  int taps = 1;
  for (const Window& w : windows.axis) taps *= std::min(w.kernel, w.size);
  return taps;
}

void join_whole_rows(Job& job, Windows& windows) {
  auto& [depth, height, width] = windows.axis;
  for (int joined = 0; joined < 2; ++joined) {
    const int row = width.size;
    if (width.count > 1 || width.dilation > 1 || width.taps(0).end < row) return;
    if (height.is_adaptive() || height.dilation > 1 ||
        (int64_t{height.size} + height.kernel + height.stride + height.pad) * row > INT_MAX)
      return;
    width = {height.size * row,   height.count,     height.kernel * row,
             height.stride * row, height.pad * row, 1};
    height = depth;
    depth = Window::adaptive(1, 1);
    for (int a = 0; a < 3; ++a) job.in[a] = windows[a].size, job.out[a] = windows[a].count;
  }
}

LaunchConfig plan_launch(const Windows& windows, int items, int inner, bool folded,
                         int most_parts) {
  const int taps = most_taps(windows);
  auto can_grow = [&](int64_t sharing) { return taps >= 2 * kLeastShare * sharing; };
  auto is_idle = [&](int64_t sharing) { return items * sharing < (folded ? 2 : 1) * kBusyThreads; };
  LaunchConfig config{1, 1, 1, 1};
  while (config.beside < 32 && 2 * config.beside <= inner) config.beside *= 2;
  // A warp must read few cache lines: by its channels, or else by its teams.
  const int line = std::min(config.beside, 8);
  while (can_grow(config.team) && config.team * config.beside < 32 &&
         4 * config.team < apart(windows))
    config.team *= 2;
  while (can_grow(config.team) && is_idle(config.team) && config.team * line < kMaxPoolThreads)
    config.team *= 2;
  if (config.team == 1) return {256, 1, 1, 1};

  const int threads = std::max(256, config.team * line);
  config.beside = std::min(config.beside, threads / config.team);
  config.groups = std::min(threads / config.team / config.beside, 64);
  if (is_idle(2 * config.team))
    while (2 * config.parts <= most_parts && can_grow(4 * config.team * config.parts) &&
           is_idle(config.team * config.parts / 2))
      config.parts *= 2;
  return config;
}

int plan_strip(const Job& job, const Windows& windows, int lanes, bool along_channels) {
  constexpr int kLongestRing = 24;  // fits the shared memory that every block may have
  const Window& walk = windows[0];
  const double slab = double(windows[1].kernel) * windows[2].kernel;
  for (const Window& w : windows.axis)
    if (w.is_adaptive()) return 0;
  if (walk.dilation > 1 || walk.kernel > kLongestRing || slab > kMaxSmallTaps) return 0;
  if (!reads_few_lines(job, windows)) return 0;
  // Threads that walk cannot trade their indices to store them in runs.
  if (along_channels && job.indices && !job.compact && slab * walk.kernel <= kMaxSmallTaps)
    return 0;

  // Strips up to the window's length save the most, so they may leave some of the GPU idle.
  const int spare = job.y_count() / lanes / (kBusyThreads / 2);
  const int longest =
      std::clamp(std::max(spare / 2, std::min(spare, walk.kernel)), 1, 4 * walk.kernel);
  const int strip = ceil_div(walk.count, ceil_div(walk.count, longest));
  // In instructions for one lane of one output.
  const double tap = along_channels ? 3 : 7, from_ring = 2.5;
  const double slabs = ((strip - 1.0) * walk.stride + walk.kernel) / strip;
  return slabs * slab * tap + walk.kernel * from_ring < 0.7 * walk.kernel * slab * tap ? strip : 0;
}

bool suits_small_pool(const Job& job, const Windows& windows) {
  double taps = 1;
  for (const Window& w : windows.axis) taps *= w.is_adaptive() ? INT_MAX : w.kernel;
  constexpr int kManyOutputs = 1 << 18;
  return taps <= 16 ||
         (taps <= kMaxSmallTaps && job.y_count() >= kManyOutputs && reads_few_lines(job, windows));
}

}  // namespace unpool::cuda
