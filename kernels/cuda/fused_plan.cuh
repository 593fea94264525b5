// How the fused kernel shares out a job.
#pragma once

#include "core/fused_job.h"
#include "cuda/common.cuh"

namespace unpool::cuda {

// A thread keeps to one group of channels, as many as fill 16 bytes. A block has at most this many.
constexpr int kMaxGroups = 32;
// The output positions whose sources a block works out at a time.
constexpr int kTablePositions = 1024;

struct FusedPlan {
  FusedJob job;
  Part parts[2];  // in the order of their channels
  int x_part, first_part_groups;
  // A block is `block_groups` x `block_positions` threads; `fast` is whichever comes first.
  int block_groups, block_positions;
  bool positions_first, reversed;
  Divisor fast, tiles, chunks;  // A block takes one tile of the groups, and one chunk of positions.
  int positions, positions_per_chunk, positions_per_table;
  int first_axis;              // the axes before it have one element in every tensor
  Axes<Divisor> size, stride;  // of the output; and of the windows, or the depth-to-space blocks
  Axes<int> overlap;           // the most windows that cover one position
  // Each of those windows in row-major order, relative to the last: its offset in x, and its code.
  int windows, window_offset[kMaxCoveringWindows], window_code[kMaxCoveringWindows];
  float2* partials;

  // A thread has `lanes` channels, and loads them at `unroll` positions at a time.
  FusedPlan(const FusedJob& job, int lanes, int unroll);

 private:
  void plan_geometry();
};

// Whether the inputs, or the outputs, can be moved in whole 16-byte vectors of channels.
bool loads_vectors(const FusedJob& job, int lanes);
bool stores_vectors(const FusedJob& job, int lanes);

// For any job with a linear resize or with extra parts.
void fused_pass_by_parts(const FusedJob& job, const Device& device);
// For small jobs, and pictures with one stage. False for any other job.
bool try_small_fused_pass(const FusedJob& job, const Device& device);
// For jobs that write only y, channels first. They must also read channels first, unless they are a
// linear resize alone. False for any other job.
bool try_fused_planes(const FusedJob& job, const Device& device);
// Writes the channels of x, for such a job with a linear resize and no pad or residual.
void resize_planes(const FusedJob& job, const Device& device);
// The same as try_fused_planes for a normalised pass, if it is an instance norm of small planes.
bool try_plane_norm(const FusedJob& job, const Device& device);

}  // namespace unpool::cuda
