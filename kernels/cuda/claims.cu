// Unpooling and its gradient for indices that may point anywhere in their plane. The workspace has
// an int for each unpooled element. Each pooled element "claims" the one that it points to by
// writing its own position there with atomicMax, so the last of equal indices wins.
#include "cuda/scatter.cuh"

namespace unpool::cuda {
namespace {

// Each stage is one launch. The first three have a thread for each pooled element, and the others
// for each unpooled one.
enum Stage { kClear, kClaim, kGather, kClearAll, kPlace };

struct ClaimParams {
  const void* x;
  void* y;
  const int64_t* indices;
  IndexLayout index_layout;
  int* claims;  // 0, or one more than the pooled position
  Divisor inner, pooled, unpooled;
  Fault fault;
  int stage, count;
  const uint8_t* needed;  // if not null, nothing is to be done unless this is set
};

template <class W>
__device__ void run_stage(const ClaimParams& p, unsigned item) {
  if (p.stage == kClearAll) return void(p.claims[item] = 0);
  const W* x = static_cast<const W*>(p.x);
  W* y = static_cast<W*>(p.y);
  unsigned outer = item;
  const int channel = p.inner.take(outer);
  if (p.stage == kPlace) {
    const int claim = p.claims[item], first = p.unpooled.divide(outer) * p.pooled.value;
    y[item] = claim ? x[(first + claim - 1) * p.inner.value + channel] : 0;
    return;
  }

  const int position = p.pooled.take(outer);
  const int index = narrow_index(p.indices[p.index_layout.at(outer, position, channel)]);
  const bool valid = unsigned(index) < p.unpooled.value;
  const unsigned at = (outer * p.unpooled.value + index) * p.inner.value + channel;
  if (p.stage == kGather) {
    y[item] = valid && p.claims[at] == position + 1 ? x[at] : 0;
  } else if (p.stage == kClaim) {
    valid ? void(atomicMax(p.claims + at, position + 1)) : p.fault.raise();
  } else if (valid) {
    p.claims[at] = 0;
  }
}

template <class W>
__global__ __launch_bounds__(kThreads) void claims_kernel(const ClaimParams p) {
  if (p.needed && !*p.needed) return;
  for (unsigned item = blockIdx.x * kThreads + threadIdx.x; item < p.count;
       item += kResidentThreads)
    run_stage<W>(p, item);
}

void run_stages(const Job& job, const Axes<int>& pooled, const Axes<int>& unpooled,
                std::initializer_list<Stage> stages, const uint8_t* needed, const Fault& fault,
                const Device& device) {
  ClaimParams p{job.x,
                job.y,
                static_cast<const int64_t*>(job.indices),
                {job, pooled},
                static_cast<int*>(device.workspace),
                job.inner,
                volume(pooled),
                volume(unpooled),
                fault};
  p.needed = needed;
  for (Stage stage : stages) {
    p.stage = stage;
    p.count = job.outer * volume(stage >= kClearAll ? unpooled : pooled) * job.inner;
    with_word(element_size(job.dtype), [&](auto word) {
      launch(claims_kernel<decltype(word)>, p, device,
             ceil_div(std::min(p.count, kResidentThreads), kThreads));
    });
  }
}

}  // namespace

void gather_last(const Job& job, const Device& device) {
  const Fault fault(job, device);
  run_stages(job, job.out, job.in, {kClear, kClaim, kGather}, nullptr, fault, device);
  fault.invalidate_output(job, device);
}

void scatter_by_claims(const Job& job, const uint8_t* needed, const Fault& fault,
                       const Device& device) {
  run_stages(job, job.in, job.out, {kClearAll, kClaim, kPlace}, needed, fault, device);
}

}  // namespace unpool::cuda
