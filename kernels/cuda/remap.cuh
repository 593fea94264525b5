// y[o] = x[source(o)], for any map (see core/remap.h).
//
// A thread writes aligned 16-byte vectors of the flat output, whatever the row length. The places
// that a vector covers recur every few planes, a "group". So the thread works out its sources once
// and then serves the same vector of several groups.
#pragma once

#include <numeric>

#include "cuda/common.cuh"

namespace unpool::cuda {

template <class Map>
struct RemapParams {
  Axes<Map> maps;
  const void* x;
  void* y;
  Axes<int> in;
  // Sizes count words. Batch b serves groups b, b + batches, ...
  Divisor inner, width, height, depth, vectors_per_group;
  unsigned threads, y_count, x_group, y_group, batches;
};

// A vector is V words W.
template <class Map, class W, int V>
__global__ __launch_bounds__(kThreads) void remap_kernel(const RemapParams<Map> p) {
  unsigned batch = blockIdx.x * kThreads + threadIdx.x;
  if (batch >= p.threads) return;
  unsigned first = p.vectors_per_group.take(batch) * V, row = first;
  int c = p.inner.take(row), x = p.width.take(row);

  auto row_source = [&] {
    unsigned plane = row;
    int y = p.height.take(plane), z = p.depth.take(plane);
    return ((plane * p.in[0] + p.maps[0].source(z)) * p.in[1] + p.maps[1].source(y)) * p.in[2];
  };
  unsigned base = row_source(), sources[V];
#pragma unroll
  for (int i = 0; i < V; ++i) {
    sources[i] = (base + p.maps[2].source(x)) * p.inner.value + c;
    if (i + 1 < V && ++c == p.inner.value) {
      c = 0;
      if (++x == p.width.value) x = 0, ++row, base = row_source();
    }
  }

  const W* __restrict__ from = static_cast<const W*>(p.x) + batch * p.x_group;
  W* __restrict__ y = static_cast<W*>(p.y);
  const unsigned x_step = p.batches * p.x_group, y_step = p.batches * p.y_group;
  auto gather = [&](const W* group) {
    Vector<W, V> words;
#pragma unroll
    for (int i = 0; i < V; ++i) words[i] = __ldg(group + sources[i]);
    return words;
  };

  uint64_t at = batch * p.y_group + first;
  if (is_aligned(y, V * sizeof(W))) {
    for (; at + y_step + V <= p.y_count; at += 2 * uint64_t{y_step}, from += 2 * uint64_t{x_step}) {
      Vector<W, V> one = gather(from), two = gather(from + x_step);
      store_vector(y + at, one);
      store_vector(y + at + y_step, two);
    }
    if (at + V <= p.y_count) {
      store_vector(y + at, gather(from));
      at += y_step, from += x_step;
    }
  }
  // The end of the tensor, or all of an unaligned one.
#pragma unroll 1
  for (; at < p.y_count; at += y_step, from += x_step) {
    int count = min(p.y_count - unsigned(at), V);
    Vector<W, V> words{};
#pragma unroll
    for (int i = 0; i < V; ++i)
      if (i < count) words[i] = from[sources[i]];
#pragma unroll
    for (int i = 0; i < V; ++i)
      if (i < count) y[at + i] = words[i];
  }
}

template <class W, int V = kLanes<W>, class Map>
void launch_remap(const Job& job, const Axes<Map>& maps, const Device& device) {
  int inner = int(int64_t{job.inner} * element_size(job.dtype) / sizeof(W));
  int y_plane = volume(job.out) * inner;
  int planes = std::min(V / std::gcd(y_plane, V), job.outer);
  int groups = ceil_div(job.outer, planes), vectors = ceil_div(planes * y_plane, V);
  int64_t all_vectors = int64_t{groups} * vectors;
  int repeats = int(std::clamp<int64_t>(all_vectors / kResidentThreads, 1, ceil_div(V, 2)));
  int batches = ceil_div(groups, repeats);

  RemapParams<Map> p{maps,       job.x,      job.y,      job.in, inner,
                     job.out[2], job.out[1], job.out[0], vectors};
  p.batches = batches;
  p.threads = unsigned(batches) * vectors;
  p.y_count = job.outer * y_plane;
  p.x_group = planes * volume(job.in) * inner;
  p.y_group = planes * y_plane;
  launch(remap_kernel<Map, W, V>, p, device, ceil_div<unsigned>(p.threads, kThreads));
}

template <class Map>
void remap(const Job& job, const Axes<Map>& maps, const Device& device) {
  int bytes = 16;
  while (!fits_words(job, bytes)) bytes /= 2;
  if (bytes == 16) return launch_remap<Word<16>>(job, maps, device);
  with_word(bytes, [&](auto word) {
    // A small job is over soonest with a thread to each word.
    if (job.y_count() < kResidentThreads) return launch_remap<decltype(word), 1>(job, maps, device);
    launch_remap<decltype(word)>(job, maps, device);
  });
}

}  // namespace unpool::cuda
