// Windows that tile the plane: a thread reads a few inputs and writes their whole cells, a vector
// at a time. The inputs are neighbouring channels (R = 1), or neighbours in a row whose windows are
// R = 2 wide.
#include "cuda/scatter.cuh"

namespace unpool::cuda {
namespace {

constexpr int kMaxCell = 64;

struct CellParams {
  ScatterInput io;
  Divisor inner, width, height, depth;  // count threads
  unsigned items;
  int channels;
  bool index_vectors;
  Axes<int> in, out, cell;
};

template <int N>
__device__ Vector<int, N> load_tags(const CellParams& p, unsigned at) {
  Vector<int, N> tags;
  if (!p.index_vectors) {
#pragma unroll
    for (int i = 0; i < N; ++i) tags[i] = p.io.tag(at + i * p.io.index_layout.channel_stride);
  } else if (p.io.compact) {
    auto codes = load_vector<N>(static_cast<const uint8_t*>(p.io.indices) + at);
#pragma unroll
    for (int i = 0; i < N; ++i) tags[i] = codes[i];
  } else {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      auto pair = load_vector<2>(static_cast<const int64_t*>(p.io.indices) + at + i);
      tags[i] = narrow_index(pair[0]), tags[i + 1] = narrow_index(pair[1]);
    }
  }
  return tags;
}

// Gives whether an input found no place in its cell.
template <class W, int R>
__device__ bool write_cells(const CellParams& p, unsigned item) {
  constexpr int V = kLanes<W>, N = V / R;
  const int c = R == 1 ? p.inner.take(item) * N : 0, x = p.width.take(item) * (R == 1 ? 1 : N);
  const int y = p.height.take(item), z = p.depth.take(item), outer = item;

  // The last cells may lie past the last window.
  const bool has_input = z < p.in[0] && y < p.in[1] && x < p.in[2];
  Vector<W, N> values{};
  Vector<int, N> tags{};
  if (has_input) {
    int position = (z * p.in[1] + y) * p.in[2] + x;
    values = load_vector<N>(static_cast<const W*>(p.io.x) +
                            unsigned((outer * volume(p.in) + position) * p.channels + c));
    tags = load_tags<N>(p, p.io.index_layout.at(outer, position, c));
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    values[i] = p.io.landed(values[i]);
    if (R > 1 && !p.io.compact) tags[i] -= R * i;  // as if each were in the thread's first cell
  }

  const Axes<int> corner{{z * p.cell[0], y * p.cell[1], x * p.cell[2]}};
  Axes<int> count;
#pragma unroll
  for (int a = 0; a < 3; ++a) count[a] = min(p.cell[a], p.out[a] - corner[a]);
  W* plane = static_cast<W*>(p.io.y) + unsigned(outer * volume(p.out) * p.channels + c);
  int placed = 0;
#pragma unroll 1
  for (int tz = 0; tz < count[0]; ++tz) {
#pragma unroll 1
    for (int ty = 0; ty < count[1]; ++ty) {
#pragma unroll 1
      for (int tx = 0; tx < (R == 1 ? count[2] : 1); ++tx) {
        int position = ((corner[0] + tz) * p.out[1] + corner[1] + ty) * p.out[2] + corner[2] + tx;
        int tag = p.io.compact ? (tz * p.cell[1] + ty) * p.cell[2] + tx : position;
        Vector<W, V> vector;
#pragma unroll
        for (int i = 0; i < V; ++i) {
          bool here = tags[i / R] == tag + i % R;
          vector[i] = here ? values[i / R] : 0;
          placed += here;
        }
        store_vector(plane + unsigned(position * p.channels), vector);
      }
    }
  }
  return has_input && placed != N;
}

template <class W, int R>
__global__ __launch_bounds__(kThreads) void scatter_cells_kernel(const CellParams p) {
  unsigned item = blockIdx.x * kThreads + threadIdx.x;
  p.io.report(item < p.items && write_cells<W, R>(p, item));
}

}  // namespace

std::optional<Coverage> try_scatter_cells(const Job& job, const Windows& windows,
                                          const ScatterInput& io, const Device& device) {
  int bytes = element_size(job.dtype), lanes = 16 / bytes;
  Axes<int> cell, cells;
  for (int a = 0; a < 3; ++a) {
    const Window& w = windows[a];
    if (w.kernel != w.stride || w.pad || w.dilation > 1 || w.kernel > kMaxCell) return {};
    cell[a] = w.kernel;
    cells[a] = ceil_div(w.size, w.kernel);
    if (w.count > cells[a]) return {};
  }
  bool rows = job.inner == 1 && cell[2] == 2 && job.out[2] == 2 * job.in[2] &&
              job.out[2] % lanes == 0 && is_aligned(job.x) && is_aligned(job.y);
  if ((bytes != 2 && bytes != 4) || volume(cell) > kMaxCell || !(rows || fits_words(job)) ||
      !knob("CELLS", 1))
    return {};

  if (rows) cells[2] /= lanes / 2;
  int inner = rows ? 1 : job.inner / lanes, items = volume(cells) * inner;
  CellParams p{io,        inner,
               cells[2],  cells[1],
               cells[0],  unsigned(job.outer * items),
               job.inner, !job.planar_indices && is_aligned(job.indices),
               job.in,    job.out,
               cell};
  auto kernel = bytes == 2
                    ? rows ? scatter_cells_kernel<Word<2>, 2> : scatter_cells_kernel<Word<2>, 1>
                : rows ? scatter_cells_kernel<Word<4>, 2>
                       : scatter_cells_kernel<Word<4>, 1>;
  launch(kernel, p, device, ceil_div<unsigned>(p.items, kThreads));
  return Coverage{1, items, kThreads};
}

}  // namespace unpool::cuda
