// Fast scatter for the two common kinds of window: those that tile the plane, and 3x3 ones with
// stride 2. A "cell" is the stride-sized box of the output that belongs to one input.
// A thread takes N inputs and writes their whole cells from registers, as vectors. Its inputs are
// neighbouring channels (R = 1), or neighbours in a row whose cells are R = 2 wide.
#include "cuda/scatter.cuh"

namespace unpool::cuda {
namespace {

constexpr int kMaxCell = 64;

// How indices are read. The choice is made before the loads, so that all can be in flight at once.
enum Reading { kIndexVectors, kCodeVectors, kOneByOne };

struct CellParams {
  ScatterInput io;
  Divisor inner, width, height, depth;  // the numbers of threads along these axes
  unsigned items;
  int channels;
  Reading reading;
  Axes<int> in, out, cell;
  Axes<int> lead;  // the cells that come before the first window's
};

// A thread's first cell.
template <int R, int N>
struct Place {
  int c, x, y, z, outer;
  __device__ Place(const CellParams& p, unsigned item)
      : c(R == 1 ? p.inner.take(item) * N : 0),
        x(p.width.take(item) * (R == 1 ? 1 : N)),
        y(p.height.take(item)),
        z(p.depth.take(item)),
        outer(item) {}
};

template <class T, int N>
struct Inputs {
  Vector<T, N> value{};
  Vector<int, N> tag{};  // an index, or a code

  template <Reading kReading>
  __device__ void load(const CellParams& p, int outer, int position, int c) {
    const IndexLayout& layout = p.io.index_layout;
    value = load_vector<N>(static_cast<const T*>(p.io.x) +
                           unsigned(outer * layout.slice + position * p.channels + c));
    const unsigned at = layout.at(outer, position, c);
    if constexpr (kReading == kOneByOne) {
#pragma unroll
      for (int i = 0; i < N; ++i) tag[i] = p.io.tag(at + i * layout.channel_stride);
    } else if constexpr (kReading == kCodeVectors) {
      auto codes = load_vector<N>(static_cast<const uint8_t*>(p.io.indices) + at);
#pragma unroll
      for (int i = 0; i < N; ++i) tag[i] = codes[i];
    } else if constexpr (N == 1) {
      tag[0] = p.io.index(at);
    } else {
#pragma unroll
      for (int i = 0; i < N; i += 2) {
        auto pair = load_vector<2>(static_cast<const int64_t*>(p.io.indices) + at + i);
        tag[i] = narrow_index(pair[0]), tag[i + 1] = narrow_index(pair[1]);
      }
    }
  }
};

// Each `write` gives whether one of the thread's inputs strayed from its window.
template <class W, int R>
struct Disjoint {
  static constexpr int V = kLanes<W>, N = V / R;

  template <Reading kReading>
  __device__ static bool write(const CellParams& p, unsigned item) {
    const Place<R, N> at(p, item);
    // The last cells may lie past the last window.
    const bool has_input = at.z < p.in[0] && at.y < p.in[1] && at.x < p.in[2];
    Inputs<W, N> in;
    if (has_input)
      in.template load<kReading>(p, at.outer, (at.z * p.in[1] + at.y) * p.in[2] + at.x, at.c);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      in.value[i] = p.io.landed(in.value[i]);
      if (R > 1 && !p.io.compact) in.tag[i] -= R * i;  // as if each were in the first cell
    }

    const Axes<int> corner{{at.z * p.cell[0], at.y * p.cell[1], at.x * p.cell[2]}};
    Axes<int> count;
#pragma unroll
    for (int a = 0; a < 3; ++a) count[a] = min(p.cell[a], p.out[a] - corner[a]);
    W* plane = static_cast<W*>(p.io.y) + unsigned(at.outer * volume(p.out) * p.channels + at.c);
    int placed = 0;
#pragma unroll 1
    for (int z = 0; z < count[0]; ++z) {
#pragma unroll 1
      for (int y = 0; y < count[1]; ++y) {
#pragma unroll 1
        for (int x = 0; x < (R == 1 ? count[2] : 1); ++x) {
          int position = ((corner[0] + z) * p.out[1] + corner[1] + y) * p.out[2] + corner[2] + x;
          int tag = p.io.compact ? (z * p.cell[1] + y) * p.cell[2] + x : position;
          Vector<W, V> vector;
#pragma unroll
          for (int i = 0; i < V; ++i) {
            bool here = in.tag[i / R] == tag + i % R;
            vector[i] = here ? in.value[i / R] : 0;
            placed += here;
          }
          store_vector(plane + unsigned(position * p.channels), vector);
        }
      }
    }
    return has_input && placed != N;
  }
};

// A 2x2 cell is taps 1 and 2 of its own window, and its second row and column are also tap 0 of the
// next windows. T is a word to copy, or a float type to sum. Without padding, which only R = 1
// allows, an axis starts with half a cell that has no window of its own.
template <class T, int R>
struct Overlapping {
  static constexpr int N = R == 1 ? 4 : kLanes<T> / 2;

  // Where the cell of window j begins in the output.
  __device__ static int start(const CellParams& p, int axis, int j) {
    return 2 * j + (R == 1 ? p.lead[axis] : 0);
  }

  // Afterwards a tag is tap row * `pitch` + tap column; -1 where there is no such window.
  template <Reading kReading, int kCount>
  __device__ static Inputs<T, kCount> load(const CellParams& p, const Place<R, N>& at, int y,
                                           int x) {
    Inputs<T, kCount> in;
    const bool exists = unsigned(y) < p.in[1] && unsigned(x) < p.in[2];
    const int otherwise = R == 1 ? 0 : at.y * p.in[2] + at.x;
    in.template load<kReading>(p, at.outer, exists ? y * p.in[2] + x : otherwise, at.c);
    const int origin = (start(p, 1, y) - 1) * p.out[2] + start(p, 2, x) - 1;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      in.tag[i] = !exists ? -1 : in.tag[i] - (p.io.compact ? 0 : origin + (R == 1 ? 0 : 2 * i));
    return in;
  }

  template <Reading kReading>
  __device__ static bool write(const CellParams& p, unsigned item) {
    Place<R, N> at(p, item);
    if (R == 1) at.y -= p.lead[1], at.x -= p.lead[2];
    const int top = start(p, 1, at.y), left = start(p, 2, at.x);
    Inputs<T, N> in[2][2];
#pragma unroll
    for (int down = 0; down < 2; ++down) {
      in[down][0] = load<kReading, N>(p, at, at.y + down, at.x);
      if constexpr (R == 1) {
        in[down][1] = load<kReading, N>(p, at, at.y + down, at.x + 1);
      } else {
        auto last = load<kReading, 1>(p, at, at.y + down, at.x + N);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          in[down][1].value[i] = i + 1 < N ? in[down][0].value[(i + 1) % N] : last.value[0];
          in[down][1].tag[i] = i + 1 < N ? in[down][0].tag[(i + 1) % N] : last.tag[0];
        }
      }
    }

    const int pitch = p.io.compact ? 3 : p.out[2];
    auto element = [&](int y, int x, int i) {
      std::conditional_t<std::is_integral_v<T>, T, float> result = 0;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int down = k / 2, right = k % 2;
        if (down > y || right > x) continue;
        if (in[down][right].tag[i] != (down ? 0 : y + 1) * pitch + (right ? 0 : x + 1)) continue;
        if constexpr (std::is_integral_v<T>)
          result = in[down][right].value[i];
        else
          result += float(in[down][right].value[i]);
      }
      return T(result);
    };
    T* cell = static_cast<T*>(p.io.y) +
              (((at.outer * p.out[1] + top) * p.out[2] + left) * p.channels + at.c);
#pragma unroll
    for (int y = 0; y < 2; ++y) {
#pragma unroll
      for (int x = 0; x < 2 / R; ++x) {
        Vector<T, N * R> vector;
#pragma unroll
        for (int i = 0; i < N * R; ++i) vector[i] = element(y, x + i % R, i / R);
        if (unsigned(top + y) < p.out[1] && unsigned(left + x) < p.out[2])
          store_vector(cell + (y * p.out[2] + x) * p.channels, vector);
      }
    }

    bool stray = false;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int tag = in[0][0].tag[i], y = (tag >= pitch) + (tag >= 2 * pitch), x = tag - y * pitch;
      stray |= unsigned(x) > 2 || unsigned(top - 1 + y) >= p.out[1] ||
               unsigned(left + (R == 1 ? 0 : 2 * i) - 1 + x) >= p.out[2];
    }
    return stray && (R > 1 || (unsigned(at.y) < p.in[1] && unsigned(at.x) < p.in[2]));
  }
};

template <class Cells>
__device__ bool write_cells(const CellParams& p, unsigned item) {
  return p.reading == kIndexVectors  ? Cells::template write<kIndexVectors>(p, item)
         : p.reading == kCodeVectors ? Cells::template write<kCodeVectors>(p, item)
                                     : Cells::template write<kOneByOne>(p, item);
}

template <class Cells>
__global__ __launch_bounds__(kThreads) void scatter_cells_kernel(const CellParams p) {
  unsigned item = blockIdx.x * kThreads + threadIdx.x;
  p.io.report(item < p.items && !p.io.has_failed() && write_cells<Cells>(p, item));
}

// A second guess is seldom needed, so it has few blocks.
template <class Cells>
__global__ __launch_bounds__(kThreads) void second_guess_kernel(const CellParams p) {
  if (!*p.io.first_verdict) return;
  bool stray = false;
  for (unsigned item = blockIdx.x * kThreads + threadIdx.x; item < p.items && !stray;
       item += gridDim.x * kThreads)
    stray = write_cells<Cells>(p, item);
  p.io.report(stray);
}

template <template <class, int> class Cells, class T>
Coverage launch_cells(const Job& job, const Windows& windows, const ScatterInput& io,
                      const Device& device) {
  Axes<int> cell, cells, lead;
  for (int a = 0; a < 3; ++a) {
    lead[a] = windows[a].kernel - windows[a].stride - windows[a].pad;
    cells[a] = ceil_div(job.out[a] + lead[a], cell[a] = windows[a].stride);
  }
  const bool rows = job.inner == 1;
  if (rows) cells[2] /= Cells<T, 2>::N;
  const int inner = rows ? 1 : job.inner / Cells<T, 1>::N, items = volume(cells) * inner;
  CellParams p{io,
               inner,
               cells[2],
               cells[1],
               cells[0],
               unsigned(job.outer * items),
               job.inner,
               job.planar_indices || !is_aligned(job.indices) ? kOneByOne
               : job.compact                                  ? kCodeVectors
                                                              : kIndexVectors,
               job.in,
               job.out,
               cell,
               lead};
  auto kernel = rows ? scatter_cells_kernel<Cells<T, 2>> : scatter_cells_kernel<Cells<T, 1>>;
  unsigned threads = p.items;
  if constexpr (std::is_integral_v<T> && std::is_same_v<Cells<T, 1>, Overlapping<T, 1>>) {
    if (io.first_verdict)
      kernel = second_guess_kernel<Cells<T, 1>>, threads = std::min(threads, 2u * kResidentThreads);
  }
  launch(kernel, p, device, ceil_div<unsigned>(threads, kThreads));
  return {1, items, kThreads};
}

bool is_disjoint(const Window& w) {
  return w.kernel == w.stride && w.kernel <= kMaxCell && w.pad == 0 && w.dilation == 1 &&
         w.count <= ceil_div(w.size, w.stride);
}

bool is_three_by_two(const Window& w, bool needs_pad) {
  return w.kernel == 3 && w.stride == 2 && w.dilation == 1 && w.size >= 3 &&
         (w.pad == 1 ? w.count == ceil_div(w.size, 2)
                     : w.pad == 0 && !needs_pad && w.count <= w.size / 2);
}

}  // namespace

std::optional<Coverage> try_scatter_cells(const Job& job, const Windows& windows,
                                          const ScatterInput& io, const Device& device) {
  const auto& [depth, height, width] = windows.axis;
  const int bytes = element_size(job.dtype);
  const bool rows = job.inner == 1 && width.stride == 2 && width.size == 2 * width.count &&
                    width.size % (16 / bytes) == 0 && is_aligned(job.x) && is_aligned(job.y);
  if ((bytes != 2 && bytes != 4) || !(rows || fits_words(job)) || !is_disjoint(depth)) return {};

  if (is_disjoint(height) && is_disjoint(width) &&
      depth.kernel * height.kernel * width.kernel <= kMaxCell)
    return (bytes == 2 ? launch_cells<Disjoint, Word<2>>
                       : launch_cells<Disjoint, Word<4>>)(job, windows, io, device);
  if (depth.size > 1 || depth.kernel > 1 || !is_three_by_two(height, rows) ||
      !is_three_by_two(width, rows))
    return {};
  auto launcher =
      bytes == 2 ? launch_cells<Overlapping, Word<2>> : launch_cells<Overlapping, Word<4>>;
  if (io.sums)
    with_tuned_type(job.dtype,
                    [&](auto type) { launcher = launch_cells<Overlapping, decltype(type)>; });
  return launcher(job, windows, io, device);
}

}  // namespace unpool::cuda
