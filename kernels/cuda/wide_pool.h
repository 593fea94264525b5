#pragma once

#include "core/window.h"

namespace unpool::cuda {

// Max pooling of planes whose windows lie 16 bytes or more apart. False if the job is not that.
bool try_wide_pool(const Job& job, const Windows& windows, const Device& device);

}  // namespace unpool::cuda
