// Operators that copy each element of y from x by a map per axis, and their gradients.
//
// A map is a trivially copyable struct with these members; only a gradient needs the last two:
//   UNPOOL_SHARED int source(int o)      the position in the forward input that output o copies
//   UNPOOL_SHARED Copies copies(int i)   the outputs that copy input i, or a type like it
//   static constexpr int kUsualCopies    how many of those, over all axes, to load at once
// Include this from a .cu file, so that the CUDA kernels are made for the map.
#pragma once

#include "core/slabs.h"
#include "cpu/remap.h"
#ifdef __CUDACC__
#include "cuda/remap.cuh"
#include "cuda/remap_grad.cuh"
#endif

namespace unpool {

template <class Map>
cpu::SourceTable source_table(const Axes<Map>& maps) {
  auto fill = [&maps](int axis, int first, int count, int* sources) {
    const Map map = maps[axis];
    for (int i = 0; i < count; ++i) sources[i] = map.source(first + i);
  };
  return {fill, cpu::kUnitSteps<Map>};
}

template <class Map>
void remap(const Job& job, const Axes<Map>& maps, const Device& device);

// For one channels-last sample past kMaxElements: a job for each position of its first axis.
template <class Map>
void remap_by_slabs(const Job& job, const Axes<Map>& maps, const Device& device) {
  const int axis = slab_axis(job);
  Axes<Map> slab_maps = maps;
  slab_maps[axis] = Map{};  // which maps 0 to 0
  for (int o = 0; o < job.out[axis]; ++o) {
    const int source = maps[axis].source(o);
    remap(slab_job(job, {source, source + 1}, o), slab_maps, device);
  }
}

template <class Map>
void remap(const Job& job, const Axes<Map>& maps, const Device& device) {
  if (needs_slabs(job)) return remap_by_slabs(job, maps, device);
#ifdef __CUDACC__
  if (device.cuda) return cuda::remap(job, maps, device);
#endif
  cpu::remap(job, source_table(maps), device);
}

// `maps` are the forward operator's: they lead from job.in to job.out.
template <class Map>
void remap_grad(const Job& job, const Axes<Map>& maps, const Device& device) {
#ifdef __CUDACC__
  if (device.cuda) return cuda::remap_grad(job, maps, device);
#endif
  cpu::remap_grad(job, source_table(maps), device);
}

}  // namespace unpool
