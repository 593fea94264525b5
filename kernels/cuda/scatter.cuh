// What the scatter kernels share.
//
// They expect each index within its window, which tells a block the few inputs that can reach its
// part of the output; so the output is written once, with no zeroing pass. An index outside its
// window is a "stray". For codes and gradients that is a fault. For an unpool it is valid: each
// block leaves a verdict, and a second kernel redoes the planes that had one.
#pragma once

#include <optional>

#include "core/kernels.h"
#include "cuda/faults.cuh"

namespace unpool::cuda {

struct ScatterInput {
  const void* x;
  void* y;
  const void* indices;
  IndexLayout index_layout;
  bool compact, sums;
  uint8_t* verdicts;  // one per block, or null if a stray is a fault
  Fault fault;
  bool one_verdict;  // for all blocks; it starts as 0

  // Every thread of the block calls this.
  __device__ void report(bool stray) const {
    if (verdicts) {
      bool any = __syncthreads_or(stray);
      if (threadIdx.x == 0 && (any || !one_verdict)) verdicts[one_verdict ? 0 : blockIdx.x] = any;
    } else if (stray) {
      fault.raise();
    }
  }

  __device__ unsigned code(unsigned at) const {
    return __ldg(static_cast<const uint8_t*>(indices) + at);
  }
  __device__ unsigned index(unsigned at) const {
    return narrow_index(__ldg(static_cast<const int64_t*>(indices) + at));
  }
  __device__ int tag(unsigned at) const { return compact ? code(at) : index(at); }

  // A float's bits as they land in an empty sum: 0 + -0 is 0.
  template <class W>
  __device__ W landed(W bits) const {
    return sums && bits == W(1) << (8 * sizeof(W) - 1) ? 0 : bits;
  }
};

// Which blocks wrote which planes: each `planes` planes have `items` items, a block `per_block`.
struct Coverage {
  int planes, items, per_block;
};

// The first gives nothing if the job is not of the few kinds that it takes.
std::optional<Coverage> try_scatter_cells(const Job&, const Windows&, const ScatterInput&,
                                          const Device&);
Coverage scatter_tiles(const Job&, const Windows&, const ScatterInput&, const Device&);

// An unpool that expects nothing of its indices. It does nothing unless `needed` is set by then.
void scatter_by_claims(const Job&, const uint8_t* needed, const Fault&, const Device&);

}  // namespace unpool::cuda
