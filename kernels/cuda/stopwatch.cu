#include <memory>

#include "cuda/common.cuh"
#include "cuda/stopwatch.h"

namespace unpool::cuda {
namespace {

// About 25 microseconds, which is more than the host needs for one launch.
constexpr long long kCyclesPerLaunch = 50'000;

__global__ void delay_kernel(long long cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {
  }
}

using Event = std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)>;

Event record(cudaStream_t stream) {
  cudaEvent_t raw;
  check(cudaEventCreate(&raw));
  Event event(raw, cudaEventDestroy);
  check(cudaEventRecord(raw, stream));
  return event;
}

}  // namespace

std::vector<float> time_each(size_t count, int repeats, void* stream,
                             const std::function<void(size_t)>& launch) {
  const auto queue = static_cast<cudaStream_t>(stream);
  std::vector<Event> events;
  for (size_t i = 0; i < count; ++i) {
    // The GPU waits while the host queues the work. Else a short kernel would time the host.
    delay_kernel<<<1, 1, 0, queue>>>(kCyclesPerLaunch * (repeats + 1));
    events.push_back(record(queue));
    for (int repeat = 0; repeat < repeats; ++repeat) launch(i);
    events.push_back(record(queue));
  }
  check(cudaStreamSynchronize(queue));
  std::vector<float> times(count);
  for (size_t i = 0; i < count; ++i) {
    check(cudaEventElapsedTime(&times[i], events[2 * i].get(), events[2 * i + 1].get()));
    times[i] *= 1000.0f / repeats;
  }
  return times;
}

}  // namespace unpool::cuda
