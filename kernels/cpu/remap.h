#pragma once

#include <functional>

#include "core/job.h"

namespace unpool::cpu {

// A map may set this if neighbouring outputs never have sources that rise by more than 1. The ends
// of a stretch then show whether it is a plain copy.
template <class Map>
constexpr bool kUnitSteps = false;

struct SourceTable {
  // Writes the source of each of `count` positions of one axis, from `first` on.
  std::function<void(int axis, int first, int count, int* sources)> fill;
  bool unit_steps;
};

// y[o] = x[source(o)].
void remap(const Job& job, const SourceTable& table, const Device& device);
// y[i] = the sum of x[o] with source(o) = i, in row-major order, in float32 or wider.
void remap_grad(const Job& job, const SourceTable& table, const Device& device);

}  // namespace unpool::cpu
