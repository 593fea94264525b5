#include <string>

#include "cuda/common.cuh"
#include "cuda/runtime.h"

namespace unpool::cuda {
namespace {

__global__ void empty_kernel() {}

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

// A driver runs the machine code of any toolkit of its major version, but not a newer one's PTX.
[[noreturn]] void fail_on_old_driver(int driver) {
  fail("the kernels were built with CUDA ", version_text(CUDART_VERSION),
       ", but the NVIDIA driver supports only CUDA ", version_text(driver),
       "; update the driver, or reinstall unpool with the nvcc of CUDA ", version_text(driver));
}

[[noreturn]] void fail_on_missing_architecture() {
  int device;
  cudaDeviceProp gpu;
  check(cudaGetDevice(&device));
  check(cudaGetDeviceProperties(&gpu, device));
  fail("the kernels were built for the architectures " UNPOOL_CUDA_ARCHITECTURES ", and not for ",
       gpu.name, "; reinstall unpool with CUDAARCHS=", gpu.major, gpu.minor);
}

}  // namespace

const char* device_name() {
  thread_local cudaDeviceProp properties;
  int device;
  bool found = cudaGetDevice(&device) == cudaSuccess &&
               cudaGetDeviceProperties(&properties, device) == cudaSuccess;
  return found ? properties.name : nullptr;
}

void test_launch() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  require(driver > 0, "no NVIDIA driver was found; `nvidia-smi` should list a GPU");
  if (driver / 1000 < CUDART_VERSION / 1000) fail_on_old_driver(driver);
  const cudaError_t status = cudaLaunchKernel(reinterpret_cast<void*>(empty_kernel), 1, 1, nullptr,
                                              0, cudaStreamPerThread);
  if (status == cudaErrorUnsupportedPtxVersion) fail_on_old_driver(driver);
  if (status == cudaErrorNoKernelImageForDevice) fail_on_missing_architecture();
  check(status);
  check(cudaStreamSynchronize(cudaStreamPerThread));
}

int toolkit_version() { return CUDART_VERSION; }

int current_device() {
  int device;
  check(cudaGetDevice(&device));
  return device;
}

void use_device(int device) { check(cudaSetDevice(device)); }

void zero(void* data, size_t bytes, void* stream) {
  check(cudaMemsetAsync(data, 0, bytes, static_cast<cudaStream_t>(stream)));
}

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status));
  return status != cudaStreamCaptureStatusNone;
}

void synchronize(void* stream) {
  if (!is_capturing(stream)) check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)));
}

}  // namespace unpool::cuda
