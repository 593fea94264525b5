// Max pooling. Windows made of long stretches of x are scanned here; pool_channels.h and
// pool_tile.h have the rest.
#pragma once

#include "cpu/vector/pool_channels.h"
#include "cpu/vector/pool_tile.h"

namespace unpool::cpu {
namespace {

template <class T, class Limits = std::numeric_limits<T>>
constexpr T kLowest = Limits::has_infinity ? -Limits::infinity() : Limits::lowest();

// As many of a vector's elements as there are, and then the lowest value.
template <class T>
Vector<T> load_last(const T* x, int count) {
  return iota<Tag<T>>() < count ? load(x) : splat(kLowest<T>);
}

// The best of the stretches that it is given, in row-major order.
template <class T>
class Scan {
  using I = Tag<T>;
  static constexpr int kWidth = kLanes<T>;

 public:
  explicit Scan(int first_index) : best_{splat(kLowest<T>), splat<I>(first_index)} {}

  __attribute__((always_inline)) void add(const T* x, int index, int count) {
    Vector<I> tag = iota<I>() + index;
    int i = 0;
    // Pairs are settled first, which halves the chain of dependent steps.
    for (; i + 2 * kWidth <= count; i += 2 * kWidth, tag += 2 * kWidth) {
      prefetch(x + i, 512);
      Best<T> pair{load(x + i), tag};
      pair.follow_with({load(x + i + kWidth), tag + kWidth});
      best_.follow_with(pair);
    }
    for (; i < count; i += kWidth, tag += kWidth)
      best_.follow_with({load_last(x + i, count - i), tag});
  }

  std::pair<T, I> result() const {
    Best<T> best = best_.flipped();
#pragma GCC unroll 3
    for (int distance = kWidth / 2; distance > 0; distance /= 2) {
      Vector<I> picks = iota<I>() ^ distance;
      best.merge({shuffle(best.value, picks), shuffle(best.tag, picks)});
    }
    return {best.value[0], best.flipped().tag[0]};
  }

 private:
  Best<T> best_;
};

// Their largest value alone. It gives 0 where only a Scan can tell: a zero's sign, or which NaN.
template <class T>
class BareScan {
  static constexpr int kWidth = kLanes<T>;

 public:
  explicit BareScan(int) {}

  __attribute__((always_inline)) void add(const T* x, int, int count) {
    Vector<T> largest = splat(kLowest<T>), sum{};  // the members would not stay in registers
    int i = 0;
    for (; i + 4 * kWidth <= count; i += 4 * kWidth) {
      prefetch(x + i, 512), prefetch(x + i + 2 * kWidth, 512);
      Vector<T> a = load(x + i), b = load(x + i + kWidth);
      Vector<T> c = load(x + i + 2 * kWidth), d = load(x + i + 3 * kWidth);
      largest = larger(largest, larger(larger(a, b), larger(c, d)));
      if constexpr (std::is_floating_point_v<T>) sum += (a + b) + (c + d);
    }
    for (; i < count; i += kWidth) {
      Vector<T> a = load_last(x + i, count - i);
      largest = larger(largest, a);
      if constexpr (std::is_floating_point_v<T>) sum += a;
    }
    largest_ = larger(largest_, largest), sum_ += sum;
  }

  T result() const {
    Vector<T> largest = largest_;
#pragma GCC unroll 3
    for (int distance = kWidth / 2; distance > 0; distance /= 2)
      largest = larger(largest, shuffle(largest, iota<Tag<T>>() ^ distance));
    return any(sum_ != sum_) ? 0 : largest[0];
  }

 private:
  Vector<T> largest_ = splat(kLowest<T>), sum_{};
};

// How many of the last axes a window's stretches run through. They run on into an axis when they
// hold all of the axes after it.
inline int joined_axes(const Windows& windows) {
  int axis = 2;
  for (; axis > 0 && windows[axis - 1].dilation == 1; --axis) {
    Span taps = windows[axis].taps(0);
    if (windows[axis].count > 1 || taps.end - taps.begin < windows[axis].size) break;
  }
  return 3 - axis;
}

inline bool has_long_stretches(const Job& job, const Windows& windows) {
  if (job.inner > 1 || job.compact || windows[2].dilation > 1) return false;
  int length = 1, stretches = 1, joined = joined_axes(windows);
  for (int axis = 0; axis < 3; ++axis)
    (axis >= 3 - joined ? length : stretches) *= std::min(windows[axis].kernel, job.in[axis]);
  return length >= (joined > 1 ? 8 : 16) && length / 2 >= stretches;
}

// One window, as `length` elements from each of the rows that `ds` and `hs` give.
struct Stretches {
  Span ds, hs;
  int w, length;

  Stretches(const Windows& windows, int joined, const RowCursor& row, int j)
      : ds(windows[0].taps(row.d)), hs(windows[1].taps(row.h)) {
    Span ws = windows[2].taps(j);
    w = ws.begin, length = ws.end - ws.begin;
    if (joined > 1) length *= std::exchange(hs.end, hs.begin + 1) - hs.begin;
    if (joined > 2) length *= std::exchange(ds.end, ds.begin + 1) - ds.begin;
  }

  template <template <class> class Scanner, class T>
  auto scan(const Windows& windows, int outer, Reader& reader, Scratch<char>& scratch) const {
    constexpr int kChunk = 2048;
    auto start = [&](int d, int h) { return (d * windows[1].size + h) * windows[2].size + w; };
    Scanner<T> scan(start(ds.begin, hs.begin));
    if (ds.end - ds.begin == 1 && hs.end - hs.begin == 1 && length <= kChunk) {
      int index = start(ds.begin, hs.begin);
      scan.add(reader.widened<T>(outer, index, length, scratch), index, length);
      return scan.result();
    }
    for (int d = ds.begin; d < ds.end; d += windows[0].dilation) {
      for (int h = hs.begin; h < hs.end; h += windows[1].dilation) {
        for (int done = 0; done < length; done += kChunk) {
          int index = start(d, h) + done, count = std::min(kChunk, length - done);
          scan.add(reader.widened<T>(outer, index, count, scratch), index, count);
        }
      }
    }
    return scan.result();
  }
};

template <class T>
void pool_stretches(const Job& job, const Windows& windows, const Device& device) {
  parallel_ranges(device, job.y_count(), bytes_moved(job), [&](int begin, int end) {
    const int joined = joined_axes(windows);
    const bool is_global = volume(job.out) == 1;
    auto* indices = static_cast<int64_t*>(job.indices);
    Reader reader(job);
    Scratch<char> scratch;
    std::vector<T> values(end - begin);
    RowCursor row(job.out, begin / job.out[2]);
    Stretches window(windows, joined, row, 0);
    for (int o = begin, j = begin % job.out[2]; o < end; ++o) {
      if (!is_global) window = Stretches(windows, joined, row, j);
      T value = indices ? 0 : window.scan<BareScan, T>(windows, row.outer, reader, scratch);
      if (value == 0) {
        auto [best, index] = window.scan<Scan, T>(windows, row.outer, reader, scratch);
        value = best;
        if (indices) indices[o] = index;
      }
      values[o - begin] = value;
      if (++j == job.out[2]) j = 0, row.advance(job.out);
    }
    narrow(job.dtype, values.data(), values.size(),
           static_cast<char*>(job.y) + size_t(begin) * element_size(job.dtype));
  });
}

// Planes whose windows tile their height are one tall plane, unless indices or a stage tell them
// apart. Small ones then share the work of setting up a stack of rows.
inline void join_planes(Job& job, Windows& windows) {
  Window& high = windows[1];
  if ((job.indices && (!job.compact || job.planar_indices)) || job.stage.is_active() ||
      windows[0].size > 1 || windows[0].count > 1 || high.pad > 0 || high.reach() > high.stride ||
      int64_t{high.count} * high.stride != high.size)
    return;
  job.in[1] = high.size *= job.outer;
  job.out[1] = high.count *= job.outer;
  job.outer = 1;
}

template <class T>
void pool_as(Job job, Windows windows, const Device& device) {
  if (has_long_stretches(job, windows)) return pool_stretches<T>(job, windows, device);
  join_planes(job, windows);
  pool_tiles<T>(job, windows, device);
}

inline void run_max_pool(const Job& job, const Windows& windows, const Device& device) {
  if (pool_channels(job, windows, device)) return;
  switch (job.dtype) {
    case UNPOOL_INT64: return pool_as<int64_t>(job, windows, device);
    case UNPOOL_INT32:
    case UNPOOL_FLOAT64: return pool_as<double>(job, windows, device);
    default: return pool_as<float>(job, windows, device);
  }
}

}  // namespace
}  // namespace unpool::cpu
