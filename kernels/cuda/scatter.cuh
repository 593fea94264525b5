// What the scatter kernels share. They serve unpooling and the gradients of max pools.
//
// They expect each index to lie within its pooling window. That tells a block which few inputs can
// reach its part of the output, so the output is written once, with no pass that zeroes it.
//
// An index outside its window is called a "stray". For codes and gradients it is an error. For an
// unpool it is valid: each block writes a "verdict", a byte that says whether it met one, and a
// second kernel redoes the affected planes.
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
  bool one_verdict;  // all blocks share one verdict, which starts as 0
  // For a second guess at the windows of a channels-last unpool: the one verdict of the first.
  const uint8_t* first_verdict;

  // Whether another block has already found that the whole job must be redone.
  __device__ bool has_failed() const {
    return one_verdict && *static_cast<const volatile uint8_t*>(verdicts);
  }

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
  // An element's code or index, whichever the job has.
  __device__ int tag(unsigned at) const { return compact ? code(at) : index(at); }

  // A float's bits after it is added to zero, which turns -0 into +0. Copies keep their bits.
  template <class W>
  __device__ W landed(W bits) const {
    return sums && bits == W(1) << (8 * sizeof(W) - 1) ? 0 : bits;
  }
};

// Which blocks wrote which planes. Each group of `planes` planes is `items` pieces of work, and
// each block does `per_block` consecutive pieces.
struct Coverage {
  int planes, items, per_block;
};

// The first two launch nothing, and give nothing, unless the job is of a kind that they handle.
std::optional<Coverage> try_scatter_cells(const Job&, const Windows&, const ScatterInput&,
                                          const Device&);
std::optional<Coverage> try_scatter_rows(const Job&, const Windows&, const ScatterInput&,
                                         const Device&);
Coverage scatter_tiles(const Job&, const Windows&, const ScatterInput&, const Device&);

// An unpool for indices anywhere in their plane. Its kernels return at once if `*needed` is 0.
void scatter_by_claims(const Job&, const uint8_t* needed, const Fault&, const Device&);

}  // namespace unpool::cuda
