// A test host: one C function for each call that TensorRT makes on a plugin, so that
// plugin_host.py can make them in the documented order. It needs no TensorRT library.
#include <deque>

#include "creator.h"
#include "errors.h"

using namespace nvinfer1;

namespace {

struct Constant final : IDimensionExpr, apiv::VDimensionExpr {
  explicit Constant(int64_t value) : value(value) { mImpl = this; }
  bool isConstant() const override { return true; }
  int64_t getConstantValue() const override { return value; }
  bool isSizeTensor() const override { return false; }
  int64_t value;
};

// Evaluates shape expressions at once.
struct Calculator final : IExprBuilder, apiv::VExprBuilder {
  Calculator() { mImpl = this; }
  const IDimensionExpr* constant(int64_t value) override { return &values.emplace_back(value); }
  const IDimensionExpr* operation(DimensionOperation op, const IDimensionExpr& first,
                                  const IDimensionExpr& second) override {
    int64_t a = first.getConstantValue(), b = second.getConstantValue();
    switch (op) {
      case DimensionOperation::kSUM: return constant(a + b);
      case DimensionOperation::kMAX: return constant(a > b ? a : b);
      case DimensionOperation::kPROD: return constant(a * b);
      case DimensionOperation::kFLOOR_DIV: return constant(a / b - (a % b < 0));
      default: return nullptr;
    }
  }
  const IDimensionExpr* declareSizeTensor(int32_t, const IDimensionExpr&,
                                          const IDimensionExpr&) override {
    return nullptr;
  }
  std::vector<DimsExprs> expressions(const Dims* shapes, int count) {
    std::vector<DimsExprs> result(count);
    for (int i = 0; i < count; ++i) {
      result[i].nbDims = shapes[i].nbDims;
      for (int j = 0; j < shapes[i].nbDims; ++j) result[i].d[j] = constant(shapes[i].d[j]);
    }
    return result;
  }
  std::deque<Constant> values;
};

IPluginV3OneBuild* build(IPluginV3* plugin) {
  return static_cast<IPluginV3OneBuild*>(
      plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
}

IPluginV3OneRuntime* runtime(IPluginV3* plugin) {
  return static_cast<IPluginV3OneRuntime*>(
      plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

}  // namespace

// The host also holds a copy of the plugins whose runs the linker sends here, to the CPU kernels,
// so that a machine without a GPU can test enqueue.
extern "C" decltype(unpool_run) __real_unpool_run;
extern "C" const char* __wrap_unpool_run(const unpool_node* node, const unpool_tensor* inputs,
                                         int32_t count, const unpool_tensor* outputs,
                                         const unpool_context* context) {
  unpool_context on_cpu = *context;
  on_cpu.cuda = 0;
  return __real_unpool_run(node, inputs, count, outputs, &on_cpu);
}

UNPOOL_EXPORT IPluginCreatorInterface* const* getCreators(int32_t& count) {
  count = int32_t(unpool::trt::creators().size());
  return unpool::trt::creators().data();
}

UNPOOL_EXPORT const char* host_name(IPluginCreatorV3One* creator) {
  return creator->getPluginName();
}

UNPOOL_EXPORT void* host_create(IPluginCreatorV3One* creator, const PluginFieldCollection* fields,
                                TensorRTPhase phase) {
  return creator->createPlugin("node", fields, phase);
}

UNPOOL_EXPORT const char* host_plugin_name(IPluginV3* plugin) {
  auto* core = plugin->getCapabilityInterface(PluginCapabilityType::kCORE);
  return static_cast<IPluginV3OneCore*>(core)->getPluginName();
}

UNPOOL_EXPORT void* host_clone(IPluginV3* plugin) { return plugin->clone(); }

UNPOOL_EXPORT void host_delete(IPluginV3* plugin) { delete plugin; }

UNPOOL_EXPORT int host_output_count(IPluginV3* plugin) { return build(plugin)->getNbOutputs(); }

UNPOOL_EXPORT int host_output_types(IPluginV3* plugin, const DataType* inputs, int input_count,
                                    DataType* outputs, int output_count) {
  return build(plugin)->getOutputDataTypes(outputs, output_count, inputs, input_count);
}

UNPOOL_EXPORT int host_output_shapes(IPluginV3* plugin, const Dims* inputs, int input_count,
                                     const Dims* sizes, int size_count, Dims* outputs,
                                     int output_count) {
  Calculator calculator;
  std::vector<DimsExprs> results(output_count);
  int status =
      build(plugin)->getOutputShapes(calculator.expressions(inputs, input_count).data(),
                                     input_count, calculator.expressions(sizes, size_count).data(),
                                     size_count, results.data(), output_count, calculator);
  for (int i = 0; i < output_count && status == 0; ++i) {
    outputs[i].nbDims = results[i].nbDims;
    for (int j = 0; j < results[i].nbDims; ++j)
      outputs[i].d[j] = results[i].d[j]->getConstantValue();
  }
  return status;
}

UNPOOL_EXPORT int host_supports(IPluginV3* plugin, int position,
                                const DynamicPluginTensorDesc* tensors, int inputs, int outputs) {
  return build(plugin)->supportsFormatCombination(position, tensors, inputs, outputs);
}

UNPOOL_EXPORT int host_configure(IPluginV3* plugin, const DynamicPluginTensorDesc* tensors,
                                 int inputs, int outputs) {
  return build(plugin)->configurePlugin(tensors, inputs, tensors + inputs, outputs);
}

UNPOOL_EXPORT size_t host_workspace(IPluginV3* plugin, const DynamicPluginTensorDesc* tensors,
                                    int inputs, int outputs) {
  return build(plugin)->getWorkspaceSize(tensors, inputs, tensors + inputs, outputs);
}

UNPOOL_EXPORT const void* host_serialize(IPluginV3* plugin) {
  return runtime(plugin)->getFieldsToSerialize();
}

UNPOOL_EXPORT void* host_attach(IPluginV3* plugin) {
  return runtime(plugin)->attachToContext(nullptr);
}

UNPOOL_EXPORT int host_enqueue(IPluginV3* plugin, const PluginTensorDesc* tensors, int inputs,
                               int outputs, void* const* data, void* workspace,
                               cudaStream_t stream) {
  IPluginV3OneRuntime* calls = runtime(plugin);
  return calls->onShapeChange(tensors, inputs, tensors + inputs, outputs) || calls->setTactic(0) ||
         calls->enqueue(tensors, tensors + inputs, data, data + inputs, workspace, stream);
}
