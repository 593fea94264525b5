// AVX-512 for its masks and two-source shuffles. Vectors stay at 32 bytes, which suits short rows.
#include "cpu/dispatch.h"

#ifdef UNPOOL_X86_TARGETS
#pragma GCC target("avx512vl,avx512bw,avx512dq,prefer-vector-width=256")
#define UNPOOL_VECTOR_BYTES 32
#define UNPOOL_WIDEST_VECTOR_BYTES 64  // for a kernel whose lanes are all channels
#define UNPOOL_VECTOR_KERNELS kAvx512
#include "cpu/vector/kernels.h"
#endif
