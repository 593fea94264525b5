// Cuts a scatter's output into boxes that fit shared memory.
#pragma once

#include "core/window.h"

namespace unpool::cuda {

constexpr int kDims = 5;  // outer, depth, height, width, inner
constexpr int kTileLanes = 4;

struct Tiling {
  int size[kDims], stride[kDims];  // of the output
  int extent[kDims];               // of a tile; the last along an axis may be smaller
  int scan[kDims];                 // the inputs that a tile reads, at most
  // Strides in shared memory. Each equals the output's modulo a vector, so that a 16-byte vector of
  // the output is one in shared memory too.
  int pitch[kDims];
  int elements;  // that a tile takes there
  int run_dim;   // from this axis on, a tile is contiguous in the output
  int lane_dim;  // a thread takes kTileLanes inputs along this axis: 0 or 4
};

// The windows that the tile over `span` reads. The outer tiles also take those that miss the plane,
// so that every input is seen.
UNPOOL_SHARED Span windows_to_read(const Window& window, Span span) {
  Span met = window.meeting(span);
  return {span.begin == 0 ? 0 : met.begin, span.end == window.size ? window.count : met.end};
}

// `capacity` is the most elements in a tile, and `vector` the elements in 16 bytes.
Tiling plan_tiles(const Job& job, const Windows& windows, int capacity, int vector);

}  // namespace unpool::cuda
