// Scatter of 16-bit elements by int64 indices, in channels-first 2D planes of any width.
//
// A block builds a tile of whole rows, or of whole planes, in shared memory. The tile is contiguous
// in the output and so are its inputs, so an index is nearly the address to write to. Each element
// of the tile has 32 bits:
//
// - An unpool puts the input's number above its value, and the last input wins by atomicMax.
//   A tile has fewer than 2^16 inputs.
// - A gradient sums in float32. Windows that overlap take turns, as in scatter_tiles.cu.
#include "cuda/scatter.cuh"
#include "cuda/tiling.h"

namespace unpool::cuda {
namespace {

constexpr int V = 8;                        // elements in a vector of the output
constexpr int kBatch = 8;                   // inputs that a thread loads at once
constexpr int kInputs = kBatch * kThreads;  // that a tile should have
constexpr int kEnoughBlocks = 512;
constexpr int kCapacity = 12000;  // elements of a tile; they fit the 48 kB that any block may have

struct RowParams {
  ScatterInput io;
  Window height, width;
  Divisor tiles_per_plane;
  int planes, planes_per_tile, rows_per_tile;  // a tile has one plane or all rows
  Divisor in_plane, in_width, out_width, row_stride, column_stride;
  int column_turns, phases;
};

template <class T>
__device__ void write_tile(const unsigned* words, T* y, int skew, int length) {
#pragma unroll 2
  for (int at = threadIdx.x * V - skew; at < length; at += blockDim.x * V) {
    const auto stored = *reinterpret_cast<const Vector<unsigned, V>*>(words + at);
    Vector<T, V> vector;
    if constexpr (std::is_integral_v<T>) {
#pragma unroll
      for (int i = 0; i < V; ++i) vector[i] = T(stored[i]);
    } else {
      float sums[V];
      memcpy(sums, &stored, sizeof sums);
      vector = narrowed<T>(sums);
    }
    if (at >= 0 && at + V <= length) {
      store_vector(y + at, vector);
    } else {
#pragma unroll
      for (int i = 0; i < V; ++i)
        if (unsigned(at + i) < unsigned(length)) y[at + i] = vector[i];
    }
  }
}

// T is a word to copy, or a float type to sum.
template <class T>
__global__ __launch_bounds__(kThreads) void scatter_rows_kernel(const RowParams p) {
  extern __shared__ uint4 memory[];
  unsigned group = blockIdx.x;
  const int top = p.tiles_per_plane.take(group) * p.rows_per_tile;
  const int bottom = min(top + p.rows_per_tile, p.height.size);
  const int first_plane = group * p.planes_per_tile;
  const int more_planes = min(p.planes_per_tile, p.planes - first_plane) - 1;
  const Span scan = windows_to_read(p.height, {top, bottom});
  const unsigned out_plane = p.height.size * p.width.size;
  const int length = more_planes * out_plane + (bottom - top) * p.width.size;
  const int count = more_planes * p.in_plane.value + (scan.end - scan.begin) * p.width.count;
  const int skipped = scan.begin * p.width.count, first = first_plane * p.in_plane.value + skipped;
  const T* x = static_cast<const T*>(p.io.x) + first;
  const int64_t* indices = static_cast<const int64_t*>(p.io.indices) + first;
  T* y = static_cast<T*>(p.io.y) + (first_plane * out_plane + top * p.width.size);
  const int skew = uintptr_t(y) / sizeof(T) % V;
  unsigned* words = reinterpret_cast<unsigned*>(memory) + skew;

  bool stray = false;
  int done = 0;
#pragma unroll 1
  do {
    T value[kBatch];
    int64_t wide_index[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const int i = done + u * blockDim.x + threadIdx.x;
      if (i < count) value[u] = __ldg(x + i), wide_index[u] = __ldg(indices + i);
    }
    if (done == 0) {  // while the first loads are under way
      for (int i = threadIdx.x; i * 4 < skew + length; i += blockDim.x) memory[i] = {};
      __syncthreads();
    }
    int to[kBatch], phase[kBatch];
#pragma unroll
    for (int u = 0; u < kBatch; ++u) {
      const int i = done + u * blockDim.x + threadIdx.x;
      const unsigned index = min(uint64_t(wide_index[u]), uint64_t{out_plane});
      unsigned window_row = skipped + i, row = index;
      const unsigned plane = p.in_plane.divide(window_row);
      window_row -= plane * p.in_plane.value;
      const int window_column = p.in_width.take(window_row), column = p.out_width.take(row);
      const unsigned down = row - p.height.origin(window_row);
      const unsigned right = column - p.width.origin(window_column);
      to[u] = plane * out_plane + index - top * p.width.size;
      // An unpool's index may be in any column, and in any row if the tile has them all.
      const bool fits =
          index < out_plane &&
          (std::is_integral_v<T> ? down < p.height.reach() || p.tiles_per_plane.value == 1
                                 : down < p.height.reach() && right < p.width.reach());
      stray |= i < count && !fits;
      const bool lands = i < count && fits && unsigned(to[u]) < unsigned(length);
      if constexpr (std::is_integral_v<T>) {
        if (lands) atomicMax(words + to[u], unsigned(i) << 16 | value[u]);
      } else {
        phase[u] =
            lands ? int(p.row_stride.divide(down) * p.column_turns + p.column_stride.divide(right))
                  : -1;
      }
    }
    if constexpr (!std::is_integral_v<T>) {
      float* sums = reinterpret_cast<float*>(words);
#pragma unroll 1
      for (int turn = p.phases - 1; turn >= 0; --turn) {
        float before[kBatch];
#pragma unroll
        for (int u = 0; u < kBatch; ++u)
          if (phase[u] == turn) before[u] = sums[to[u]];
#pragma unroll
        for (int u = 0; u < kBatch; ++u)
          if (phase[u] == turn) sums[to[u]] = before[u] + float(value[u]);
        __syncthreads();
      }
    }
  } while ((done += kBatch * blockDim.x) < count);
  if (std::is_integral_v<T>) __syncthreads();
  write_tile(words, y, skew, length);
  p.io.report(stray);
}

// How many windows along an axis may hold one position.
int turns(const Window& window) { return ceil_div(window.reach(), window.stride); }

// Large windows have many phases, or leave a tile too few inputs. Windows past the end of the axis,
// which only an unpool can have, would all fall to the last tile.
bool suits_rows(const Window& w) {
  return !w.is_adaptive() && w.stride <= 4 && turns(w) <= 4 && w.pad < w.reach() &&
         w.origin(w.count - 1) < w.size;
}

// The height of a tile that is a part of a plane, or 0 if the rows are too long for that to pay.
int tile_rows(const Window& height, const Window& width) {
  // These count rows of windows: those that a tile reads besides its own, and the most of its own.
  const int halo = turns(height) - 1 + (height.reach() > height.stride + 1);
  const int most = std::min(std::max(kInputs / width.count - halo, 3 * halo),
                            kCapacity / width.size / height.stride);
  if (most < std::max(2 * halo, 1)) return 0;
  const int strides = ceil_div(height.size, height.stride);
  return ceil_div(strides, ceil_div(strides, most)) * height.stride;
}

}  // namespace

std::optional<Coverage> try_scatter_rows(const Job& job, const Windows& windows,
                                         const ScatterInput& io, const Device& device) {
  const auto& [depth, height, width] = windows.axis;
  if (element_size(job.dtype) != 2 || job.inner > 1 || job.compact || depth.size > 1 ||
      depth.count > 1 || depth.pad > 0 || !suits_rows(height) || !suits_rows(width))
    return {};
  const int whole_planes = std::min(kInputs / volume(job.in), kCapacity / volume(job.out));
  const int planes = std::clamp(whole_planes, 1, ceil_div(job.outer, kEnoughBlocks));
  const int rows = whole_planes ? height.size : tile_rows(height, width);
  if (rows == 0) return {};
  const int tiles = ceil_div(height.size, rows), blocks = ceil_div(job.outer, planes) * tiles;
  if (size_t(blocks) > scatter_workspace(job.y_count())) return {};  // each needs a verdict

  const RowParams p{io,
                    height,
                    width,
                    tiles,
                    job.outer,
                    planes,
                    rows,
                    volume(job.in),
                    width.count,
                    width.size,
                    height.stride,
                    width.stride,
                    turns(width),
                    turns(height) * turns(width)};
  void (*kernel)(RowParams) = scatter_rows_kernel<Word<2>>;
  if (io.sums)
    with_half_type(job.dtype, [&](auto type) { kernel = scatter_rows_kernel<decltype(type)>; });
  launch(kernel, p, device, blocks, kThreads,
         (planes * rows * width.size + 2 * V) * sizeof(unsigned));
  return Coverage{planes, tiles, 1};
}

}  // namespace unpool::cuda
