// Programmatic dependent launch: from Hopper on, a kernel's blocks can be placed on the GPU while
// the kernel before it is still running. That hides most of the launch time of short kernels.
#pragma once

#include "cuda/common.cuh"

namespace unpool::cuda {

// Every thread of a kernel from `launch_dependent` calls this before it touches global memory.
__device__ inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

inline int current_device() {
  int device;
  check(cudaGetDevice(&device));
  return device;
}

// Whether the code that this GPU runs for a kernel was compiled for Hopper or later.
template <auto kKernel>
bool has_hopper_code() {
  thread_local int known_device = -1;
  thread_local bool has_it;
  if (const int device = current_device(); device != known_device) {
    cudaFuncAttributes compiled;
    check(cudaFuncGetAttributes(&compiled, kKernel));
    has_it = compiled.ptxVersion >= 90, known_device = device;
  }
  return has_it;
}

// Only a kernel that `has_hopper_code` can have clusters, of `cluster_blocks` each.
template <class Params, void (*kKernel)(Params)>
void launch_dependent(Params params, const Device& device, unsigned blocks, unsigned threads,
                      size_t shared_bytes = 0, unsigned cluster_blocks = 0) {
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {cluster_blocks, 1, 1};
  // Code that was compiled for an older GPU does not wait, so it must not start early.
  const unsigned count = cluster_blocks ? 2 : has_hopper_code<kKernel>();
  const cudaLaunchConfig_t config{
      blocks, threads, shared_bytes, static_cast<cudaStream_t>(device.stream), attributes, count};
  void* arguments[] = {&params};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<void*>(kKernel), arguments));
}

}  // namespace unpool::cuda
