// Chooses a scatter kernel, and redoes the planes whose indices strayed from their windows.
#include "cuda/runtime.h"
#include "cuda/scatter.cuh"

namespace unpool::cuda {
namespace {

constexpr int kRedoThreads = 512, kRedoBlocks = 512, kSlotBits = 12;

struct RedoParams {
  ScatterInput io;
  Coverage coverage;
  int planes, planes_per_block;  // a plane is one channel of one outer index
  int inner, in, out;
};

// Goes through a plane's inputs in order, one for each thread at a time, so that the last of equal
// indices wins. Threads compete for an entry of a hash table, and the highest thread writes its
// value. Threads with the winner's index are then done, and the others compete again.
template <class W>
__device__ void redo_plane(const RedoParams& p, int outer, int channel) {
  __shared__ int slots[1 << kSlotBits], targets[kRedoThreads];
  const W* x = static_cast<const W*>(p.io.x) + outer * p.in * p.inner + channel;
  W* y = static_cast<W*>(p.io.y) + outer * p.out * p.inner + channel;
  for (int i = threadIdx.x; i < p.out; i += kRedoThreads) y[i * p.inner] = 0;
  for (int first = 0; first < p.in; first += kRedoThreads) {
    const int i = first + threadIdx.x;
    const int target = i < p.in ? p.io.tag(p.io.index_layout.at(outer, i, channel)) : -1;
    const W value = i < p.in ? x[i * p.inner] : 0;
    bool pending = unsigned(target) < p.out;
    if (i < p.in && !pending) p.io.fault.raise();
    int& slot = slots[target * 2654435761u >> (32 - kSlotBits)];
    targets[threadIdx.x] = target;
    while (__syncthreads_or(pending)) {
      if (pending) atomicExch(&slot, 0);
      __syncthreads();
      if (pending) atomicMax(&slot, threadIdx.x);
      __syncthreads();
      if (pending && targets[slot] == target) {
        if (slot == threadIdx.x) y[target * p.inner] = value;
        pending = false;
      }
    }
  }
}

__device__ bool any_stray(const RedoParams& p, int first_plane, int end_plane) {
  const Coverage& c = p.coverage;
  const int first = first_plane / p.inner / c.planes * c.items / c.per_block;
  const int end = ceil_div(((end_plane - 1) / p.inner / c.planes + 1) * c.items, c.per_block);
  bool stray = false;
#pragma unroll 4
  for (int i = first + threadIdx.x; i < end; i += kRedoThreads) stray |= p.io.verdicts[i];
  return __syncthreads_or(stray);
}

// Redoes the planes in which a block met a stray, or every plane if there are no verdicts.
template <class W>
__global__ __launch_bounds__(kRedoThreads) void redo_strays_kernel(const RedoParams p) {
  const int first = blockIdx.x * p.planes_per_block,
            end = min(first + p.planes_per_block, p.planes);
  if (p.io.verdicts && !any_stray(p, first, end)) return;
  for (int plane = first; plane < end; ++plane) redo_plane<W>(p, plane / p.inner, plane % p.inner);
}

Coverage scatter_within_windows(const Job& job, const Windows& windows, const ScatterInput& io,
                                const Device& device) {
  std::optional<Coverage> coverage = try_scatter_cells(job, windows, io, device);
  return coverage ? *coverage : scatter_tiles(job, windows, io, device);
}

void launch_scatter(const Job& job, const Windows& windows, Collision collision, const Fault& fault,
                    const Device& device) {
  const bool sums = collision == Collision::kSum;
  ScatterInput io{job.x, job.y, job.indices, {job, job.in}, job.compact, sums, nullptr, fault};
  if (sums || job.compact) return void(scatter_within_windows(job, windows, io, device));

  const int planes = job.outer * job.inner, share = ceil_div(planes, kRedoBlocks);
  const bool small_planes =
      volume(job.in) <= 2 * kRedoThreads && volume(job.out) <= 16 * kRedoThreads;
  auto* workspace = static_cast<uint8_t*>(device.workspace);
  // Guessed windows are often wrong. Redoing a plane with one block is slow where planes are few
  // or interleaved, so these jobs fall back on claims instead.
  if (collision == Collision::kLastWinsUnguided && !small_planes &&
      (planes < 64 || job.inner > 1)) {
    io.verdicts = workspace + claims_workspace(job.y_count());
    io.one_verdict = true;
    zero(io.verdicts, 1, device.stream);
    scatter_within_windows(job, windows, io, device);
    return scatter_by_claims(job, io.verdicts, fault, device);
  }

  RedoParams p{io, {}, planes, share, job.inner, volume(job.in), volume(job.out)};
  // For a few small planes it is quickest to launch only the kernel that redoes them.
  if (!small_planes || share > 1 || job.inner > 1) {
    p.io.verdicts = workspace;
    p.coverage = scatter_within_windows(job, windows, p.io, device);
  }
  with_word(element_size(job.dtype), [&](auto word) {
    launch(redo_strays_kernel<decltype(word)>, p, device, ceil_div(planes, share), kRedoThreads);
  });
}

}  // namespace

void scatter(const Job& job, const Windows& windows, Collision collision, const Device& device) {
  const Fault fault(job, device);
  launch_scatter(job, windows, collision, fault, device);
  fault.invalidate_output(job, device);
}

}  // namespace unpool::cuda
