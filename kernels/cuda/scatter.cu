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
  bool zeroed;  // the output already is
};

// Goes through a plane's inputs in order, one for each thread at a time, so that the last of equal
// indices wins. Threads compete for an entry of a hash table, and the highest thread writes its
// value. Threads with the winner's index are then done, and the others compete again.
template <class W>
__device__ void redo_plane(const RedoParams& p, int outer, int channel) {
  __shared__ int slots[1 << kSlotBits], targets[kRedoThreads];
  const W* x = static_cast<const W*>(p.io.x) + outer * p.in * p.inner + channel;
  W* y = static_cast<W*>(p.io.y) + outer * p.out * p.inner + channel;
  const IndexLayout& layout = p.io.index_layout;
  const auto* indices = static_cast<const int64_t*>(p.io.indices) + layout.at(outer, 0, channel);
  for (int i = threadIdx.x; i < p.out && !p.zeroed; i += kRedoThreads) y[i * p.inner] = 0;
  for (int first = 0; first < p.in; first += kRedoThreads) {
    const int64_t i = first + threadIdx.x;  // one sample may be past 2^31 elements
    const int target = i < p.in ? narrow_index(indices[i * layout.position_stride]) : -1;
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
        if (slot == threadIdx.x) y[int64_t{target} * p.inner] = value;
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

void launch_redo(const Job& job, const RedoParams& p, const Device& device) {
  with_word(element_size(job.dtype), [&](auto word) {
    launch(redo_strays_kernel<decltype(word)>, p, device, ceil_div(p.planes, p.planes_per_block),
           kRedoThreads);
  });
}

// Guessed windows tile the plane. These are larger along the height and width, so that they also
// hold the indices of the usual overlapping pools: by one tap, padded as the sizes suggest, or by a
// tap on each side.
std::optional<Windows> widened(Windows windows, int taps) {
  for (Window* w : {&windows[1], &windows[2]}) {
    if (w->is_adaptive() || w->size == 1) return {};
    w->pad = taps == 2 || w->size <= w->count * w->stride;
    w->kernel += taps;
  }
  return windows;
}

std::optional<Coverage> try_wider_cells(const Job& job, const Windows& guess,
                                        const ScatterInput& io, const Device& device) {
  const std::optional<Windows> windows = widened(guess, 1);
  return windows ? try_scatter_cells(job, *windows, io, device) : std::nullopt;
}

// In channels-first planes wider windows cost next to nothing, so they are the first guess.
std::optional<Coverage> try_wider_windows(const Job& job, const Windows& guess,
                                          const ScatterInput& io, const Device& device) {
  constexpr int kLongRow = 640;  // a tile of longer rows reads too many of its neighbours' inputs
  const std::optional<Windows> windows = widened(guess, 2);
  std::optional<Coverage> coverage;
  if (job.out[2] > kLongRow) coverage = try_wider_cells(job, guess, io, device);
  if (!coverage && windows) coverage = try_scatter_rows(job, *windows, io, device);
  return coverage ? coverage : try_wider_cells(job, guess, io, device);
}

Coverage scatter_within_windows(const Job& job, const Windows& windows, Collision collision,
                                const ScatterInput& io, const Device& device) {
  std::optional<Coverage> coverage;
  if (collision == Collision::kLastWinsUnguided && !job.compact && job.inner == 1)
    coverage = try_wider_windows(job, windows, io, device);
  if (!coverage) coverage = try_scatter_cells(job, windows, io, device);
  if (!coverage) coverage = try_scatter_rows(job, windows, io, device);
  return coverage ? *coverage : scatter_tiles(job, windows, io, device);
}

void launch_scatter(const Job& job, const Windows& windows, Collision collision, const Fault& fault,
                    const Device& device) {
  const bool sums = collision == Collision::kSum;
  ScatterInput io{job.x, job.y, job.indices, {job, job.in}, job.compact, sums, nullptr, fault};
  if (sums || job.compact) return void(scatter_within_windows(job, windows, collision, io, device));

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
    zero(io.verdicts, 2, device.stream);
    scatter_within_windows(job, windows, collision, io, device);
    ScatterInput again = io;
    again.first_verdict = again.verdicts++;
    if (job.inner > 1 && try_wider_cells(job, windows, again, device)) io = again;
    return scatter_by_claims(job, io.verdicts, fault, device);
  }

  RedoParams p{io, {}, planes, share, job.inner, volume(job.in), volume(job.out)};
  // For a few small planes it is quickest to launch only the kernel that redoes them.
  if (!small_planes || share > 1 || job.inner > 1) {
    p.io.verdicts = workspace;
    p.coverage = scatter_within_windows(job, windows, collision, p.io, device);
  }
  launch_redo(job, p, device);
}

}  // namespace

void scatter(const Job& job, const Windows& windows, Collision collision, const Device& device) {
  const Fault fault(job, device);
  launch_scatter(job, windows, collision, fault, device);
  fault.invalidate_output(job, device);
}

void unpool_large(const Job& job, const Device& device) {
  const Fault fault(job, device);
  const ScatterInput io{job.x, job.y, job.indices, {job, job.in}, false, false, nullptr, fault};
  zero(job.y, size_t(volume(job.out)) * job.inner * element_size(job.dtype), device.stream);
  launch_redo(job, {io, {}, job.inner, 1, job.inner, volume(job.in), volume(job.out), true},
              device);
  fault.invalidate_output(job, device);
}

}  // namespace unpool::cuda
