// Zeroes a band of y that fits the cache, and scatters into it from the windows that meet it.
//
// An unpool's index may lie outside its window, where its band would not look for it. Such a stray
// is noticed, and the job is then redone with whole planes as bands.
#include <atomic>

#include "cpu/indices.h"
#include "cpu/sums.h"

namespace unpool::cpu {
namespace {

constexpr int64_t kBandBytes = 16 << 10;

// Planes are cut across `axis`, before which all sizes are 1.
struct Bands {
  int axis, thickness, count;

  static Bands whole(const Job& job) { return {0, job.out[0], 1}; }

  static Bands cut(const Job& job, const Windows& windows) {
    int axis = 0;
    while (axis < 2 && job.in[axis] == 1 && job.out[axis] == 1) ++axis;
    const Window& window = windows[axis];
    int64_t layer = int64_t{volume(job.out) / window.size} * job.inner * element_size(job.dtype);
    // Windows that lie in two bands are read twice, so keep them few.
    int64_t step = window.reach(), least = window.overlaps() || window.pad ? 8 * step : step;
    int64_t thickness = std::max(ceil_div(kBandBytes / layer, step) * step, least);
    thickness = std::min<int64_t>(thickness, window.size);
    return {axis, int(thickness), ceil_div(window.size, int(thickness))};
  }
};

template <class T, bool kAdds, class Indices>
class Scatter {
 public:
  Scatter(const Job& job, const Windows& windows, const Indices& indices, Bands bands)
      : job_(job),
        window_(windows[bands.axis]),
        indices_(indices),
        bands_(bands),
        layout_(job, job.in),
        layer_(volume(job.out) / job.out[bands.axis]) {}

  // False if there was a stray.
  bool run(const Device& device) {
    parallel_ranges(device, job_.outer * bands_.count, bytes_moved(job_), [&](int begin, int end) {
      Sums<T> sums(job_);
      for (int item = begin; item < end && !has_stray_; ++item)
        fill(item / bands_.count, item % bands_.count, sums);
    });
    return !has_stray_;
  }

 private:
  void fill(int outer, int band, Sums<T>& sums) {
    int start = band * bands_.thickness;
    Span layers{start, start + std::min(bands_.thickness, window_.size - start)};
    Axes<Span> js{{{0, job_.in[0]}, {0, job_.in[1]}, {0, job_.in[2]}}};
    // The outermost bands also take the windows that miss y, so that every index is looked at.
    if (band > 0) js[bands_.axis].begin = std::min(window_.meeting(layers).begin, window_.count);
    if (band + 1 < bands_.count) js[bands_.axis].end = window_.meeting(layers).end;

    Span owned{layers.begin * layer_, layers.end * layer_}, ws = js[2];
    size_t inner = job_.inner;
    T* y = sums.start((size_t(outer) * volume(job_.out) + owned.begin) * inner,
                      (owned.end - owned.begin) * inner);
    for (int d = js[0].begin; d < js[0].end; ++d) {
      for (int h = js[1].begin; h < js[1].end && ws.begin < ws.end; ++h) {
        int position = (d * job_.in[1] + h) * job_.in[2] + ws.begin;
        const T* x =
            sums.terms(outer * layout_.slice + position * inner, (ws.end - ws.begin) * inner);
        size_t slot = layout_.at(outer, position, 0);
        inner == 1 ? scatter_row<true>(d, h, ws, x, slot, y, owned)
                   : scatter_row<false>(d, h, ws, x, slot, y, owned);
      }
    }
    sums.finish();
  }

  // `y` starts at the first of the positions that the band owns.
  template <bool kOneChannel>
  __attribute__((noinline)) void scatter_row(int d, int h, Span ws, const T* x, size_t slot, T* y,
                                             Span owned) {
    const auto index_at = indices_.row(d, h);
    const size_t inner = kOneChannel ? 1 : job_.inner, channel_step = layout_.channel_step;
    const size_t position_step = kOneChannel ? 1 : layout_.position_step;
    const unsigned count = owned.end - owned.begin;
    // `n` elements that follow each other in x. All are read before one is stored, because a CPU
    // that does not speculate past stores would otherwise wait for each address in turn.
    auto put = [&](auto group, int w, size_t c) __attribute__((always_inline)) {
      constexpr int n = decltype(group)::value;
      unsigned at[n];
      T values[n];
      size_t first = size_t(w - ws.begin);
#pragma GCC unroll 4
      for (int i = 0; i < n; ++i) {
        size_t step = kOneChannel ? i : (c + i) * channel_step;
        at[i] =
            index_at(slot + first * position_step + step, kOneChannel ? w + i : w) - owned.begin;
        values[i] = x[first * inner + c + i];
      }
#pragma GCC unroll 4
      for (int i = 0; i < n; ++i) {
        if (__builtin_expect(at[i] < count, 1)) {
          T& target = y[at[i] * inner + (kOneChannel ? 0 : c + i)];
          target = kAdds ? target + values[i] : values[i];
        } else if (std::is_same_v<Indices, AnyIndex>) {
          check_window(at[i] + owned.begin, {{d, h, kOneChannel ? w + i : w}});
        }
      }
    };
    constexpr Constant<4> kFour;
    constexpr Constant<1> kOne;
    int w = ws.begin;
    for (; kOneChannel && w + kFour <= ws.end; w += kFour) put(kFour, w, 0);
    for (; w < ws.end; ++w) {
      size_t c = 0;
      for (; c + kFour <= inner; c += kFour) put(kFour, w, c);
      for (; c < inner; ++c) put(kOne, w, c);
    }
  }

  __attribute__((noinline)) void check_window(int index, Axes<int> j) {
    Span extent = window_.taps(j[bands_.axis]);
    if (index < int64_t{extent.begin} * layer_ || index >= int64_t{extent.end} * layer_)
      has_stray_.store(true, std::memory_order_relaxed);
  }

  const Job& job_;
  const Window& window_;
  const Indices& indices_;
  Bands bands_;
  IndexLayout layout_;
  int layer_;  // positions per step along the cut axis
  std::atomic<bool> has_stray_{false};
};

template <class T, bool kAdds, class Indices>
void scatter_as(const Job& job, const Windows& windows, const Device& device) {
  auto run = [&](const auto& indices) {
    for (Bands bands : {Bands::cut(job, windows), Bands::whole(job)})
      if (Scatter<T, kAdds, std::decay_t<decltype(indices)>>(job, windows, indices, bands)
              .run(device))
        return;
  };
  job.compact ? run(Code(job, windows)) : run(Indices(job, windows));
}

}  // namespace

void scatter(const Job& job, const Windows& windows, Collision collision, const Device& device) {
  if (collision != Collision::kSum) {
    with_word(job.dtype, [&](auto word) {
      scatter_as<decltype(word), false, AnyIndex>(job, windows, device);
    });
  } else if (job.dtype == UNPOOL_FLOAT64) {
    scatter_as<double, true, WindowIndex>(job, windows, device);
  } else {
    scatter_as<float, true, WindowIndex>(job, windows, device);
  }
}

}  // namespace unpool::cpu
