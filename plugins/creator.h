#pragma once

#include <NvInferRuntime.h>

#include <vector>

namespace unpool::trt {

// One creator for each operator but the fused ones, whose absent inputs TensorRT cannot express.
// Registries hold creators by pointer, so they are never freed.
const std::vector<nvinfer1::IPluginCreatorInterface*>& creators();

// A list of one creator, in a namespace that no model uses.
nvinfer1::IPluginCreatorInterface* const* placeholder_creator();

}  // namespace unpool::trt
