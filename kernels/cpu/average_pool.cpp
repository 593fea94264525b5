// Adaptive average pooling and its gradient, a row of y at a time.
#include <numeric>
#include <vector>

#include "core/kernels.h"
#include "cpu/rows.h"
#include "cpu/sums.h"

namespace unpool::cpu {
namespace {

int length(Span span) { return span.end - span.begin; }

std::vector<Span> all_taps(const Window& window) {
  std::vector<Span> spans(window.count);
  for (int j = 0; j < window.count; ++j) spans[j] = window.taps(j);
  return spans;
}

template <class T, class Total>
void add(const T* __restrict terms, size_t count, Total* __restrict totals) {
  for (size_t i = 0; i < count; ++i) totals[i] += terms[i];
}

// Adds up the rows of a band of windows, and then the columns of each window.
template <class T>
void average_rows(const Job& job, const Device& device) {
  const Windows windows = adaptive_windows(job.in, job.out);
  const std::vector<Span> columns = all_taps(windows[2]);
  const size_t inner = job.inner, x_row = job.in[2] * inner, y_row = job.out[2] * inner;
  const int rows = job.outer * job.out[0] * job.out[1];
  parallel_ranges(device, rows, bytes_moved(job), [&](int begin, int end) {
    Sums<T> sums(job);
    std::vector<T> band;
    std::vector<double> totals;  // a row of a signal can be too long for float
    RowCursor at(job.out, begin);
    for (int row = begin; row < end; ++row, at.advance(job.out)) {
      const Span deep = windows[0].taps(at.d), high = windows[1].taps(at.h);
      band.assign(x_row, 0);
      for (int d = deep.begin; d < deep.end; ++d) {
        for (int h = high.begin; h < high.end; ++h) {
          const size_t source = (at.outer * job.in[0] + d) * job.in[1] + h;
          add(sums.terms(source * x_row, x_row), x_row, band.data());
        }
      }
      T* y = sums.start(row * y_row, y_row);
      for (Span wide : columns) {
        const double taps = length(deep) * length(high) * length(wide);
        if (inner == 1) {
          *y++ = T(std::accumulate(&band[wide.begin], band.data() + wide.end, 0.0) / taps);
          continue;
        }
        totals.assign(inner, 0);
        for (int w = wide.begin; w < wide.end; ++w) add(&band[w * inner], inner, totals.data());
        for (double total : totals) *y++ = T(total / taps);
      }
      sums.finish();
    }
  });
}

template <class T>
void spread_rows(const Job& job, const Device& device) {
  const Windows windows = adaptive_windows(job.out, job.in);
  const std::vector<Span> columns = all_taps(windows[2]);
  const size_t inner = job.inner, x_row = job.in[2] * inner, y_row = job.out[2] * inner;
  const int rows = job.outer * job.out[0] * job.out[1];
  parallel_ranges(device, rows, bytes_moved(job), [&](int begin, int end) {
    Sums<T> sums(job);
    RowCursor at(job.out, begin);
    for (int row = begin; row < end; ++row, at.advance(job.out)) {
      const Span deep = windows[0].meeting({at.d, at.d + 1});
      const Span high = windows[1].meeting({at.h, at.h + 1});
      T* __restrict y = sums.start(row * y_row, y_row);
      for (int d = deep.begin; d < deep.end; ++d) {
        for (int h = high.begin; h < high.end; ++h) {
          const int band = length(windows[0].taps(d)) * length(windows[1].taps(h));
          const size_t source = (at.outer * job.in[0] + d) * job.in[1] + h;
          const T* __restrict dy = sums.terms(source * x_row, x_row);
          for (Span wide : columns) {
            const T share = T(1) / T(band * length(wide));
            if (inner == 1) {
              for (int w = wide.begin; w < wide.end; ++w) y[w] += *dy * share;
            } else {
              for (int w = wide.begin; w < wide.end; ++w)
                for (size_t c = 0; c < inner; ++c) y[w * inner + c] += dy[c] * share;
            }
            dy += inner;
          }
        }
      }
      sums.finish();
    }
  });
}

}  // namespace

void average_pool(const Job& job, const Device& device) {
  (job.dtype == UNPOOL_FLOAT64 ? average_rows<double> : average_rows<float>)(job, device);
}

void average_pool_grad(const Job& job, const Device& device) {
  (job.dtype == UNPOOL_FLOAT64 ? spread_rows<double> : spread_rows<float>)(job, device);
}

}  // namespace unpool::cpu
