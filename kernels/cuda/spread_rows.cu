// The gradient of an adaptive average pool, for channels-first planes of 16-bit floats.
//
// Along an axis, the positions that lie in the same windows form a "zone": one window's own part,
// or the position that two windows share. The gradient is constant where the zones of all axes
// cross, so a block works out those few values first, and then fills its rows by looking them up.
// Eight rows are a whole number of vectors, so a thread that moves on by a multiple of eight rows
// keeps its columns.
#include "cuda/adaptive.cuh"

namespace unpool::cuda {
namespace {

constexpr int V = 8;       // elements in a vector
constexpr int kPiece = 8;  // windows of a line that one thread takes
constexpr int kEnoughBlocks = 512;

struct Zones {
  AdaptiveAxis axis;
  int shared;  // 1 if neighbouring windows may share a position, else 0
  Divisor count;

  Zones(int size, int windows)
      : axis(size, windows), shared(size % windows > 0), count(windows + shared * (windows - 1)) {}

  __device__ int of(int position) const {
    const Span windows = axis.holding(position);
    return windows.begin + shared * (windows.end - 1);
  }
  __device__ Span windows(int zone) const {
    return {zone >> shared, ((zone + shared) >> shared) + 1};
  }
};

// A block's x axis is the vectors of eight rows, and its y axis is such groups of rows.
struct SpreadParams {
  const void* dy;
  void* dx;
  AdaptiveAxis depth;
  Zones height, width;
  Divisor pieces;            // of a line
  int rows, rows_per_block;  // of all planes together

  // A line is a zone of the height in one slab. The lines of all slabs are numbered in order.
  __device__ int line_of(unsigned row) const {
    const int y = height.axis.size.take(row);
    return row * height.count.value + height.of(y);
  }
};

__device__ float inverse_length(const AdaptiveAxis& axis, int window) {
  const Span span = axis.taps(window);
  return __fdividef(1, float(span.end - span.begin));
}

// Works out the gradient in the zones of one piece of a line.
template <class T>
__device__ void fill_line(const SpreadParams& p, unsigned line, int first, T* values) {
  const Span high = p.height.windows(p.height.count.take(line));
  const Span deep = p.depth.holding(p.depth.size.take(line));
  const int windows = p.width.axis.count.value, slab = p.height.axis.count.value * windows;
  const T* dy = static_cast<const T*>(p.dy) +
                ((line * p.depth.count.value + deep.begin) * slab + high.begin * windows);
  const bool two_rows = high.end - high.begin > 1, two_slabs = deep.end - deep.begin > 1;
  const float upper = inverse_length(p.height.axis, high.begin),
              lower = inverse_length(p.height.axis, high.end - 1);
  const float front = inverse_length(p.depth, deep.begin),
              back = inverse_length(p.depth, deep.end - 1);
  auto in_slab = [&](const T* at) {
    return float(__ldg(at)) * upper + (two_rows ? float(__ldg(at + windows)) * lower : 0);
  };
  // The zone that two pieces share belongs to the first, which thus reads one more window.
  const int own_end = min(first + kPiece, windows), end = min(own_end + p.width.shared, windows);
  float before = 0;
#pragma unroll 3
  for (int j = first; j < end; ++j) {
    const float total = in_slab(dy + j) * front + (two_slabs ? in_slab(dy + slab + j) * back : 0);
    const float share = total * inverse_length(p.width.axis, j);
    if (j < own_end) values[j << p.width.shared] = T(share);
    if (p.width.shared && j > first) values[2 * j - 1] = T(before + share);
    before = share;
  }
}

template <class T>
__global__ __launch_bounds__(kThreads) void spread_rows_kernel(const SpreadParams p) {
  extern __shared__ uint4 memory[];
  int* line_starts = reinterpret_cast<int*>(memory);  // of each row, in `values`
  T* values = reinterpret_cast<T*>(line_starts + p.rows_per_block);
  const int first = blockIdx.x * p.rows_per_block, rows = min(p.rows_per_block, p.rows - first);
  const int first_line = p.line_of(first), zones = p.width.count.value;
  const int count = (p.line_of(first + rows - 1) + 1 - first_line) * p.pieces.value;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
#pragma unroll 1
  for (int i = thread; i < count; i += threads) {
    unsigned line = i;
    const int piece = p.pieces.take(line);
    fill_line(p, first_line + line, piece * kPiece, values + line * zones);
  }
#pragma unroll 1
  for (int row = thread; row < rows; row += threads)
    line_starts[row] = (p.line_of(first + row) - first_line) * zones;
  __syncthreads();

  const int width = p.width.axis.size.value, end = rows * width;
  T* dx = static_cast<T*>(p.dx) + first * width;
#pragma unroll 1
  for (int vector = threadIdx.x; vector < width; vector += blockDim.x) {
    const int* start[V];
    const T* column[V];
#pragma unroll
    for (int i = 0; i < V; ++i) {
      unsigned row = vector * V + i;
      column[i] = values + p.width.of(p.width.axis.size.take(row));
      start[i] = line_starts + row;
    }
    int row = threadIdx.y * V, at = row * width + vector * V;
#pragma unroll 2
    for (; at + V <= end; row += blockDim.y * V, at += blockDim.y * V * width) {
      Vector<T, V> result;
#pragma unroll
      for (int i = 0; i < V; ++i) result[i] = column[i][start[i][row]];
      store_vector(dx + at, result);
    }
#pragma unroll
    for (int i = 0; i < V; ++i)
      if (at + i < end) dx[at + i] = column[i][start[i][row]];
  }
}

}  // namespace

bool try_spread_rows(const Job& job, const Device& device) {
  int height = job.out[1], width = job.out[2];
  if (!has_half_planes(job) || !is_aligned(job.y) || job.in[0] > job.out[0] || job.in[1] > height ||
      job.in[2] > width || width > 1 << 16)
    return false;
  // The look-up pays in a large job whose zones have many elements each.
  if (job.y_count() < 1 << 23 || job.y_count() / job.x_count() < (width < 32 ? 4 : 9)) return false;
  if (job.in[1] == 1 && job.in[2] == 1 && height * width <= kThreads) width *= height, height = 1;
  const int across = ceil_div(width, ceil_div(width, kThreads));
  const dim3 block(across, kThreads / across);
  SpreadParams p{job.x,
                 job.y,
                 {job.out[0], job.in[0]},
                 {height, job.in[1]},
                 {width, job.in[2]},
                 ceil_div(job.in[2], kPiece),
                 job.y_count() / width};
  auto shared_bytes = [&](int64_t rows) {
    const int64_t lines = (rows * job.in[1] << p.height.shared) / height + 4;
    return rows * sizeof(int) + lines * p.width.count.value * 2;
  };
  // A thread's set-up pays with many rows, as long as enough blocks remain and fit at once.
  int& rows = p.rows_per_block = V * block.y * 16;
  while (rows > V * block.y && (shared_bytes(rows) > 32 << 10 || p.rows / rows < kEnoughBlocks))
    rows /= 2;
  const size_t bytes = shared_bytes(rows);
  if (bytes > 48 << 10) return false;
  with_half_type(job.dtype, [&](auto type) {
    launch(spread_rows_kernel<decltype(type)>, p, device, ceil_div(p.rows, rows), block, bytes);
  });
  return true;
}

}  // namespace unpool::cuda
