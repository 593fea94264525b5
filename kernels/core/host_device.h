// Marks the functions that the CPU and CUDA kernels share.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define UNPOOL_SHARED __host__ __device__ __forceinline__
#define UNPOOL_SHARED_CALL __host__ __device__ __noinline__
#else
#define UNPOOL_SHARED inline
#define UNPOOL_SHARED_CALL inline
#endif
