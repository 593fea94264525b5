// The gradient of an unpool. The workspace holds, for each element of x that an index names, the
// last position that names it.
#include "core/kernels.h"
#include "cuda/common.cuh"

namespace unpool::cuda {
namespace {

enum Stage { kClear, kClaim, kGather };

struct GatherParams {
  const void* x;
  void* y;
  const int64_t* indices;
  IndexLayout index_layout;
  int* claims;
  Divisor inner, positions;
  int count, in;
  Fault fault;
  int stage;
};

template <class W>
__global__ __launch_bounds__(kThreads) void gather_last_kernel(const GatherParams p) {
  const unsigned item = blockIdx.x * kThreads + threadIdx.x;
  if (item >= p.count) return;
  unsigned outer = item;
  const int channel = p.inner.take(outer), position = p.positions.take(outer);
  const int index = narrow_index(p.indices[p.index_layout.at(outer, position, channel)]);
  const bool valid = unsigned(index) < p.in;
  const unsigned at = (outer * p.in + index) * p.inner.value + channel;
  if (p.stage == kGather) {
    bool last = valid && p.claims[at] == position;
    static_cast<W*>(p.y)[item] = last ? static_cast<const W*>(p.x)[at] : 0;
    if (!valid) p.fault.raise();
  } else if (valid && p.stage == kClaim) {
    atomicMax(p.claims + at, position);
  } else if (valid) {
    p.claims[at] = 0;
  }
}

}  // namespace

void gather_last(const Job& job, const Device& device) {
  GatherParams p{job.x,
                 job.y,
                 static_cast<const int64_t*>(job.indices),
                 {job, job.out},
                 static_cast<int*>(device.workspace),
                 job.inner,
                 volume(job.out),
                 job.y_count(),
                 volume(job.in),
                 Fault(device)};
  with_word(element_size(job.dtype), [&](auto word) {
    for (p.stage = kClear; p.stage <= kGather; ++p.stage)
      launch(gather_last_kernel<decltype(word)>, p, device, ceil_div(p.count, kThreads));
  });
}

}  // namespace unpool::cuda
