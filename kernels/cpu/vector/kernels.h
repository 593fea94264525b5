// Defines UNPOOL_VECTOR_KERNELS for the instruction set in force. Include cpu/dispatch.h first.
// Everything in this folder has internal linkage, so the copies never mix.
#pragma once

#include "cpu/vector/fused.h"
#include "cpu/vector/max_pool.h"
#include "cpu/vector/remap.h"

namespace unpool::cpu {

const VectorKernels UNPOOL_VECTOR_KERNELS{run_max_pool, run_remap, run_fused_pass, widen<float>,
                                          narrow<float>};

}  // namespace unpool::cpu
