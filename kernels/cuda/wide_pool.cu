// A team of threads takes each window, as the aligned 16-byte chunks that cover its rows. It finds
// the chunk that holds the result first, and the element within that chunk only at the end.
#include <utility>

#include "cuda/common.cuh"
#include "cuda/wide_pool.h"

namespace unpool::cuda {
namespace {

constexpr int kMaxTeam = 1024;
constexpr int kBatch = 4;  // chunks loaded before any is reduced

struct WideParams {
  Windows windows;
  Divisor width, height, depth;  // of the output
  Divisor chunks, rows;          // at most, in a row and in a slab of a window
  int items;                     // chunks in a window, at most
  int folded;                    // how many axes above the last one continue its rows
  int team_bits, outputs, x_count, skew;
  const void* x;  // aligned: the tensor starts `skew` elements on
  void* y;
  int64_t* indices;
};

// The maximum, or NaN if there is one.
__device__ float peak(const Vector<float, 4>& v) {
  float top = fmaxf(fmaxf(v[0], v[1]), fmaxf(v[2], v[3]));
  return isnan(v[0]) || isnan(v[1]) || isnan(v[2]) || isnan(v[3]) ? NAN : top;
}

template <class T>
__device__ float peak(const Vector<T, 8>& v) {
  std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162> pairs[4];
  memcpy(pairs, &v, sizeof v);
  auto top = __hmax2_nan(__hmax2_nan(pairs[0], pairs[1]), __hmax2_nan(pairs[2], pairs[3]));
  return float(__hmax_nan(top.x, top.y));
}

struct Candidate {
  float value;
  int item;  // INT_MAX: none yet

  __device__ void merge(Candidate other) {
    bool wins = isnan(other.value)
                    ? !isnan(value) || other.item > item
                    : other.value > value || (other.value == value && other.item < item);
    if (wins) *this = other;
  }

  __device__ void merge_lanes(int lanes) {
    for (int step = 1; step < lanes; step *= 2)
      merge({__shfl_xor_sync(~0u, value, step), __shfl_xor_sync(~0u, item, step)});
  }
};

// The elements [begin, end) of the chunk that starts at `at` belong to the window.
struct Chunk {
  int at, begin, end;
};

template <class T>
__device__ Vector<T, kLanes<T>> load_chunk(const WideParams& p, Chunk chunk) {
  constexpr int V = kLanes<T>;
  const T* from = static_cast<const T*>(p.x) + chunk.at;
  if (chunk.at >= p.skew && chunk.at + V <= p.skew + p.x_count) return load_vector<V>(from);
  Vector<T, V> values{};  // at an end of the tensor
#pragma unroll
  for (int i = 0; i < V; ++i)
    if (i >= chunk.begin && i < chunk.end) values[i] = from[i];
  return values;
}

template <class T>
__global__ __launch_bounds__(kMaxTeam) void wide_pool_kernel(const WideParams p) {
  constexpr int V = kLanes<T>;
  const int team = 1 << p.team_bits, member = threadIdx.x & (team - 1);
  const unsigned output = blockIdx.x * (blockDim.x >> p.team_bits) + (threadIdx.x >> p.team_bits);
  unsigned plane = min(output, p.outputs - 1u);
  const Span x = p.windows[2].taps(p.width.take(plane));
  const Span y = p.windows[1].taps(p.height.take(plane));
  const Span z = p.windows[0].taps(p.depth.take(plane));
  const int width = p.windows[2].size, slab = width * p.windows[1].size;
  const int plane_start = p.skew + plane * slab * p.windows[0].size;
  const int start = plane_start + z.begin * slab + y.begin * width + x.begin;
  int slabs = z.end - z.begin, rows = y.end - y.begin, length = x.end - x.begin;
  if (p.folded >= 1) length *= rows, rows = 1;
  if (p.folded >= 2) length *= slabs, slabs = 1;

  auto locate = [&](unsigned item) {
    int column = p.chunks.take(item), row = p.rows.take(item);
    if (item >= slabs || row >= rows) return Chunk{0, 0, 0};
    int begin = start + item * slab + row * width, at = (begin & -V) + column * V;
    return Chunk{at, max(begin - at, 0), min(begin + length - at, V)};
  };

  Candidate best{-INFINITY, INT_MAX};
#pragma unroll 1
  for (int item = member; item < p.items; item += kBatch * team) {
    Chunk chunks[kBatch];
    Vector<T, V> values[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      chunks[u] = locate(item + u * team);
      if (chunks[u].end > 0) values[u] = load_chunk<T>(p, chunks[u]);
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (chunks[u].end <= 0) continue;
      if (chunks[u].end - chunks[u].begin < V) {
        unsigned inside = (1u << chunks[u].end) - (1u << chunks[u].begin);
#pragma unroll
        for (int i = 0; i < V; ++i)
          if (!(inside >> i & 1)) values[u][i] = T(-INFINITY);
      }
      float top = peak(values[u]);
      if (top > best.value || isnan(top) || best.item == INT_MAX) best = {top, item + u * team};
    }
  }

  best.merge_lanes(min(team, 32));
  if (team > 32) {
    __shared__ Candidate warps[kMaxTeam / 32];
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = best;
    __syncthreads();
    best = warps[(threadIdx.x - member) / 32 + member % (team / 32)];
    best.merge_lanes(team / 32);
  }
  if (member > 0 || output >= p.outputs) return;

  const Chunk chunk = locate(best.item);
  const Vector<T, V> values = load_chunk<T>(p, chunk);
  T result;
  int found = -1;
#pragma unroll
  for (int i = 0; i < V; ++i) {
    float value = float(values[i]);
    if (i >= chunk.begin && i < chunk.end && (isnan(value) || (found < 0 && value == best.value)))
      result = values[i], found = i;
  }
  static_cast<T*>(p.y)[output] = result;
  if (p.indices) p.indices[output] = chunk.at + found - plane_start;
}

template <class T>
bool try_launch(const Job& job, const Windows& windows, const Device& device) {
  constexpr int V = kLanes<T>;
  Axes<int> extent;  // of a window, at most
  for (int a = 0; a < 3; ++a) extent[a] = std::min(windows[a].kernel, windows[a].size);
  int folded = 0, unit = 1;
  for (; folded < 2; ++folded) {
    const Window& window = windows[2 - folded];
    Span taps = window.taps(0);
    if (window.count > 1 || taps.begin > 0 || taps.end < window.size) break;
    unit *= window.size;
    extent[2] *= std::exchange(extent[1 - folded], 1);
  }
  const Window& last = windows[2 - folded];
  if (int64_t{unit} * last.size / last.count < V || extent[2] < V) return false;

  int skew = int(uintptr_t(job.x) % 16 / sizeof(T));
  auto whole = [&](int n) { return int64_t{unit} * n % V == 0; };
  bool rows_aligned = skew == 0 && whole(last.size) &&
                      (whole(1) || (!last.is_adaptive() && whole(last.stride) && whole(last.pad)));
  int chunks = ceil_div(extent[2] + (rows_aligned ? 0 : V - 1), V);
  int items = chunks * extent[1] * extent[0], outputs = job.y_count(), bits = 0;
  // Grow the team along a row, so that it reads whole lines, and then until the GPU is full.
  while ((2 << bits) <= kMaxTeam && (2 << bits) * kBatch <= items &&
         ((2 << bits) <= std::min(chunks, 32) ||
          int64_t{outputs} << bits < knob("WS", 2) * kResidentThreads / 2))
    ++bits;
  WideParams p{windows,
               job.out[2],
               job.out[1],
               job.out[0],
               chunks,
               extent[1],
               items,
               folded,
               bits,
               outputs,
               job.x_count(),
               skew,
               static_cast<const T*>(job.x) - skew,
               job.y,
               static_cast<int64_t*>(job.indices)};
  int threads = std::max(kThreads, 1 << bits);
  launch(wide_pool_kernel<T>, p, device, ceil_div(outputs, threads >> bits), threads);
  return true;
}

}  // namespace

bool try_wide_pool(const Job& job, const Windows& windows, const Device& device) {
  if (job.inner > 1 || job.compact || job.bias.values) return false;
  for (int a = 0; a < 3; ++a)
    if (windows[a].dilation > 1) return false;
  bool launched = false;
  with_type(job.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (kIsTuned<T>) launched = try_launch<T>(job, windows, device);
  });
  return launched;
}

}  // namespace unpool::cuda
