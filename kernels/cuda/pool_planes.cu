// Adaptive pooling of small channels-first planes of 16-bit floats.
//
// Neighbouring planes are contiguous, so a block copies some to shared memory as whole vectors. A
// team of threads within a warp then reduces each window from there, two elements at a time.
#include <cuda_pipeline_primitives.h>

#include "cuda/adaptive.cuh"
#include "cuda/pair_maxima.cuh"
#include "cuda/pool_plan.h"

namespace unpool::cuda {
namespace {

constexpr int V = 8;  // elements in a vector
constexpr int kBlockThreads = 128;
constexpr int kCapacity = 8192;       // elements of a block, unless one plane has more
constexpr int kLargestPlane = 20000;  // fits the shared memory that every block may have

// A block's x axis is a team, and its y axis is windows.
struct PlaneParams {
  const void* x;
  void* y;
  int64_t* indices;
  Axes<AdaptiveAxis> axes;  // the depth is 1
  int planes, planes_per_block, plane_size, windows_per_plane;
};

// A window in shared memory.
template <class T>
struct Patch {
  const T* shared;
  int corner, rows, length, pitch;

  // Calls take(pair, position of its first element) on this thread's share of the window, in order.
  // A lone element at either end of a row is paired with `neutral`.
  template <class Take>
  __device__ void for_pairs(T neutral, Take take) const {
#pragma unroll 1
    for (int row = 0, begin = corner; row < rows; ++row, begin += pitch) {
      const int end = begin + length;
      if (threadIdx.x == 0 && begin & 1) take(Pair<T>{shared[begin], neutral}, begin);
#pragma unroll 4
      for (int i = ((begin + 1) >> 1) + threadIdx.x; i < end >> 1; i += blockDim.x)
        take(reinterpret_cast<const Pair<T>*>(shared)[i], 2 * i);
      if (threadIdx.x == 0 && end & 1) take(Pair<T>{shared[end - 1], neutral}, end - 1);
    }
  }
};

// Every member of the team gets the result.
template <class Value, class Merge>
__device__ Value across_team(Value value, Merge merge) {
  const unsigned first = threadIdx.y * blockDim.x % 32, team = ~0u >> (32 - blockDim.x) << first;
#pragma unroll 1
  for (int half = blockDim.x / 2; half > 0; half /= 2)
    value = merge(value, __shfl_xor_sync(team, value, half));
  return value;
}

template <class T>
__device__ T mean_of(const Patch<T>& patch) {
  float even = 0, odd = 0;
  patch.for_pairs(T(0.0f), [&](Pair<T> pair, int) { even += float(pair.x), odd += float(pair.y); });
  const float total = across_team(even + odd, [](float a, float b) { return a + b; });
  return T(total / float(patch.rows * patch.length));
}

// The position in shared memory of the first maximum, or else of the last NaN.
template <class T>
__device__ int find_maximum(const Patch<T>& patch) {
  auto greater = [](int a, int b) { return max(a, b); };
  PairMaxima<T> maxima;
  maxima.positions = patch.corner * 0x10001u;
  patch.for_pairs(T(-INFINITY), [&](Pair<T> pair, int at) { maxima.take(pair, at * 0x10001u); });
  const int2 keys = maxima.keys(0x10000);
  const MaxKey<T> key{across_team(max(keys.x, keys.y), greater)};
  if (!__hisnan(key.value())) return key.position();
  int last = 0;
  patch.for_pairs(T(0.0f), [&](Pair<T> pair, int at) {
    last = __hisnan(pair.y) ? at + 1 : __hisnan(pair.x) ? at : last;
  });
  return across_team(last, greater);
}

template <class T>
__device__ T maximum_of(const Patch<T>& patch, bool wants_position, int& position) {
  if (!wants_position) {
    Pair<T> both = PairMaxima<T>().value;
    patch.for_pairs(T(-INFINITY), [&](Pair<T> pair, int) { both = __hmax2_nan(both, pair); });
    both = across_team(both, [](Pair<T> a, Pair<T> b) { return __hmax2_nan(a, b); });
    const T most = __hmax_nan(both.x, both.y);
    if (__hne(most, T(0.0f))) return most;  // the bits of a zero or a NaN depend on its position
  }
  position = find_maximum(patch);
  return patch.shared[position];
}

template <class T, Reduction kReduction>
__global__ __launch_bounds__(kBlockThreads) void pool_planes_kernel(const PlaneParams p) {
  extern __shared__ uint4 memory[];
  const int first = blockIdx.x * p.planes_per_block;
  const int planes = min(p.planes_per_block, p.planes - first);
  const T* x = static_cast<const T*>(p.x) + first * p.plane_size;
  const int skew = uintptr_t(x) / sizeof(T) % V, count = planes * p.plane_size;
  T* shared = reinterpret_cast<T*>(memory);
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int head = min(-skew & (V - 1), count), tail = head + (count - head) / V * V;
#pragma unroll 2
  for (int i = head + thread * V; i < tail; i += blockDim.x * blockDim.y * V)
    __pipeline_memcpy_async(shared + skew + i, x + i, sizeof(uint4));
  __pipeline_commit();
  if (const int i = thread < head ? thread : tail + thread - head; i < count)
    shared[skew + i] = x[i];
  __pipeline_wait_prior(0);
  __syncthreads();

  const int width = p.axes[2].size.value;
#pragma unroll 1
  for (int window = threadIdx.y; window < planes * p.windows_per_plane; window += blockDim.y) {
    unsigned plane = window;
    const Span wide = p.axes[2].taps(p.axes[2].count.take(plane));
    const Span high = p.axes[1].taps(p.axes[1].count.take(plane));
    const int origin = skew + plane * p.plane_size;
    const Patch<T> patch{shared, origin + high.begin * width + wide.begin, high.end - high.begin,
                         wide.end - wide.begin, width};
    int position = 0;
    const T result =
        kReduction == Reduction::kMean ? mean_of(patch) : maximum_of(patch, p.indices, position);
    if (threadIdx.x > 0) continue;
    const unsigned at = first * p.windows_per_plane + window;
    static_cast<T*>(p.y)[at] = result;
    if (kReduction == Reduction::kMaximum && p.indices) p.indices[at] = position - origin;
  }
}

// A team shares the rows of a window but takes them one by one, so they must be long and few. Or
// else there must be enough small planes for a thread to each window.
bool suits_planes(const Job& job, const Windows& windows) {
  if (job.in[0] > 1 || job.out[0] > 1 || volume(job.in) > kLargestPlane) return false;
  return (windows[2].kernel >= 16 && windows[1].kernel <= 12 && job.out[1] <= job.in[1]) ||
         (volume(job.in) <= 1024 && most_taps(windows) >= 64 && job.y_count() >= kResidentThreads);
}

}  // namespace

bool try_pool_planes(const Job& given, Reduction reduction, const Device& device) {
  Job job = given;
  Windows windows = adaptive_windows(job.in, job.out);
  join_whole_rows(job, windows);
  if (!has_half_planes(job) || !suits_planes(job, windows)) return false;
  const int plane_size = volume(job.in), per_plane = volume(job.out);
  // Teams grow until the block's windows keep all its threads busy.
  int team = 1;
  while (team < 32 && windows[2].kernel >= 16 * team &&
         kBlockThreads / team * plane_size > int64_t{kCapacity} * per_plane)
    team *= 2;
  // A block takes whole rounds of windows, where there is room for one.
  const int room = std::max(kCapacity / plane_size, 1), at_once = kBlockThreads / team;
  const int64_t rounds = int64_t{room} * per_plane / at_once;
  const int planes = rounds ? std::max(int(rounds * at_once / per_plane), 1) : room;
  const PlaneParams p{job.x,
                      job.y,
                      static_cast<int64_t*>(job.indices),
                      adaptive_axes(job.in, job.out),
                      job.outer,
                      planes,
                      plane_size,
                      per_plane};
  with_half_type(job.dtype, [&](auto type) {
    using T = decltype(type);
    launch(reduction == Reduction::kMean ? pool_planes_kernel<T, Reduction::kMean>
                                         : pool_planes_kernel<T, Reduction::kMaximum>,
           p, device, ceil_div(job.outer, planes), dim3(team, at_once),
           (planes * plane_size + V) * sizeof(T));
  });
  return true;
}

}  // namespace unpool::cuda
