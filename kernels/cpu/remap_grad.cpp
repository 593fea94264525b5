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

template <class T>
void add_row(const T* __restrict terms, const std::vector<int>& sources, size_t inner,
             T* __restrict sums) {
  if (inner == 1) {
    for (int source : sources) sums[source] += *terms++;
  } else {
    for (int source : sources)
      for (size_t c = 0; c < inner; ++c) sums[source * inner + c] += *terms++;
  }
}

template <class T>
void sum_rows(const Job& job, const SourceTable& table, const Device& device) {
  Copies deep(sources_of(table, 0, job.in[0]), job.out[0]);
  Copies high(sources_of(table, 1, job.in[1]), job.out[1]);
  std::vector<int> sources = sources_of(table, 2, job.in[2]);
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
          add_row(sums.terms(copy * x_row, x_row), sources, job.inner, y);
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
