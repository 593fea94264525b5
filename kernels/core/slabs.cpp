#include "core/slabs.h"

#include "core/kernels.h"

namespace unpool {

void run_max_pool(const Job& job, const Windows& windows, const Device& device) {
  if (!needs_slabs(job)) {
    UNPOOL_LAUNCH(device, max_pool, job, windows)
    return;
  }
  const int axis = slab_axis(job);
  const Window& whole = windows[axis];
  for (int j = 0; j < whole.count; ++j) {
    Span from = whole.taps(j);
    Windows one = windows;
    if (whole.is_adaptive()) {
      one[axis] = Window::adaptive(from.end - from.begin, 1);
    } else {  // the window keeps its pad, so that codes keep their numbers
      from.begin = std::max(whole.origin(j), 0);
      one[axis].size = from.end - from.begin, one[axis].count = 1;
      one[axis].pad = from.begin - whole.origin(j);
    }
    const Job slab = slab_job(job, from, j);
    UNPOOL_LAUNCH(device, max_pool, slab, one)
    if (!job.indices || job.compact) continue;
    UNPOOL_LAUNCH(device, shift_indices, slab, from.begin * (volume(job.in) / whole.size))
  }
}

void run_average_pool(const Job& job, const Device& device) {
  if (!needs_slabs(job)) {
    UNPOOL_LAUNCH(device, average_pool, job)
    return;
  }
  const Window whole = adaptive_windows(job.in, job.out)[slab_axis(job)];
  for (int j = 0; j < whole.count; ++j) {
    UNPOOL_LAUNCH(device, average_pool, slab_job(job, whole.taps(j), j))
  }
}

}  // namespace unpool
