// Adaptive pooling of large channels-first planes of 16-bit floats.
//
// A "band" is the rows that one row of windows covers. A thread reduces eight neighbouring columns
// of a band, so it reads whole vectors wherever the windows begin. The columns' results then meet
// in shared memory, where one thread finishes each window. Where there are few bands, several
// threads share the rows of each.
#include "cuda/adaptive.cuh"
#include "cuda/pair_maxima.cuh"

namespace unpool::cuda {
namespace {

constexpr int V = 8;  // columns of one thread

// A block's x axis goes along a row, its y axis is bands, and its z axis is shares of a band's
// rows.
struct ColumnParams {
  const void* x;
  void* y;
  int64_t* indices;
  Axes<AdaptiveAxis> axes;
  unsigned bands;
  int x_count;
};

struct Band {
  int width, slab_size;
  int slabs, rows;  // the second counts those of one slab
  unsigned plane;   // where it starts in x
  int corner;       // where the band starts in the plane

  __device__ Band(const ColumnParams& p, unsigned number)
      : width(p.axes[2].size.value), slab_size(p.axes[1].size.value * width) {
    const Span high = p.axes[1].taps(p.axes[1].count.take(number));
    const Span deep = p.axes[0].taps(p.axes[0].count.take(number));
    slabs = deep.end - deep.begin, rows = high.end - high.begin;
    plane = number * p.axes[0].size.value * slab_size;
    corner = deep.begin * slab_size + high.begin * width;
  }

  // The index in the plane of a position that counts only the band's own elements.
  __device__ int index(unsigned position) const {
    const int slab = slabs > 1 ? position / (rows * width) : 0;
    return corner + position + slab * (slab_size - rows * width);
  }
};

// Goes down one column of a band.
struct Walk {
  unsigned at;  // in x
  int row;

  __device__ unsigned next(const Band& band) {
    const unsigned now = at;
    at += band.width;
    if (++row == band.rows) row = 0, at += band.slab_size - band.rows * band.width;
    return now;
  }
};

// The eight elements that begin `skipped` elements, modulo 8, into two neighbouring vectors.
__device__ uint4 shifted(uint4 low, uint4 high, unsigned skipped) {
  unsigned words[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = skipped & 4 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = skipped & 2 ? words[i + 1] : words[i];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], skipped * 16);
  return {words[0], words[1], words[2], words[3]};
}

template <class T>
struct ColumnSums {
  using Result = float;
  Vector<float, V> sums{};

  __device__ void take(uint4 words, int) {
    const auto values = with_bits_of<Vector<T, V>>(words);
#pragma unroll
    for (int i = 0; i < V; ++i) sums[i] += float(values[i]);
  }
  __device__ Vector<float, V> results(int) const { return sums; }
  __device__ static float merge(float a, float b) { return a + b; }
  __device__ static void store(const ColumnParams& p, const Band& band, Span wide, float total,
                               unsigned at) {
    static_cast<T*>(p.y)[at] = T(total / float(band.slabs * band.rows * (wide.end - wide.begin)));
  }
};

template <class T>
struct ColumnMaxima {
  using Result = int;  // the bits of a MaxKey
  PairMaxima<T> pairs[V / 2];

  // `position` is that of the row's start, among the band's elements.
  __device__ void take(uint4 words, int position) {
    const auto values = with_bits_of<Vector<Pair<T>, V / 2>>(words);
#pragma unroll
    for (int i = 0; i < V / 2; ++i) pairs[i].take(values[i], position * 0x10001u);
  }
  __device__ Vector<int, V> results(int column) const {
    Vector<int2, V / 2> keys;
#pragma unroll
    for (int i = 0; i < V / 2; ++i) keys[i] = pairs[i].keys((column + 2 * i) * 0x10001u + 0x10000);
    return with_bits_of<Vector<int, V>>(keys);
  }
  __device__ static int merge(int a, int b) { return max(a, b); }
  __device__ static void store(const ColumnParams& p, const Band& band, Span wide, int bits,
                               unsigned at) {
    const MaxKey<T> key{bits};
    const T* plane = static_cast<const T*>(p.x) + band.plane;
    const int index =
        __hisnan(key.value()) ? last_nan(plane, band, wide) : band.index(key.position());
    static_cast<T*>(p.y)[at] = __hne(key.value(), T(0.0f)) ? key.value() : plane[index];
    if (p.indices) p.indices[at] = index;
  }

  __device__ static int last_nan(const T* plane, const Band& band, Span wide) {
#pragma unroll 1
    for (int row = band.slabs * band.rows - 1;; --row) {
      const int start = band.index(row * band.width);
#pragma unroll 1
      for (int i = start + wide.end - 1; i >= start + wide.begin; --i)
        if (__hisnan(plane[i])) return i;
      if (row == 0) return start;
    }
  }
};

// kAligned: every row is whole vectors.
template <class T, class Columns, bool kAligned>
__global__ __launch_bounds__(kThreads, 4) void pool_columns_kernel(const ColumnParams p) {
  constexpr int kBatch = kAligned ? 6 : 4;  // rows loaded at once
  using Result = typename Columns::Result;
  extern __shared__ uint4 memory[];
  const unsigned number = blockIdx.x * blockDim.y + threadIdx.y;
  const Band band(p, min(number, p.bands - 1));
  const int column = threadIdx.x * V, rows = band.slabs * band.rows;
  const int share = ceil_div<int>(rows, blockDim.z);
  const int begin = threadIdx.z * share, end = min(begin + share, rows);
  const unsigned corner = band.plane + band.corner + column;
  Walk walk{band.plane + band.index(begin * band.width) + column, begin % band.rows};
  Columns columns;

  // A thread reads past the end of its row, which it must not do at the end of x.
  const unsigned last = corner + (band.slabs - 1) * band.slab_size + (band.rows - 1) * band.width;
  const unsigned safe = p.x_count / V * V - V;
  const int safe_rows = kAligned || last < safe ? rows : rows - 1 - int((last - safe) / band.width);
  const int quick = max(min(safe_rows, end), begin);
  const uint4* vectors = static_cast<const uint4*>(p.x);
#pragma unroll 1
  for (int done = begin; done < quick; done += kBatch) {
    uint4 low[kBatch], high[kBatch];
    unsigned at[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (done + u >= quick) break;
      at[u] = walk.next(band);
      low[u] = __ldg(vectors + at[u] / V);
      if (!kAligned) high[u] = __ldg(vectors + at[u] / V + 1);
    }
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      if (done + u >= quick) break;
      columns.take(kAligned ? low[u] : shifted(low[u], high[u], at[u]), (done + u) * band.width);
    }
  }
#pragma unroll 1
  for (int done = quick; !kAligned && done < end; ++done) {
    const unsigned at = walk.next(band);
    Vector<T, V> values;
#pragma unroll
    for (int i = 0; i < V; ++i) values[i] = static_cast<const T*>(p.x)[min(at + i, p.x_count - 1u)];
    columns.take(with_bits_of<uint4>(values), done * band.width);
  }

  auto* band_results = reinterpret_cast<Vector<Result, V>*>(memory) + threadIdx.y * blockDim.x;
  const int share_step = blockDim.x * blockDim.y;
  Vector<Result, V> found = columns.results(column);
  if (blockDim.z > 1) {
    if (threadIdx.z > 0) band_results[threadIdx.z * share_step + threadIdx.x] = found;
    __syncthreads();
#pragma unroll 2
    for (int z = 1; threadIdx.z == 0 && z < blockDim.z; ++z) {
      const Vector<Result, V> other = band_results[z * share_step + threadIdx.x];
#pragma unroll
      for (int i = 0; i < V; ++i) found[i] = Columns::merge(found[i], other[i]);
    }
  }
  if (threadIdx.z == 0) band_results[threadIdx.x] = found;
  __syncthreads();

  if (number >= p.bands || threadIdx.z > 0) return;
  const Result* results = reinterpret_cast<const Result*>(band_results);
  const int windows = p.axes[2].count.value;
#pragma unroll 1
  for (int j = threadIdx.x; j < windows; j += blockDim.x) {
    const Span wide = p.axes[2].taps(j);
    Result total = results[wide.begin];
#pragma unroll 4
    for (int i = wide.begin + 1; i < wide.end; ++i) total = Columns::merge(total, results[i]);
    Columns::store(p, band, wide, total, number * windows + j);
  }
}

template <class T, class Columns>
void launch_columns(const ColumnParams& p, dim3 block, const Device& device) {
  const bool aligned = p.axes[2].size.value % V == 0;
  launch(aligned ? pool_columns_kernel<T, Columns, true> : pool_columns_kernel<T, Columns, false>,
         p, device, ceil_div(p.bands, block.y), block,
         block.x * block.y * block.z * V * sizeof(typename Columns::Result));
}

}  // namespace

bool try_pool_columns(const Job& job, Reduction reduction, const Device& device) {
  constexpr int kLeastRows = 5, kManyRows = 48, kWidestWindow = 128;
  constexpr int kLeastThreadsPerRow = 300, kAmpleThreadsPerRow = 1000;
  const int width = job.in[2], across = ceil_div(width, V);
  if (!has_half_planes(job) || !is_aligned(job.x) || width < V || across > kThreads) return false;
  const Windows windows = adaptive_windows(job.in, job.out);
  const int64_t rows =
      int64_t{std::min(windows[0].kernel, job.in[0])} * std::min(windows[1].kernel, job.in[1]);
  const int bands = job.outer * job.out[0] * job.out[1];
  const int64_t columns = int64_t{bands} * across;
  // Short bands do not pay for the second step.
  if (rows < kLeastRows || columns == 0 || windows[2].kernel > kWidestWindow ||
      rows * width + V > MaxKey<__half>::kMaxPosition)
    return false;
  // Tall ones need many threads to fill the GPU. Four shares pay even where it is full, because
  // bands that overlap are then read at about the same time.
  auto threads_per_row = [&](int shares) {
    return columns * shares / ceil_div<int64_t>(rows, shares);
  };
  int shares = 1;
  while ((threads_per_row(shares) < kAmpleThreadsPerRow || (shares < 4 && rows >= kManyRows)) &&
         (shares + 1) * across <= kThreads && rows >= (shares + 1) * kLeastRows)
    ++shares;
  if (threads_per_row(shares) < kLeastThreadsPerRow) return false;
  const int threads = across * shares <= 16 ? kThreads / 2 : kThreads;
  const dim3 block(across, threads / (across * shares), shares);
  const ColumnParams p{job.x,
                       job.y,
                       static_cast<int64_t*>(job.indices),
                       adaptive_axes(job.in, job.out),
                       unsigned(bands),
                       job.x_count()};
  with_half_type(job.dtype, [&](auto type) {
    using T = decltype(type);
    reduction == Reduction::kMean ? launch_columns<T, ColumnSums<T>>(p, block, device)
                                  : launch_columns<T, ColumnMaxima<T>>(p, block, device);
  });
  return true;
}

}  // namespace unpool::cuda
