// Max pooling for any window and layout. Threads along blockDim.y share a large window.
#include "core/kernels.h"
#include "cuda/lanes.cuh"
#include "cuda/wide_pool.h"

namespace unpool::cuda {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kBatch = 4;  // taps loaded before any is compared

struct PoolParams {
  LaneGrid grid;
  Windows windows;
  Axes<Divisor> dilation;
  const void* x;
  void* y;
  void* indices;
  IndexLayout index_layout;
  bool compact, index_vectors;
  Bias bias;
};

// The best value so far in each lane, and its tag: a position in the plane, or a code.
template <class T, int G>
struct Best {
  Vector<T, G> value;
  Vector<int, G> tag;

  __device__ void offer(int lane, T later, int later_tag) {
    if (later > value[lane] || !(later == later)) value[lane] = later, tag[lane] = later_tag;
  }
};

template <class T>
__device__ T lowest() {
  if constexpr (std::is_integral_v<T>) return std::numeric_limits<T>::lowest();
  return T(-INFINITY);
}

template <class L>
__device__ typename L::Values load_bias(const Bias& bias, const L& lanes) {
  typename L::Values values;
#pragma unroll
  for (int i = 0; i < L::kCount; ++i) {
    unsigned outer = unsigned(bias.first) + lanes.outer + (L::kAlongChannels ? 0 : i);
    int channel = lanes.channel + (L::kAlongChannels ? i : 0);
    values[i] = static_cast<const typename L::T*>(
        bias.values)[bias.along_inner ? channel : outer % bias.channels];
  }
  return values;
}

// Merges along blockDim.y, keeping the order of the taps. Row 0 gets the result.
template <class T, int G>
__device__ void merge_slices(Best<T, G>& best, Best<T, G>* shared) {
  Best<T, G>* mine = shared + threadIdx.y * blockDim.x + threadIdx.x;
  for (int step = 1; step < blockDim.y; step *= 2) {
    int role = threadIdx.y & (2 * step - 1);
    if (role == step) *mine = best;
    __syncthreads();
    if (role == 0) {
      Best<T, G> later = mine[step * blockDim.x];
#pragma unroll
      for (int i = 0; i < G; ++i) best.offer(i, later.value[i], later.tag[i]);
    }
  }
}

// The tags of a warp's vectors, as one contiguous run of int64. Each thread's own would be 16
// bytes in every 32 or 64, so they change hands in shared memory first.
template <int G>
__device__ void store_index_vectors(const PoolParams& p, unsigned item, const Vector<int, G>& tags,
                                    Vector<int, G>* shared) {
  int lane = threadIdx.x % 32;
  shared[threadIdx.x] = tags;
  __syncwarp();
  auto* pairs = reinterpret_cast<const int2*>(shared + threadIdx.x - lane);
  unsigned first = (item - lane) * (G / 2);
#pragma unroll
  for (int i = lane; i < 32 * G / 2; i += 32)
    if (first + i < p.grid.items * (G / 2))
      static_cast<int4*>(p.indices)[first + i] = make_int4(pairs[i].x, 0, pairs[i].y, 0);
}

template <class L>
__device__ void store_tags(const PoolParams& p, const L& lanes,
                           const Vector<int, L::kCount>& tags) {
  constexpr int G = L::kCount;
  const IndexLayout& layout = p.index_layout;
  unsigned at = layout.at(lanes.outer, lanes.position, lanes.channel);
  if (L::kAlongChannels && p.index_vectors && p.compact) {
    Vector<uint8_t, G> codes;
#pragma unroll
    for (int i = 0; i < G; ++i) codes[i] = tags[i];
    return store_vector(static_cast<uint8_t*>(p.indices) + at, codes);
  }
  unsigned step = L::kAlongChannels ? layout.channel_stride : layout.slice;
#pragma unroll
  for (int i = 0; i < G; ++i, at += step) {
    if (p.compact)
      static_cast<uint8_t*>(p.indices)[at] = tags[i];
    else
      static_cast<uint64_t*>(p.indices)[at] = unsigned(tags[i]);
  }
}

template <class L, bool kBiased>
__global__ __launch_bounds__(kMaxThreads) void max_pool_kernel(const PoolParams p) {
  using T = typename L::T;
  constexpr int G = L::kCount;
  extern __shared__ uint4 shared[];
  const unsigned item = blockIdx.x * blockDim.x + threadIdx.x;
  const L lanes(p.grid, min(item, p.grid.items - 1));

  // The position and the tag of a tap are both linear in its place among the taps.
  Axes<int> count, step, tag_step;
  int first = 0, first_tag = 0;
#pragma unroll
  for (int a = 2, stride = 1, code_stride = 1; a >= 0; --a) {
    const Window& window = p.windows[a];
    Span taps = window.taps(lanes.at[a]);
    count[a] = p.dilation[a].divide(taps.end - taps.begin - 1) + 1;
    first += taps.begin * stride;
    step[a] = unsigned(window.dilation) * stride;
    tag_step[a] = p.compact ? code_stride : step[a];
    if (p.compact)
      first_tag += p.dilation[a].divide(taps.begin - window.origin(lanes.at[a])) * code_stride;
    stride *= window.size;
    code_stride *= window.kernel;
  }
  if (!p.compact) first_tag = first;

  int left = volume(count);
  TapCursor tap{};
  if (blockDim.y > 1) {  // a slice with nothing left to do repeats the last tap
    unsigned share = ceil_div<unsigned>(left, blockDim.y),
             start = min(share * threadIdx.y, left - 1u);
    left = min(share, left - start);
    unsigned row = start / count[2];
    tap = {int(row / count[1]), int(row % count[1]), int(start % count[2])};
  }
  auto tag = [&] {
    return first_tag + tap.z * tag_step[0] + tap.y * tag_step[1] + tap.x * tag_step[2];
  };

  Best<T, G> best;
#pragma unroll
  for (int i = 0; i < G; ++i) best.value[i] = lowest<T>(), best.tag[i] = tag();
  typename L::Values bias;
  if constexpr (kBiased) bias = load_bias(p.bias, lanes);
#pragma unroll 1
  for (; left > 0; left -= kBatch) {
    typename L::Values values[kBatch];
    int tags[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (u >= left) break;
      values[u] = lanes.load(p.x, first + tap.z * step[0] + tap.y * step[1] + tap.x * step[2]);
      tags[u] = tag();
      tap.advance(count);
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (u >= left) break;
#pragma unroll
      for (int i = 0; i < G; ++i) {
        if constexpr (kBiased) values[u][i] = add_bias(values[u][i], bias[i], p.bias.relu);
        best.offer(i, values[u][i], tags[u]);
      }
    }
  }
  merge_slices(best, reinterpret_cast<Best<T, G>*>(shared));

  bool writes = threadIdx.y == 0 && item < p.grid.items;
  if (writes) lanes.store(p.y, best.value);
  if constexpr (L::kAlongChannels) {
    if (p.index_vectors && !p.compact && blockDim.y == 1)
      return store_index_vectors(p, item, best.tag, reinterpret_cast<Vector<int, G>*>(shared));
  }
  if (writes && p.indices) store_tags(p, lanes, best.tag);
}

template <class T, bool kBiased>
void launch_pool(const Job& job, const Windows& windows, const Device& device) {
  with_lanes<T, 4>(job, [&](auto* lanes) {
    using L = std::remove_pointer_t<decltype(lanes)>;
    PoolParams p{L::grid(job),
                 windows,
                 {{windows[0].dilation, windows[1].dilation, windows[2].dilation}},
                 job.x,
                 job.y,
                 job.indices,
                 {job, job.out},
                 job.compact,
                 job.indices && !job.planar_indices && is_aligned(job.indices),
                 job.bias};
    int64_t taps = 1;
    for (int a = 0; a < 3; ++a) taps *= std::min(windows[a].kernel, windows[a].size);
    int slices = 1, most = p.grid.items > 1 ? kMaxThreads / 4 : kMaxThreads;
    while (slices < most && int64_t{p.grid.items} * slices < knob("PS", 1) * kResidentThreads / 2 &&
           taps >= 4 * kBatch * slices)
      slices *= 2;
    dim3 threads((slices > 32 ? kMaxThreads : kThreads) / slices, slices);
    size_t shared = slices > 1 || (L::kAlongChannels && p.index_vectors && !p.compact)
                        ? threads.x * threads.y * sizeof(Best<T, L::kCount>)
                        : 0;
    launch(max_pool_kernel<L, kBiased>, p, device, ceil_div(p.grid.items, threads.x), threads,
           shared);
  });
}

}  // namespace

void max_pool(const Job& job, const Windows& windows, const Device& device) {
  if (job.bias.values)
    return with_bias_type(job.dtype,
                          [&](auto t) { launch_pool<decltype(t), true>(job, windows, device); });
  if (try_wide_pool(job, windows, device)) return;
  with_type(job.dtype, [&](auto t) { launch_pool<decltype(t), false>(job, windows, device); });
}

}  // namespace unpool::cuda
