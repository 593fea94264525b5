#include "cpu/dispatch.h"

#ifdef UNPOOL_X86_TARGETS
#pragma GCC target("avx2")
#define UNPOOL_VECTOR_BYTES 32
#define UNPOOL_VECTOR_KERNELS kAvx2
#include "cpu/vector/kernels.h"
#endif
