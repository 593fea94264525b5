// Where the fused kernel finds the operands of one output position.
#pragma once

#include "cuda/fused_plan.cuh"

namespace unpool::cuda {

// The channels of one thread.
struct Group {
  const Part& part;
  bool is_x;
  int channel, output_channel;
  int used, written;  // lanes: those that the part has, and those with the appended zeros

  __device__ static Group of(const FusedPlan& p, int number, int lanes) {
    const int index = number >= p.first_part_groups;
    const Part& part = p.parts[index];
    const int channel = (number - index * p.first_part_groups) * lanes,
              output = part.first + channel;
    const int used = min(part.channels - channel, lanes);
    const bool is_last = part.first + part.channels == p.job.channels();
    return {part,    index == p.x_part,
            channel, output,
            used,    is_last ? min(p.job.output_channels - output, lanes) : used};
  }
};

struct alignas(16) Place {
  int x, residual;  // offsets in those tensors. For an unpool, `x` is that of the last window.
  int position;     // before the pad; its complement if this is a copy in the pad
  // For an unpool: a bit for each window that covers the place, above the last window's code.
  unsigned windows;

  __device__ int unpadded_position() const { return position < 0 ? ~position : position; }
};

// Calls visit(axis, position before the pad) for each axis that has more than one element.
//
// With only some of the axes, the position counts along those, and the result is their share: the
// offsets and unpadded positions of a row and of a column add up to those of the whole place.
template <bool kUnpools, int kFirstAxis = 0, int kLastAxis = 2, class Visit>
__device__ Place find_place(const FusedPlan& p, unsigned output_position, Visit visit) {
  const FusedJob& job = p.job;
  Place place{};
  bool is_inside = true;
  int phase = 0, code = 0;
  unsigned covering = 1;
  const int first_axis = kFirstAxis == 2 ? 2 : p.first_axis;
  Axes<int> out{};
#pragma unroll
  for (int axis = kLastAxis; axis >= kFirstAxis; --axis)
    if (axis >= first_axis)
      out[axis] = axis == first_axis ? output_position : p.size[axis].take(output_position);
#pragma unroll
  for (int axis = kFirstAxis; axis <= kLastAxis; ++axis) {
    if (axis < first_axis) continue;
    const Border& border = job.border[axis];
    int at = out[axis] - border.pad;
    if (!border.is_inside(out[axis])) at = border.source(out[axis]), is_inside = false;
    visit(axis, at);
    place.position = place.position * (border.last + 1) + at;
    place.residual += at * job.residual.step[axis];
    unsigned source = at;
    if constexpr (kUnpools) {
      const Window& w = job.windows[axis];
      source += w.pad;
      const int tap = p.stride[axis].take(source);
      code = code * w.kernel + tap;
      // Bit b is for the window that is b steps before the last in row-major order.
      unsigned along = 0, all = 0;
      for (int back = 0; back < p.overlap[axis]; ++back)
        along |= (source - back < unsigned(w.count) && tap + back * w.stride < w.kernel) << back;
      for (int shift = 0; covering; covering >>= 1, shift += p.overlap[axis])
        all |= covering & 1 ? along << shift : 0;
      covering = all;
    } else if (job.resample == kNearest) {
      source = job.nearest[axis].source(at);
    } else if (job.resample == kDepthToSpace) {
      source += job.crop[axis];
      phase = phase * job.block[axis] + p.stride[axis].take(source);
    }
    place.x += source * job.x.view.step[axis];
  }
  if (kLastAxis < 2) phase *= job.block[2], place.position *= job.border[2].last + 1;
  place.x += phase * int(job.phase_step);
  if (!is_inside) place.position = ~place.position;
  if (kUnpools) place.windows = covering << 8 | (code & 255);
  return place;
}

template <bool kUnpools, int kFirstAxis = 0, int kLastAxis = 2>
__device__ Place find_place(const FusedPlan& p, unsigned output_position) {
  return find_place<kUnpools, kFirstAxis, kLastAxis>(p, output_position, [](int, int) {});
}

}  // namespace unpool::cuda
