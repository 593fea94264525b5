// A fused pass that normalises the intermediate tensor before its last stage.
#pragma once

#include "core/fused_job.h"

namespace unpool {

// Scratch bytes for a CUDA run.
size_t normalised_pass_workspace(const FusedJob& job);

// The job's `norm` gives the groups and epsilon. The coefficients of `post` are the norm's weight
// and bias.
void run_normalised_pass(const FusedJob& job, const Device& device);

}  // namespace unpool
