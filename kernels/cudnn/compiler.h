// Compiling cuDNN's kernels for all the layers of a model at once.
//
// A kernel takes about a second, and a model may need dozens. Nodes therefore announce their layers
// when they are made, and the first node that runs compiles them all, on several threads.
// It leaves out those whose choice is saved.
#pragma once

#include "cudnn/plan.h"

namespace unpool::cudnn {

// Whether a compiled kernel is likely to be the fastest, and by enough to wait for it.
bool is_worth_compiling(const Layer& layer);

// The layer is waited for as long as the result is kept.
std::shared_ptr<void> announce(const Layer& layer);

// The compiled plans for the current device, or none if the layer was not announced.
Plans take_compiled_plans(const Layer& layer);

}  // namespace unpool::cudnn
