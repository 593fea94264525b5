// Spreads a kernel over threads.
#pragma once

#include <cstddef>
#include <functional>

#include "core/job.h"

namespace unpool::cpu {

// Calls body(begin, end) on ranges that tile [0, count). `bytes`, the memory that all of them
// touch, decides how many threads pay. An exception from `body` is rethrown on the calling thread.
void parallel_ranges(const Device& device, int count, size_t bytes,
                     const std::function<void(int begin, int end)>& body);

}  // namespace unpool::cpu
