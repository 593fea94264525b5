// The few CUDA runtime services that the core needs, without CUDA's headers.
#pragma once

#include <cstddef>

namespace unpool::cuda {

// Null where no GPU can be used.
const char* device_name();
// Runs a kernel on the current device. Throws the cause if that fails.
void test_launch();
// The toolkit that built the kernels, as 1000 * major + 10 * minor.
int toolkit_version();

int current_device();
void use_device(int device);

void zero(void* data, size_t bytes, void* stream);
bool is_capturing(void* stream);
// Does nothing if the stream is being captured.
void synchronize(void* stream);

}  // namespace unpool::cuda
