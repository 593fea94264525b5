// Max pooling with windows that overlap heavily along their first axis.
//
// A thread walks along that axis. It reduces each slab of its windows once, keeps the last
// `kernel` of those in a ring, and makes each output from the ring. Slabs come in row-major order,
// so ties and NaN fall as they do tap by tap.
#include "cuda/tap_table.cuh"

namespace unpool::cuda {
namespace {

constexpr int kWalkers = 64;  // in a block

struct WalkParams {
  PoolIo io;
  TapTable slab;
  Window walk;
  Divisor ring_size;
  int strip;                     // outputs of one thread
  int x_step, y_step, tag_step;  // from one slab to the next
};

// Each thread's own, in shared memory, with the threads' words interleaved.
template <class B>
struct Ring {
  static constexpr int kWords = sizeof(B) / 4;
  const Divisor& size;

  __device__ unsigned* slot(unsigned slab) const {
    extern __shared__ unsigned words[];
    return words + size.take(slab) * kWords * kWalkers + threadIdx.x;
  }

  __device__ void put(int slab, const B& best) const {
    unsigned words[kWords], *to = slot(slab);
    memcpy(words, &best, sizeof best);
#pragma unroll
    for (int i = 0; i < kWords; ++i) to[i * kWalkers] = words[i];
  }

  __device__ B get(int slab) const {
    unsigned words[kWords], *from = slot(slab);
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = from[i * kWalkers];
    B best;
    memcpy(static_cast<void*>(&best), words, sizeof best);
    return best;
  }
};

template <class L, bool kStaged>
__global__ __launch_bounds__(kWalkers) void walking_pool_kernel(
    const __grid_constant__ WalkParams p) {
  const unsigned item = blockIdx.x * kWalkers + threadIdx.x;
  if (item >= p.io.grid.items) return;
  L lanes(p.io.grid, item);
  const TableWindow window(p.slab, {{0, lanes.at[1], lanes.at[2]}});
  const LaneStage<L, kStaged> staged(p.io, lanes);
  const Ring<Running<typename L::T, L::kCount>> ring{p.ring_size};

  const int begin = lanes.at[0] * p.strip, end = min(begin + p.strip, p.walk.count);
  lanes.position += (begin - lanes.at[0]) * p.y_step;
  int next = max(p.walk.origin(begin), 0);
#pragma unroll 1
  for (int j = begin; j < end; ++j, lanes.position += p.y_step) {
    const int origin = p.walk.origin(j), stop = min(origin + p.walk.kernel, p.walk.size);
#pragma unroll 1
    for (; next < stop; ++next)
      ring.put(next, window.best(p.slab, p.io.x, lanes, staged, next * p.x_step));

    auto tagged = [&](int slab) {
      return ring.get(slab).shifted(unsigned(slab - origin) * p.tag_step);
    };
    auto running = tagged(max(origin, 0));
#pragma unroll 2
    for (int slab = max(origin, 0) + 1; slab < stop; ++slab) running.follow_with(tagged(slab));

    auto best = running.unpacked();
    lanes.store(p.io.y, best.value);
    if (!p.io.indices) continue;
#pragma unroll
    for (int i = 0; i < L::kCount; ++i)
      best.tag[i] += p.io.compact ? 0 : window.origin + unsigned(origin) * p.x_step;
    store_tags(p.io, lanes, best.tag);
  }
}

}  // namespace

bool try_walking_pool(Job job, Windows windows, const Device& device) {
  if (windows[0].size == 1 && windows[0].count == 1 && windows[0].kernel == 1) {
    std::swap(windows[0], windows[1]);
    std::swap(job.in[0], job.in[1]);
    std::swap(job.out[0], job.out[1]);
  }
  return with_table_lanes(job, windows, [&](auto lanes, auto staged) {
    using L = typename decltype(lanes)::Type;
    const int strip = plan_strip(job, windows, L::kCount, L::kAlongChannels);
    if (!strip) return false;
    const Window& walk = windows[0];
    const TapTable slab({{Window::adaptive(1, 1), windows[1], windows[2]}}, job.compact);
    const int x_step = job.in[1] * job.in[2];
    const WalkParams p{PoolIo(job, L::grid(job, strip)),
                       slab,
                       walk,
                       walk.kernel,
                       strip,
                       x_step,
                       job.out[1] * job.out[2],
                       job.compact ? slab.taps : x_step};
    launch(walking_pool_kernel<L, staged>, p, device, ceil_div<unsigned>(p.io.grid.items, kWalkers),
           kWalkers, walk.kernel * kWalkers * sizeof(Running<typename L::T, L::kCount>));
    return true;
  });
}

}  // namespace unpool::cuda
