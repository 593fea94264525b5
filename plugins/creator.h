#pragma once

#include <NvInferRuntime.h>

#include <vector>

namespace unpool::trt {

// One creator for each entry of the table. Registries hold them by pointer, so they never die.
const std::vector<nvinfer1::IPluginCreatorInterface*>& creators();

}  // namespace unpool::trt
