// Scatter for any window and layout. A block builds one box of the output in shared memory, from
// the inputs whose windows meet it, and then copies it out in aligned vectors.
//
// Windows that overlap take turns, in "phases". If two windows reach the same element, it lies more
// strides from the origin of the earlier one. So going from the largest such distance to the
// smallest visits the windows in row-major order, and the inputs of one phase never collide.
#include "cuda/scatter.cuh"
#include "cuda/tiling.h"

namespace unpool::cuda {
namespace {

constexpr int G = kTileLanes;
constexpr int kTileBytes = 32 << 10;
constexpr int kNoPhase = INT_MIN / 2;  // stays negative under all that is added to it

struct TileParams {
  ScatterInput io;
  Windows windows;
  Tiling tiling;
  Divisor tiles[kDims];
  // The inputs that a tile reads, at most. Along the lane axis this counts threads.
  Divisor scan[kDims];
  int items;
  int lane_step, lane_x, lane_tag, lane_pitch;  // from one lane to the next
  Axes<Divisor> tag_radix, stride;              // tag_radix takes an index or a code apart
  Axes<int> turns;                              // phases per axis
  int phases;
  bool serial;  // each thread has a phase of its own
  Divisor run_vectors, run_radix[kDims - 1];
  int runs;  // contiguous pieces of the output in a tile, at most
};

struct Tile {
  int begin[kDims], extent[kDims];
  Axes<Span> scan;  // the windows that it reads

  __device__ explicit Tile(const TileParams& p) {
    unsigned rest = blockIdx.x;
#pragma unroll
    for (int d = kDims - 1; d >= 0; --d) {
      begin[d] = (d ? p.tiles[d].take(rest) : rest) * p.tiling.extent[d];
      extent[d] = min(p.tiling.extent[d], p.tiling.size[d] - begin[d]);
    }
#pragma unroll
    for (int a = 0; a < 3; ++a) {
      scan[a] = {0, p.windows[a].count};
      if (p.tiles[a + 1].value > 1)
        scan[a] = windows_to_read(p.windows[a], {begin[a + 1], begin[a + 1] + extent[a + 1]});
    }
  }
};

// What one thread has to put in the tile.
template <class T>
struct Moves {
  T value[G];
  int to[G];
  int phase[G];  // negative: nothing
};

// Gives whether an input strayed from its window.
template <class T>
__device__ bool read_inputs(const TileParams& p, const Tile& tile, unsigned item, Moves<T>& moves) {
  const Tiling& t = p.tiling;
  const int c = p.scan[4].take(item);
  Axes<int> j;
  bool exists = true;
#pragma unroll
  for (int a = 2; a >= 0; --a) {
    j[a] = tile.scan[a].begin + p.scan[a + 1].take(item);
    exists &= j[a] < tile.scan[a].end;
  }
  const int plane = item;
  if (!exists || plane >= p.scan[0].value || plane >= tile.extent[0] || c >= tile.extent[4])
    return false;

  const int lane_room = t.lane_dim ? tile.extent[4] - c : tile.extent[0] - plane;
  const int position = (j[0] * p.windows[1].count + j[1]) * p.windows[2].count + j[2];
  const int outer = tile.begin[0] + plane, channel = tile.begin[4] + c;
  const unsigned x_at = outer * p.io.index_layout.slice + position * t.size[4] + channel;
  const unsigned tag_at = p.io.index_layout.at(outer, position, channel);
  int lane[G];
  unsigned rest[G];
#pragma unroll
  for (int i = 0; i < G; ++i) {
    lane[i] = i * p.lane_step < lane_room ? i : 0;  // a lane past the tile repeats the first
    moves.value[i] = __ldg(static_cast<const T*>(p.io.x) + (x_at + lane[i] * p.lane_x));
    moves.to[i] = plane * t.pitch[0] + c + i * p.lane_pitch;
    moves.phase[i] = lane[i] == i ? 0 : kNoPhase;
  }
  if (p.io.compact) {
#pragma unroll
    for (int i = 0; i < G; ++i) rest[i] = p.io.code(tag_at + lane[i] * p.lane_tag);
  } else {
#pragma unroll
    for (int i = 0; i < G; ++i)
      rest[i] = min(p.io.index(tag_at + lane[i] * p.lane_tag), unsigned(INT_MAX));
  }

  bool stray = false;
#pragma unroll
  for (int a = 2, weight = 1; a >= 0; weight *= p.turns[a--]) {
    const Window& window = p.windows[a];
    if (a < 2 && window.size == 1 && window.count == 1 && window.kernel == 1 && window.pad == 0)
      continue;
    Span span{window.origin(j[a]), window.origin(j[a]) + window.reach()};
    if (window.is_adaptive()) span = window.taps(j[a]);
    // Relative to the window's origin: the part of it in the plane, and the tile.
    const int first = max(-span.begin, 0), corner = tile.begin[a + 1] - span.begin;
    const unsigned length = max(min(span.end, window.size) - span.begin - first, 0);
    const int scale = p.io.compact ? window.dilation : 1, shift = p.io.compact ? 0 : -span.begin;
    int offset[G];
#pragma unroll
    for (int i = 0; i < G; ++i) {
      offset[i] = p.tag_radix[a].take(rest[i]) * scale + shift;
      stray |= unsigned(offset[i] - first) >= length;
      if (unsigned(offset[i] - corner) >= unsigned(tile.extent[a + 1])) moves.phase[i] = kNoPhase;
      moves.to[i] += (offset[i] - corner) * t.pitch[a + 1];
    }
    if (p.turns[a] > 1) {
#pragma unroll
      for (int i = 0; i < G; ++i)
        moves.phase[i] += min(p.stride[a].divide(offset[i]), p.turns[a] - 1u) * weight;
    }
  }
#pragma unroll
  for (int i = 0; i < G; ++i) stray |= rest[i] != 0;
#pragma unroll
  for (int i = 0; i < G; ++i) {
    // A plane with a stray is redone or invalid, so this thread's inputs can be dropped.
    if (stray) moves.phase[i] = kNoPhase;
    if (p.serial && moves.phase[i] >= 0) moves.phase[i] = kThreads - 1 - threadIdx.x;
  }
  return stray;
}

// A run is a contiguous piece of the output. This is where it starts in shared memory and in the
// output. `from` is negative if the tile is cut off before it.
struct alignas(8) Run {
  int from, to;
};

__device__ Run find_run(const TileParams& p, const Tile& tile, unsigned number, Run run) {
#pragma unroll
  for (int d = kDims - 2; d >= 0; --d) {
    if (d >= p.tiling.run_dim) continue;
    int i = p.run_radix[d].take(number);
    if (i >= tile.extent[d]) return {-1, 0};
    run = {run.from + i * p.tiling.pitch[d], run.to + i * p.tiling.stride[d]};
  }
  return run;
}

template <class T, class Stored>
__device__ void write_tile(const TileParams& p, const Stored* shared, const Run* runs, int length) {
  constexpr int V = kLanes<T>;
#pragma unroll 2
  for (unsigned item = threadIdx.x; item < p.runs * p.run_vectors.value; item += kThreads) {
    unsigned number = item;
    const int column = p.run_vectors.take(number);
    const Run run = runs[number];
    const int offset = column * V - (run.from & (V - 1));  // of the vector, in its run
    if (run.from < 0 || offset >= length) continue;
    const auto stored = *reinterpret_cast<const Vector<Stored, V>*>(shared + run.from + offset);
    Vector<T, V> vector;
#pragma unroll
    for (int i = 0; i < V; ++i) vector[i] = T(stored[i]);
    T* y = static_cast<T*>(p.io.y) + (run.to + offset);
    if (offset >= 0 && offset + V <= length) {
      store_vector(y, vector);
    } else {
#pragma unroll
      for (int i = 0; i < V; ++i)
        if (unsigned(offset + i) < unsigned(length)) y[i] = vector[i];
    }
  }
}

// T is a word to copy, or a float type to sum as a Stored.
template <class T, class Stored = T>
__global__ __launch_bounds__(kThreads) void scatter_tiles_kernel(
    const __grid_constant__ TileParams p) {
  extern __shared__ uint4 memory[];
  const Tiling& t = p.tiling;
  const int words = t.elements / kLanes<Stored>;
  Run* runs = reinterpret_cast<Run*>(memory + words);
  const Tile tile(p);
  int corner = 0, length = 0;
#pragma unroll
  for (int d = 0; d < kDims; ++d) {
    corner += tile.begin[d] * t.stride[d];
    length += tile.extent[d] * (d == t.run_dim ? t.stride[d] : 0);
  }
  const int skew = (uintptr_t(p.io.y) / sizeof(T) + corner) % kLanes<T>;
  Stored* shared = reinterpret_cast<Stored*>(memory) + skew;
#pragma unroll 1
  for (int i = threadIdx.x; i < p.runs; i += kThreads)
    runs[i] = find_run(p, tile, i, {skew, corner});
#pragma unroll 4
  for (int i = threadIdx.x; i < words; i += kThreads) memory[i] = {};
  __syncthreads();

  bool stray = false;
#pragma unroll 1
  for (int first = 0; first < p.items; first += kThreads) {
    Moves<T> moves{{}, {}, {kNoPhase, kNoPhase, kNoPhase, kNoPhase}};
    stray |= read_inputs(p, tile, first + threadIdx.x, moves);
#pragma unroll 1
    for (int phase = p.phases - 1; phase >= 0; --phase) {
      Stored results[G];
#pragma unroll
      for (int i = 0; i < G; ++i) {
        if constexpr (std::is_integral_v<T>)
          results[i] = p.io.landed(moves.value[i]);
        else
          results[i] = Sum<T>(moves.phase[i] == phase ? shared[moves.to[i]] : Stored()) +
                       Sum<T>(moves.value[i]);
      }
#pragma unroll
      for (int i = 0; i < G; ++i)
        if (moves.phase[i] == phase) shared[moves.to[i]] = results[i];
      if (p.phases > 1) __syncthreads();
    }
  }
  if (p.phases == 1) __syncthreads();
  write_tile<T>(p, shared - skew, runs, length);
  p.io.report(stray);
}

void plan_phases(TileParams& p) {
  int64_t phases = 1;
  for (int a = 0; a < 3; ++a) {
    const Window& w = p.windows[a];
    // Adaptive windows share only an end element with a neighbour, unless they outnumber elements.
    p.stride[a] = std::max(w.stride, 1);
    p.turns[a] = !w.overlaps() ? 1 : w.is_adaptive() ? 2 : ceil_div(w.reach(), w.stride);
    p.serial |= w.is_adaptive() && w.count > w.size;
    phases = std::min<int64_t>(phases * p.turns[a], kThreads + 1);
  }
  p.serial |= phases > kThreads;
  p.phases = p.serial ? kThreads : int(phases);
  if (p.serial) p.turns = {{1, 1, 1}};
}

void plan_reads(TileParams& p, const Job& job) {
  const Tiling& t = p.tiling;
  p.items = 1;
  for (int d = 0; d < kDims; ++d) {
    p.scan[d] = d == t.lane_dim ? ceil_div(t.scan[d], G) : t.scan[d];
    p.items *= p.scan[d].value;
  }
  for (int a = 0; a < 3; ++a) p.tag_radix[a] = job.compact ? p.windows[a].kernel : job.out[a];
  const IndexLayout& layout = p.io.index_layout;
  p.lane_step = p.scan[t.lane_dim].value;
  p.lane_x = p.lane_step * (t.lane_dim ? 1 : layout.slice);
  p.lane_tag = p.lane_step * (t.lane_dim ? layout.channel_stride : layout.slice);
  p.lane_pitch = p.lane_step * t.pitch[t.lane_dim];
}

void plan_runs(TileParams& p, int vector) {
  const Tiling& t = p.tiling;
  const int length = t.extent[t.run_dim] * t.stride[t.run_dim];
  bool aligned = is_aligned(p.io.y) && length % vector == 0;  // every run starts on a vector
  p.runs = 1;
  for (int d = 0; d < t.run_dim; ++d) {
    p.run_radix[d] = t.extent[d];
    p.runs *= t.extent[d];
    aligned &= t.stride[d] % vector == 0;
  }
  p.run_vectors = ceil_div(length + (aligned ? 0 : vector - 1), vector);
}

}  // namespace

Coverage scatter_tiles(const Job& job, const Windows& windows, const ScatterInput& io,
                       const Device& device) {
  TileParams p{io, windows};
  plan_phases(p);
  void (*kernel)(TileParams);
  int bytes = element_size(job.dtype), stored = bytes;
  if (io.sums && p.phases > 1) {
    with_float_type(job.dtype, [&](auto type) {
      using T = decltype(type);
      kernel = scatter_tiles_kernel<T>;  // a sum of two is rounded once anyway
      if (p.phases > 2) kernel = scatter_tiles_kernel<T, Sum<T>>, stored = sizeof(Sum<T>);
    });
  } else {
    with_word(bytes, [&](auto word) { kernel = scatter_tiles_kernel<decltype(word)>; });
  }

  const Tiling& t = p.tiling =
      plan_tiles(job, windows, kTileBytes / std::max(stored, 2), 16 / bytes);
  plan_reads(p, job);
  plan_runs(p, 16 / bytes);
  int blocks = 1;
  for (int d = 0; d < kDims; ++d) {
    p.tiles[d] = ceil_div(t.size[d], t.extent[d]);
    blocks *= p.tiles[d].value;
  }
  require(size_t(blocks) <= scatter_workspace(job.y_count()), "too many tiles");
  launch(kernel, p, device, blocks, kThreads, t.elements * stored + p.runs * sizeof(Run));
  return {t.extent[0], blocks / int(p.tiles[0].value), 1};
}

}  // namespace unpool::cuda
