// The kernels in vector/ are compiled once for each instruction set, and chosen at run time.
#pragma once

// All that vector/ includes. It must come before a target is set, so that inline functions which
// the whole library shares hold no newer instructions.
#include <algorithm>
#include <cstring>
#include <limits>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/kernels.h"
#include "cpu/remap.h"
#include "cpu/rows.h"

#if defined(__x86_64__) && !defined(__clang__)
#define UNPOOL_X86_TARGETS
#endif

namespace unpool::cpu {

struct VectorKernels {
  void (*max_pool)(const Job&, const Windows&, const Device&);
  void (*remap)(const Job&, const SourceTable&, const Device&);
  void (*fused_pass)(const FusedJob&, const Device&);
  // Between float and a type of one or two bytes, rounding to nearest.
  void (*widen)(int dtype, const void* from, size_t count, float* to);
  void (*narrow)(int dtype, const float* from, size_t count, void* to);
};

extern const VectorKernels kBaseline, kAvx2, kAvx512;

const VectorKernels& vector_kernels();

}  // namespace unpool::cpu
