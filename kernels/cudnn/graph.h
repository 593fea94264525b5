// Describing a layer to cuDNN.
#pragma once

#include "core/convolution_job.h"
#include "cudnn/library.h"

namespace unpool::cudnn {

// Who does the stage and the pad.
enum class Form {
  kSeparate,  // A pass of ours does, after the bare convolution.
  // cuDNN does the stage as it writes the result. It convolves with more zeros, so that the result
  // has room for the border, and we then write only the border.
  kInside,
  kCompiled  // The same, in a kernel that cuDNN compiles for the layer.
};

// Whether cuDNN can be asked to do this layer's stage.
bool fits_inside(const Layer& layer);

Descriptor describe(const Layer& layer, Form form, const Handle& handle);

// The addresses for a plan of that description.
Descriptor addresses(const Layer& layer, Form form, const ConvolutionOperands& operands,
                     void* workspace);

}  // namespace unpool::cudnn
