// Scatter for any window and layout. A block builds one box of the output in shared memory, from
// the inputs whose windows meet it, and then copies it out in aligned vectors.
//
// Windows that overlap take turns, in "phases". Of two windows that reach the same element, the
// earlier has it more strides from its own origin. So that distance, counted down, orders them
// row-major, and the inputs of one phase never collide.
#include "cuda/scatter.cuh"
#include "cuda/tiling.h"

namespace unpool::cuda {
namespace {

struct TileParams {
  ScatterInput io;
  Windows windows;
  Tiling tiling;
  Divisor tiles[kDims];
  Divisor tag_width, tag_height;  // take an index or a code apart
  Axes<Divisor> stride;
  Axes<int> turns;  // phases per axis
  int phases;
  bool serial;  // each thread has a phase of its own
  Divisor run_vectors, runs[kDims - 1];
  int vectors;  // in a tile, at most
};

// A block's part of the output, and the inputs that it reads.
struct Tile {
  int begin[kDims], extent[kDims];
  int scan_begin[kDims];
  Divisor scan[kDims];  // along the lane axis this counts threads
  int scan_count[kDims];
};

// Thread d works out axis d.
__device__ void locate(const TileParams& p, Tile& tile, int d) {
  unsigned rest = blockIdx.x;
  int index = 0, extent = 0, size = 0;
  Window window{};
#pragma unroll
  for (int k = kDims - 1; k >= 0; --k) {
    int i = p.tiles[k].take(rest);
    if (k != d) continue;
    index = i, extent = p.tiling.extent[k], size = p.tiling.size[k];
    if (k >= 1 && k <= 3) window = p.windows[k - 1];
  }
  Span span{index * extent, min(index * extent + extent, size)}, scan = span;
  if (d >= 1 && d <= 3) {
    // The outer tiles also take the windows that miss the plane, so that every input is seen.
    scan = window.meeting(span);
    if (span.begin == 0) scan.begin = 0;
    if (span.end == size) scan.end = window.count;
  }
  int count = max(scan.end - scan.begin, 0);
  if (d == p.tiling.lane_dim) count = ceil_div(count, kTileLanes);
  tile.begin[d] = span.begin, tile.extent[d] = span.end - span.begin;
  tile.scan_begin[d] = scan.begin, tile.scan_count[d] = count, tile.scan[d] = max(count, 1);
}

// What one thread has to put in the tile.
template <class T>
struct Moves {
  T value[kTileLanes];
  int to[kTileLanes], phase[kTileLanes];  // phase -1: nothing
};

template <class T, bool kPhased>
__device__ bool read_inputs(const TileParams& p, const Tile& tile, unsigned item, int skew,
                            Moves<T>& moves) {
  const Tiling& t = p.tiling;
  int j[kDims];
#pragma unroll
  for (int d = kDims - 1; d > 0; --d) j[d] = tile.scan[d].take(item);
  j[0] = item;

  const bool by_channel = t.lane_dim > 0;
  const int lane_step = tile.scan_count[t.lane_dim], lane_end = tile.extent[t.lane_dim];
  const int lane_first = by_channel ? j[4] : j[0];
  const int outer = tile.begin[0] + j[0], channel = tile.begin[4] + j[4];
  int position = 0;
#pragma unroll
  for (int a = 0; a < 3; ++a) {
    j[a + 1] += tile.scan_begin[a + 1];
    position = position * p.windows[a].count + j[a + 1];
  }
  const IndexLayout& layout = p.io.index_layout;
  const unsigned x_at = outer * layout.slice + position * t.size[4] + channel;
  const unsigned x_step = lane_step * (by_channel ? 1 : layout.slice);
  const unsigned tag_at = layout.at(outer, position, channel);
  const unsigned tag_step = lane_step * (by_channel ? layout.channel_stride : layout.slice);
  int tags[kTileLanes];
#pragma unroll
  for (int i = 0; i < kTileLanes; ++i) {
    int lane = lane_first + i * lane_step < lane_end ? i : 0;
    tags[i] = p.io.tag(tag_at + lane * tag_step);
    moves.value[i] = __ldg(static_cast<const T*>(p.io.x) + (x_at + lane * x_step));
  }

  // Per axis, relative to the tile: the window, and the part of it in the tile.
  Axes<int> origin, begin, length, inside_begin, inside_length, shift, scale;
#pragma unroll
  for (int a = 0; a < 3; ++a) {
    const Window& window = p.windows[a];
    Span taps = window.taps(j[a + 1]);
    int corner = tile.begin[a + 1];
    origin[a] = (window.is_adaptive() ? taps.begin : window.origin(j[a + 1])) - corner;
    begin[a] = taps.begin - corner;
    length[a] = max(taps.end - taps.begin, 0);
    inside_begin[a] = max(begin[a], 0);
    inside_length[a] = max(min(taps.end - corner, tile.extent[a + 1]) - inside_begin[a], 0);
    shift[a] = p.io.compact ? origin[a] : -corner;
    scale[a] = p.io.compact ? window.dilation : 1;
  }
  const int base = skew + j[0] * t.pitch[0] + j[4],
            step = lane_step * (by_channel ? 1 : t.pitch[0]);
  bool stray = false;
#pragma unroll
  for (int i = 0; i < kTileLanes; ++i) {
    unsigned rest = tags[i];
    Axes<int> at;
    at[2] = p.tag_width.take(rest), at[1] = p.tag_height.take(rest), at[0] = rest;
    bool valid = tags[i] >= 0, inside = valid && lane_first + i * lane_step < lane_end;
    int to = base + i * step, phase = 0;
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      at[a] = at[a] * scale[a] + shift[a];
      valid &= unsigned(at[a] - begin[a]) < unsigned(length[a]);
      inside &= unsigned(at[a] - inside_begin[a]) < unsigned(inside_length[a]);
      to += at[a] * t.pitch[a + 1];
      if constexpr (kPhased)
        phase = phase * p.turns[a] + min(p.stride[a].divide(at[a] - origin[a]), p.turns[a] - 1u);
    }
    if (kPhased && p.serial) phase = kThreads - 1 - threadIdx.x;
    stray |= !valid;
    moves.to[i] = to;
    moves.phase[i] = inside ? phase : -1;
  }
  return stray;
}

template <class T, class Stored>
__device__ void write_tile(const TileParams& p, const Tile& tile, const Stored* shared, int corner,
                           int skew) {
  constexpr int V = kLanes<T>;
  const Tiling& t = p.tiling;
  const int length = tile.extent[t.run_dim] * t.stride[t.run_dim];
#pragma unroll 2
  for (unsigned item = threadIdx.x; item < p.vectors; item += kThreads) {
    unsigned rest = item;
    int column = p.run_vectors.take(rest), from = skew;
    unsigned to = corner;
    bool exists = true;
#pragma unroll
    for (int d = kDims - 2; d >= 0; --d) {
      if (d >= t.run_dim) continue;
      int i = p.runs[d].take(rest);
      exists &= i < tile.extent[d];
      from += i * t.pitch[d], to += i * t.stride[d];
    }
    int offset = column * V - (from & (V - 1));  // of the vector, from the start of its run
    if (!exists || offset >= length) continue;
    const auto stored = *reinterpret_cast<const Vector<Stored, V>*>(shared + from + offset);
    Vector<T, V> vector;
#pragma unroll
    for (int i = 0; i < V; ++i) vector[i] = T(stored[i]);
    T* y = static_cast<T*>(p.io.y) + int(to + offset);
    if (offset >= 0 && offset + V <= length) {
      store_vector(y, vector);
    } else {
#pragma unroll
      for (int i = 0; i < V; ++i)
        if (unsigned(offset + i) < unsigned(length)) y[i] = vector[i];
    }
  }
}

// T is a word to copy, or a float type to sum.
template <class T, bool kPhased>
__global__ __launch_bounds__(kThreads) void scatter_tiles_kernel(
    const __grid_constant__ TileParams p) {
  constexpr bool kAdds = !std::is_integral_v<T>;
  using Stored = std::conditional_t<kAdds, Sum<T>, T>;
  extern __shared__ uint4 memory[];
  __shared__ Tile tile;
  if (threadIdx.x < kDims) locate(p, tile, threadIdx.x);
  for (int i = threadIdx.x; i < p.tiling.elements / kLanes<Stored>; i += kThreads) memory[i] = {};
  __syncthreads();

  Stored* shared = reinterpret_cast<Stored*>(memory);
  int corner = 0, items = 1;
#pragma unroll
  for (int d = 0; d < kDims; ++d)
    corner += tile.begin[d] * p.tiling.stride[d], items *= tile.scan_count[d];
  const int skew = (uintptr_t(p.io.y) / sizeof(T) + corner) % kLanes<T>;
  bool stray = false;
#pragma unroll 1
  for (int first = 0; first < items; first += kThreads) {
    Moves<T> moves{{}, {}, {-1, -1, -1, -1}};
    if (first + threadIdx.x < items)
      stray |= read_inputs<T, kPhased>(p, tile, first + threadIdx.x, skew, moves);
#pragma unroll 1
    for (int phase = kPhased ? p.phases - 1 : 0; phase >= 0; --phase) {
#pragma unroll
      for (int i = 0; i < kTileLanes; ++i) {
        if (moves.phase[i] != phase) continue;
        if constexpr (kAdds)
          shared[moves.to[i]] += Stored(moves.value[i]);
        else
          shared[moves.to[i]] = p.io.landed(moves.value[i]);
      }
      if constexpr (kPhased) __syncthreads();
    }
  }
  if constexpr (!kPhased) __syncthreads();
  write_tile<T>(p, tile, shared, corner, skew);
  p.io.report(stray);
}

void plan_phases(TileParams& p) {
  int64_t phases = 1;
  for (int a = 0; a < 3; ++a) {
    const Window& w = p.windows[a];
    // Adaptive windows share only an end element with a neighbour, unless they outnumber the
    // elements.
    p.stride[a] = std::max(w.stride, 1);
    p.turns[a] = !w.overlaps() ? 1 : w.is_adaptive() ? 2 : ceil_div(w.reach(), w.stride);
    p.serial |= w.is_adaptive() && w.count > w.size;
    phases = std::min<int64_t>(phases * p.turns[a], kThreads + 1);
  }
  p.serial |= phases > kThreads;
  p.phases = p.serial ? kThreads : int(phases);
}

}  // namespace

Coverage scatter_tiles(const Job& job, const Windows& windows, const ScatterInput& io,
                       const Device& device) {
  TileParams p{io, windows};
  plan_phases(p);
  bool adds = io.sums && p.phases > 1;
  int bytes = element_size(job.dtype), vector = 16 / bytes,
      stored = adds ? std::max(bytes, 4) : bytes;
  const Tiling& t = p.tiling =
      plan_tiles(job, windows, knob("TB", 32768) / std::max(stored, knob("TM", 4)), vector);
  p.tag_width = job.compact ? windows[2].kernel : job.out[2];
  p.tag_height = job.compact ? windows[1].kernel : job.out[1];

  int blocks = 1;
  bool aligned = is_aligned(job.y);  // every run starts on a vector
  p.vectors = 1;
  for (int d = 0; d < kDims; ++d) {
    p.tiles[d] = ceil_div(t.size[d], t.extent[d]);
    blocks *= p.tiles[d].value;
    if (d < t.run_dim) p.runs[d] = t.extent[d], p.vectors *= t.extent[d];
    if (d <= t.run_dim) aligned &= t.stride[d] * (d == t.run_dim ? t.extent[d] : 1) % vector == 0;
  }
  p.run_vectors =
      ceil_div(t.extent[t.run_dim] * t.stride[t.run_dim] + (aligned ? 0 : vector - 1), vector);
  p.vectors *= p.run_vectors.value;
  require(size_t(blocks) <= scatter_workspace(job.y_count()), "too many tiles");

  void (*kernel)(TileParams);
  if (adds) {
    with_float_type(job.dtype,
                    [&](auto type) { kernel = scatter_tiles_kernel<decltype(type), true>; });
  } else {
    with_word(bytes, [&](auto word) {
      using W = decltype(word);
      kernel = p.phases > 1 ? scatter_tiles_kernel<W, true> : scatter_tiles_kernel<W, false>;
    });
  }
  launch(kernel, p, device, blocks, kThreads, t.elements * stored);
  return {t.extent[0], blocks / int(p.tiles[0].value), 1};
}

}  // namespace unpool::cuda
