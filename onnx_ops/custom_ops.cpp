// Registers every table entry with ONNX Runtime, and runs it.
#include <cstdio>
#include <deque>

#include "adapter.h"

namespace unpool::ort {

const OrtApi* api = nullptr;

namespace {

const CustomOp& self(const OrtCustomOp* op) { return *static_cast<const CustomOp*>(op); }

template <class T, class One, class Many>
Numbers read_numbers(const OrtKernelInfo* info, const char* name, One one, Many many) {
  T value;
  if (succeeded(one(info, name, &value))) return std::vector{double(value)};
  size_t count = 0;
  if (!succeeded(many(info, name, nullptr, &count)) || count == 0) return {};
  std::vector<T> values(count);
  check(many(info, name, values.data(), &count));
  return std::vector<double>(values.begin(), values.end());
}

// An attribute of the wrong kind must not pass as absent, so each kind is tried.
Numbers read_attribute(const OrtKernelInfo* info, const char* name) {
  if (Numbers ints = read_numbers<int64_t>(info, name, api->KernelInfoGetAttribute_int64,
                                           api->KernelInfoGetAttributeArray_int64))
    return ints;
  if (Numbers floats = read_numbers<float>(info, name, api->KernelInfoGetAttribute_float,
                                           api->KernelInfoGetAttributeArray_float))
    return floats;
  size_t size = 0;
  if (succeeded(api->KernelInfoGetAttribute_string(info, name, nullptr, &size)) ||
      succeeded(api->KernelInfoGetAttributeArray_int64(info, name, nullptr, &size)))
    return std::vector<double>();
  return {};
}

// Device memory from the provider's arena, which orders its reuse on the stream.
class Scratch {
 public:
  Scratch(OrtKernelContext* context, const OrtValue* neighbour, size_t bytes) {
    if (bytes == 0) return;
    const OrtMemoryInfo* memory;
    check(api->GetTensorMemoryInfo(neighbour, &memory));
    OrtAllocator* allocator;
    check(api->KernelContext_GetAllocator(context, memory, &allocator));
    allocator_.reset(allocator);
    check(api->KernelContext_GetScratchBuffer(context, memory, bytes, &data));
  }
  ~Scratch() {
    if (data) allocator_->Free(allocator_.get(), data);
  }
  void* data = nullptr;

 private:
  std::unique_ptr<OrtAllocator, void (*)(OrtAllocator*)> allocator_{nullptr, api->ReleaseAllocator};
};

class Kernel {
 public:
  Kernel(const CustomOp& op, const OrtKernelInfo* info)
      : op_(op),
        node_(create_node(*op.info, [&](auto name) { return read_attribute(info, name); })) {
    size_t outputs;
    check(api->KernelInfo_GetOutputCount(info, &outputs));
    if (int(outputs) > unpool_output_count(node_.get()))
      throw std::runtime_error(std::string(op.info->name) +
                               ": a second output needs the attribute return_" +
                               op.info->outputs[1].name + " = 1");
  }

  void compute(OrtKernelContext* context) const {
    unpool_tensor inputs[UNPOOL_MAX_PORTS], outputs[UNPOOL_MAX_PORTS];
    int input_count = read_inputs(context, inputs);
    check(unpool_infer(node_.get(), inputs, input_count, outputs));
    OrtValue* output = nullptr;
    for (int i = 0; i < unpool_output_count(node_.get()); ++i) {
      check(api->KernelContext_GetOutput(context, i, outputs[i].shape, outputs[i].rank, &output));
      if (!output)
        throw std::runtime_error(std::string(op_.info->name) + ": the node lacks the output '" +
                                 op_.info->outputs[i].name + "'");
      check(api->GetTensorMutableData(output, &outputs[i].data));
    }

    unpool_context where{};
    size_t bytes = 0;
    if (op_.cuda) {
      where.cuda = 1;
      check(api->KernelContext_GetGPUComputeStream(context, &where.stream));
      check(unpool_workspace_size(node_.get(), inputs, input_count, outputs, &bytes));
    } else {
      where.pool = context;
      where.parallel_for = [](void* pool, void (*task)(void*, size_t), void* argument,
                              size_t count) {
        check(api->KernelContext_ParallelFor(static_cast<OrtKernelContext*>(pool), task, count, 0,
                                             argument));
      };
    }
    Scratch scratch(context, output, bytes);
    where.workspace = scratch.data;
    check(unpool_run(node_.get(), inputs, input_count, outputs, &where));
  }

 private:
  static int read_inputs(OrtKernelContext* context, unpool_tensor* inputs) {
    size_t count;
    check(api->KernelContext_GetInputCount(context, &count));
    int given = 0;  // up to the last input that has no empty name
    for (size_t i = 0; i < count; ++i) {
      const OrtValue* value;
      check(api->KernelContext_GetInput(context, i, &value));
      inputs[i] = {};
      if (!value) continue;
      given = int(i) + 1;
      OrtTensorTypeAndShapeInfo* info;
      check(api->GetTensorTypeAndShape(value, &info));
      inputs[i] = describe(ShapeInfo(info, api->ReleaseTensorTypeAndShapeInfo).get());
      check(api->GetTensorMutableData(const_cast<OrtValue*>(value), &inputs[i].data));
    }
    return given;
  }

  const CustomOp& op_;
  Node node_;
};

OrtCustomOpInputOutputCharacteristic characteristic(const unpool_port& port) {
  return port.optional ? INPUT_OUTPUT_OPTIONAL : INPUT_OUTPUT_REQUIRED;
}

// The runtime itself crashes around a shape hook: before 1.24 on an optional input with an empty
// name, and before 1.28 on a node that lacks an output. There the graph's own shapes must do.
bool takes_shape_hooks(const char* version) {
  int major = 0, minor = 0;
  std::sscanf(version, "%d.%d", &major, &minor);
  return major > 1 || minor >= 28;
}

OrtCustomOp callbacks(bool shape_hook) {
  using Op = const OrtCustomOp*;
  OrtCustomOp c{};
  c.version = kApiVersion;
  c.GetName = [](Op op) { return self(op).info->name; };
  c.GetExecutionProviderType = [](Op op) {
    return self(op).cuda ? "CUDAExecutionProvider" : "CPUExecutionProvider";
  };
  c.GetStartVersion = c.GetEndVersion = [](Op) { return UNPOOL_OPSET; };
  c.GetInputTypeCount = [](Op op) { return size_t(self(op).info->input_count); };
  c.GetOutputTypeCount = [](Op op) { return size_t(self(op).info->output_count); };
  c.GetInputType = [](Op op, size_t i) {
    return type_of(self(op).info->inputs[i], self(op).dtype);
  };
  c.GetOutputType = [](Op op, size_t i) {
    return type_of(self(op).info->outputs[i], self(op).dtype);
  };
  c.GetInputCharacteristic = [](Op op, size_t i) {
    return characteristic(self(op).info->inputs[i]);
  };
  c.GetOutputCharacteristic = [](Op op, size_t i) {
    return characteristic(self(op).info->outputs[i]);
  };
  c.GetInputMemoryType = [](Op op, size_t i) {
    return self(op).info->inputs[i].role == UNPOOL_SIZE ? OrtMemTypeCPUInput : OrtMemTypeDefault;
  };
  if (shape_hook) c.InferOutputShapeFn = infer_shapes;
  c.CreateKernelV2 = [](Op op, const OrtApi*, const OrtKernelInfo* info, void** kernel) {
    return guarded([&] { *kernel = new Kernel(self(op), info); });
  };
  c.KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
    return guarded([&] { static_cast<Kernel*>(kernel)->compute(context); });
  };
  c.KernelDestroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  return c;
}

void share_first_input(OrtCustomOp& op) {
  op.GetAliasMap = [](int** inputs, int** outputs) -> size_t {
    static int first = 0;
    *inputs = *outputs = &first;
    return 1;
  };
  op.ReleaseAliasMap = [](int*, int*) {};
}

// Sessions hold the domain and its operators by pointer, so one set lasts for the process.
OrtCustomOpDomain* make_domain(bool shape_hook) {
  static auto& ops = *new std::deque<CustomOp>;
  OrtCustomOpDomain* domain;
  check(api->CreateCustomOpDomain(UNPOOL_DOMAIN, &domain));
  for (int i = 0; const unpool_op_info* info = unpool_op(i); ++i) {
    for (bool cuda : {false, true}) {
      if (cuda && !*unpool_cuda_architectures()) continue;
      for (int t = 0; t < info->dtype_count; ++t) {
        ops.push_back({callbacks(shape_hook), info, cuda, info->dtypes[t]});
        if (info->in_place) share_first_input(ops.back());
        check(api->CustomOpDomain_Add(domain, &ops.back()));
      }
    }
  }
  return domain;
}

}  // namespace
}  // namespace unpool::ort

extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(
    OrtSessionOptions* options, const OrtApiBase* base) {
  using namespace unpool::ort;
  static const OrtApi* const found = api = base->GetApi(kApiVersion);
  if (!found) return base->GetApi(1)->CreateStatus(ORT_FAIL, "unpool needs ONNX Runtime 1.20+");
  return guarded([&] {
    static OrtCustomOpDomain* const domain =
        make_domain(takes_shape_hooks(base->GetVersionString()));
    // No session could be made from options that hold the domain twice.
    constexpr const char* kMark = UNPOOL_DOMAIN ".registered";
    int registered;
    check(api->HasSessionConfigEntry(options, kMark, &registered));
    if (registered) return;
    check(api->AddCustomOpDomain(options, domain));
    check(api->AddSessionConfigEntry(options, kMark, "1"));
  });
}
