// Small sliding windows. All threads step through one table of taps, and each skips those that
// fall in the padding.
#pragma once

#include "cuda/pool.cuh"

namespace unpool::cuda {

struct TapTable {
  Windows windows;
  Axes<Divisor> dilation;
  // Tap (z, y, x) is bit z * weight[0] + y * weight[1] + x. `pattern` has an axis's multiples.
  Axes<int> weight;
  Axes<uint64_t> pattern{};
  int taps = 1;
  // Of each tap: its place in the plane from the window's origin; and that again, or its code.
  int offset[kMaxSmallTaps]{}, tag[kMaxSmallTaps]{};

  TapTable(const Windows& given, bool compact) : windows(given) {
    int64_t stride = 1;
    for (int a = 2; a >= 0; stride *= windows[a--].size) {
      const Window& w = windows[a];
      dilation[a] = w.dilation;
      weight[a] = taps;
      for (int k = 0; k < w.kernel; ++k) {
        pattern[a] |= uint64_t{1} << k * taps;
        for (int t = 0; t < taps; ++t)
          offset[k * taps + t] = int(offset[t] + k * w.dilation * stride);
      }
      taps *= w.kernel;
    }
    for (int t = 0; t < taps; ++t) tag[t] = compact ? t : offset[t];
  }
};

// One thread's window.
struct TableWindow {
  uint64_t inside = 1;  // a bit for each tap
  unsigned origin = 0;

  __device__ TableWindow(const TapTable& table, const Axes<int>& at) {
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      const Window& w = table.windows[a];
      if (a < 2 && w.size == 1 && w.kernel == 1) continue;
      const int start = w.origin(at[a]), weight = table.weight[a];
      const int first = table.dilation[a].divide(max(w.dilation - 1 - start, 0));
      const int last = min(int(table.dilation[a].divide(w.size - 1 - start)), w.kernel - 1);
      inside *= table.pattern[a] >> (w.kernel - 1 - last + first) * weight << first * weight;
      origin = origin * w.size + start;
    }
  }

  // The best of its taps, read `shift` positions further on.
  template <class L, class Staged>
  __device__ auto best(const TapTable& table, const void* x, const L& lanes, const Staged& staged,
                       unsigned shift = 0) const {
    constexpr int kBatch = 4;  // taps loaded before any is compared
    using B = Running<typename L::T, L::kCount>;
    B running = B::of(lowest<typename L::T, L::kCount>(), table.tag[__ffsll(inside) - 1]);
    uint64_t left = inside;
#pragma unroll 1
    for (int t = 0; t < table.taps; t += kBatch, left >>= kBatch) {
      typename L::Values values[kBatch];
#pragma unroll
      for (int u = 0; u < kBatch; ++u)
        if (left >> u & 1) values[u] = lanes.load(x, origin + shift + table.offset[t + u]);
#pragma unroll
      for (int u = 0; u < kBatch; ++u)
        if (left >> u & 1) running.follow_with(B::of(staged(values[u]), table.tag[t + u]));
    }
    return running;
  }
};

// Calls body(Tag<Lanes>, std::bool_constant<staged>) if there are kernels for the job's type and
// its indices, as offsets within a window, fit their tags. Gives whether it did, and body agreed.
template <class Body>
bool with_table_lanes(const Job& job, const Windows& windows, Body body) {
  int64_t last = 0;
  for (const Window& w : windows.axis) last = last * w.size + w.reach() - 1;
  bool launched = false;
  auto attempt = [&](auto lanes, auto staged) {
    using L = typename decltype(lanes)::Type;
    if (!job.indices || job.compact || last <= Running<typename L::T, L::kCount>::kMaxTag)
      launched = body(lanes, staged);
  };
  if (job.stage.is_active()) {
    with_stage_type(job.dtype, [&](auto type) {
      with_lanes<decltype(type), 4>(job, [&](auto lanes) { attempt(lanes, std::true_type()); });
    });
  } else {
    with_tuned_type(job.dtype, [&](auto type) {
      using T = decltype(type);
      // Three planes are one colour image.
      with_lanes<T, kLanes<T>, 3>(job, [&](auto lanes) { attempt(lanes, std::false_type()); });
    });
  }
  return launched;
}

}  // namespace unpool::cuda
