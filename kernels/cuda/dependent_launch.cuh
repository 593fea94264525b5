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

template <class Params, void (*kKernel)(Params)>
void launch_dependent(Params params, const Device& device, unsigned blocks, unsigned threads) {
  // Code that was compiled for an older GPU does not wait, so it must not start early.
  thread_local int known_device = -1;
  thread_local bool waits;
  int current;
  check(cudaGetDevice(&current));
  if (current != known_device) {
    cudaFuncAttributes compiled;
    check(cudaFuncGetAttributes(&compiled, kKernel));
    waits = compiled.ptxVersion >= 90, known_device = current;
  }
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{blocks, threads, 0, static_cast<cudaStream_t>(device.stream),
                                  &early, waits};
  void* arguments[] = {&params};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<void*>(kKernel), arguments));
}

}  // namespace unpool::cuda
