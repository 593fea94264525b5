// Timing work on the GPU, without CUDA's headers.
#pragma once

#include <functional>
#include <vector>

namespace unpool::cuda {

// The microseconds that the work of `launch(i)` takes, for each i below `count`, as a mean of
// `repeats` launches. Waits for the stream.
std::vector<float> time_each(size_t count, int repeats, void* stream,
                             const std::function<void(size_t)>& launch);

}  // namespace unpool::cuda
