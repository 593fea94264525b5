// Running one node's convolution, with the fastest of cuDNN's engines.
#pragma once

#include <memory>
#include <optional>

#include "core/convolution_job.h"

namespace unpool::cudnn {

class Runner {
 public:
  virtual ~Runner() = default;
  // The first call chooses an engine. If the layer is `timed`, it waits for the stream to do so.
  virtual void run(const Layer& layer, const ConvolutionOperands& operands,
                   const Device& device) = 0;
};

// Calls neither CUDA nor cuDNN. A kernel is only ever compiled for the `expected` layer.
std::unique_ptr<Runner> make_runner(const std::optional<Layer>& expected);

}  // namespace unpool::cudnn
