// Choosing among cuDNN's engines.
#pragma once

#include "cudnn/plan.h"

namespace unpool::cudnn {

// What a search may run. It overwrites y.
struct Trial {
  const Layer& layer;
  const ConvolutionOperands& operands;
  const Device& device;
  const Handle& handle;
};

// The plan that the heuristics expect to be best. It is the same one in every process.
std::shared_ptr<const Plan> likeliest_plan(const Trial& trial);

// The fastest of the likely plans, by timing them. Waits for the stream.
std::shared_ptr<const Plan> fastest_plan(const Trial& trial);

}  // namespace unpool::cudnn
