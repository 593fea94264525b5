// The CPU's kernels for a sample past kMaxElements; see core/slabs.h.
#include <cstring>

#include "cpu/indices.h"

namespace unpool::cpu {

void shift_indices(const Job& job, int by, const Device&) {
  auto* indices = static_cast<int64_t*>(job.indices);
  for (int i = 0, count = job.y_count(); i < count; ++i) indices[i] += by;
}

void unpool_large(const Job& job, const Device&) {
  const AnyIndex index_at(job, volume(job.out));
  const size_t inner = job.inner, count = volume(job.in) * inner;
  std::memset(job.y, 0, volume(job.out) * inner * element_size(job.dtype));
  with_word(job.dtype, [&](auto word) {
    const auto* x = static_cast<const decltype(word)*>(job.x);
    auto* y = static_cast<decltype(word)*>(job.y);
    for (size_t first = 0; first < count; first += inner)
      for (size_t c = 0; c < inner; ++c) y[index_at(first + c) * inner + c] = x[first + c];
  });
}

}  // namespace unpool::cpu
