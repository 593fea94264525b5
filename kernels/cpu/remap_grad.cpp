// Each row of y adds up the rows of x that were copied from it.
#include <numeric>

#include "cpu/sums.h"

namespace unpool::cpu {
namespace {

std::vector<int> sources_of(const SourceTable& table, int axis, int count) {
  std::vector<int> sources(count);
  table.fill(axis, 0, count, sources.data());
  return sources;
}

// For each source on an axis, the positions that copy it, in ascending order.
class Copies {
 public:
  Copies(const std::vector<int>& sources, int size) : starts_(size + 1), copies_(sources.size()) {
    for (int source : sources) ++starts_[source];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (int o = int(sources.size()); o--;) copies_[--starts_[sources[o]]] = o;
  }

  const int* begin(int source) const { return copies_.data() + starts_[source]; }
  const int* end(int source) const { return begin(source + 1); }

 private:
  std::vector<int> starts_, copies_;
};

// A part of a row of x whose positions are `copies` copies of each of `count` consecutive sources.
struct Stretch {
  int source, count, copies;
};

std::vector<Stretch> stretches_of(const std::vector<int>& sources) {
  std::vector<Stretch> stretches;
  for (size_t at = 0; at < sources.size();) {
    const int source = sources[at];
    int copies = 1;
    while (++at < sources.size() && sources[at] == source) ++copies;
    Stretch* last = stretches.empty() ? nullptr : &stretches.back();
    if (last && last->copies == copies && last->source + last->count == source)
      ++last->count;
    else
      stretches.push_back({source, 1, copies});
  }
  return stretches;
}

// With constants for `inner` and `copies`, the compiler makes vector code of this.
template <class T, class Inner, class Count>
void add_stretch(const T* __restrict terms, size_t count, Inner inner, Count copies,
                 T* __restrict sums) {
  for (size_t i = 0; i < count; ++i)
    for (int k = 0; k < copies; ++k)
      for (size_t c = 0; c < size_t(inner); ++c)
        sums[i * inner + c] += terms[(i * copies + k) * inner + c];
}

template <class T>
void add_row(const T* terms, const std::vector<Stretch>& stretches, size_t inner, T* row) {
  for (auto [source, count, copies] : stretches) {
    T* sums = row + source * inner;
    if (copies == 1)
      add_stretch(terms, count * inner, Constant<1>(), Constant<1>(), sums);
    else if (inner > 1)
      add_stretch(terms, count, inner, copies, sums);
    else if (copies == 2)
      add_stretch(terms, count, Constant<1>(), Constant<2>(), sums);
    else
      add_stretch(terms, count, Constant<1>(), copies, sums);
    terms += count * inner * copies;
  }
}

template <class T>
void sum_rows(const Job& job, const SourceTable& table, const Device& device) {
  Copies deep(sources_of(table, 0, job.in[0]), job.out[0]);
  Copies high(sources_of(table, 1, job.in[1]), job.out[1]);
  const std::vector<Stretch> stretches = stretches_of(sources_of(table, 2, job.in[2]));
  size_t x_row = job.in[2] * job.inner, y_row = job.out[2] * job.inner;
  int rows = job.outer * job.out[0] * job.out[1];
  parallel_ranges(device, rows, bytes_moved(job), [&](int begin, int end) {
    Sums<T> sums(job);
    RowCursor at(job.out, begin);
    for (int row = begin; row < end; ++row, at.advance(job.out)) {
      T* y = sums.start(row * y_row, y_row);
      for (const int* d = deep.begin(at.d); d < deep.end(at.d); ++d) {
        for (const int* h = high.begin(at.h); h < high.end(at.h); ++h) {
          int copy = (at.outer * job.in[0] + *d) * job.in[1] + *h;
          add_row(sums.terms(copy * x_row, x_row), stretches, job.inner, y);
        }
      }
      sums.finish();
    }
  });
}

}  // namespace

void remap_grad(const Job& job, const SourceTable& table, const Device& device) {
  (job.dtype == UNPOOL_FLOAT64 ? sum_rows<double> : sum_rows<float>)(job, table, device);
}

}  // namespace unpool::cpu
