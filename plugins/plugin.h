// The plugin of every operator in the table. exporters/unpool/trt/plugin.py does the same in
// Python.
#pragma once

#include "fields.h"

namespace unpool::trt {

// The plugin version is the opset.
const char* plugin_version() noexcept;

// Throws if the fields are refused.
nvinfer1::IPluginV3* create_plugin(const unpool_op_info& op,
                                   const nvinfer1::PluginFieldCollection* fields,
                                   nvinfer1::TensorRTPhase phase);

}  // namespace unpool::trt
