// The few CUDA runtime services that the core needs, without CUDA's headers.
#pragma once

#include <cstddef>

namespace unpool::cuda {

// Null where no GPU can be used.
const char* device_name();
void zero(void* data, size_t bytes, void* stream);
void synchronize(void* stream);

// This thread's word of host memory that kernels can write.
int* fault_slot();
// The code stored in this thread's slot, or in any, or 0. Clears what it reads.
int take_fault(bool any_thread);

}  // namespace unpool::cuda
