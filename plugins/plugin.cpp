#include "plugin.h"

#include <algorithm>
#include <numeric>

#include "errors.h"

namespace unpool::trt {

using namespace nvinfer1;

namespace {

constexpr std::pair<DataType, int32_t> kTypes[] = {
    {DataType::kFLOAT, UNPOOL_FLOAT32}, {DataType::kHALF, UNPOOL_FLOAT16},
    {DataType::kBF16, UNPOOL_BFLOAT16}, {DataType::kINT8, UNPOOL_INT8},
    {DataType::kINT32, UNPOOL_INT32},   {DataType::kINT64, UNPOOL_INT64}};

// 0 for a type that plugins cannot take.
int32_t dtype_of(DataType type) {
  for (auto [theirs, ours] : kTypes)
    if (theirs == type) return ours;
  return 0;
}

bool is_float(int32_t dtype) {
  return dtype == UNPOOL_FLOAT32 || dtype == UNPOOL_FLOAT16 || dtype == UNPOOL_BFLOAT16;
}

DataType type_of(const unpool_port& port, DataType value_type) {
  for (auto [theirs, ours] : kTypes)
    if (ours == port.dtype) return theirs;
  return value_type;
}

unpool_tensor tensor(DataType type, const Dims& dims, const void* data = nullptr) {
  unpool_tensor result{const_cast<void*>(data), dtype_of(type), dims.nbDims, {}};
  std::copy_n(dims.d, std::clamp(dims.nbDims, 0, UNPOOL_MAX_RANK), result.shape);
  return result;
}

// Saturates, since the bounds of a wide profile can pass 64 bits.
int64_t elements(const Dims& dims) {
  const double count = std::accumulate(dims.d, dims.d + std::clamp(dims.nbDims, 0, UNPOOL_MAX_RANK),
                                       1.0, std::multiplies<>());
  return int64_t(std::clamp(count, 0.0, 0x1p62));
}

const IDimensionExpr* evaluate(const unpool_axis_rule& rule, const IDimensionExpr* n,
                               IExprBuilder& builder) {
  if (rule.a == 0) return builder.constant(unpool_axis_size(&rule, 0));
  auto apply = [&](DimensionOperation operation, int64_t operand) {
    n = builder.operation(operation, *n, *builder.constant(operand));
  };
  if (rule.a != 1) apply(DimensionOperation::kPROD, rule.a);
  if (rule.b != 0) apply(DimensionOperation::kSUM, rule.b);
  if (rule.c != 1) apply(DimensionOperation::kFLOOR_DIV, rule.c);
  return n;
}

class Plugin final : public IPluginV3,
                     public IPluginV3OneCore,
                     public IPluginV3OneBuild,
                     public IPluginV3OneRuntime {
 public:
  Plugin(std::shared_ptr<const Node> node, TensorRTPhase phase)
      : node_(std::move(node)),
        op_(node_->op),
        phase_(phase),
        inputs_(op_.input_count - (op_.inputs[op_.input_count - 1].role == UNPOOL_SIZE)),
        outputs_(unpool_output_count(node_->get())),
        spatial_rank_(node_->integer("spatial_rank")),
        channels_first_(node_->integer("inner_axes") == 0) {}

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  IPluginV3* clone() noexcept override { return new (std::nothrow) Plugin(node_, phase_); }

  // ---- Core ----

  const char* getPluginName() const noexcept override { return op_.name; }
  const char* getPluginVersion() const noexcept override { return plugin_version(); }
  const char* getPluginNamespace() const noexcept override { return UNPOOL_DOMAIN; }

  // ---- Build ----

  int32_t getNbOutputs() const noexcept override { return outputs_; }

  int32_t getOutputDataTypes(DataType* outputs, int32_t output_count, const DataType* inputs,
                             int32_t input_count) const noexcept override {
    return guarded([&] {
      check_counts(input_count, output_count);
      if (!has_kernel(dtype_of(inputs[0])))
        fail(op_, "its plugin does not take the type of '" + std::string(op_.inputs[0].name) + "'");
      for (int i = 1; i < inputs_; ++i)
        if (inputs[i] != type_of(op_.inputs[i], inputs[0]))
          fail(op_, "'" + std::string(op_.inputs[i].name) + "' has the wrong type");
      for (int i = 0; i < outputs_; ++i) outputs[i] = type_of(op_.outputs[i], inputs[0]);
      if (!node_->declared_dtype) node_->declared_dtype = dtype_of(inputs[0]);
    });
  }

  int32_t getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs* sizes,
                          int32_t size_count, DimsExprs* outputs, int32_t output_count,
                          IExprBuilder& builder) noexcept override {
    return guarded([&] {
      check_counts(input_count, output_count);
      if (size_count > 0 && sizes[0].nbDims != spatial_rank_)
        fail(op_, "'size' must hold " + std::to_string(spatial_rank_) + " values");
      for (int o = 0; o < outputs_; ++o) {
        unpool_axis_rule rules[UNPOOL_MAX_RANK];
        int rank = outputs[o].nbDims = inputs[0].nbDims;
        check(unpool_shape_rules(node_->get(), o, rank, inputs_ + size_count, rules));
        for (int i = 0; i < rank; ++i) {
          const DimsExprs& source = rules[i].input < inputs_ ? inputs[rules[i].input] : sizes[0];
          if (rules[i].axis >= source.nbDims) fail(op_, "the inputs differ in rank");
          outputs[o].d[i] = evaluate(rules[i], source.d[rules[i].axis], builder);
        }
        // With this attribute an axis that is shorter than the window has one output.
        for (int i = 0; i < spatial_rank_ && node_->integer("partial_window"); ++i) {
          auto& size = outputs[o].d[rank - !channels_first_ - 1 - i];
          size = builder.operation(DimensionOperation::kMAX, *size, *builder.constant(1));
        }
      }
    });
  }

  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors,
                                 int32_t input_count, int32_t output_count) noexcept override {
    return input_count == inputs_ && output_count == outputs_ &&
           supports(position, tensors[position].desc, tensors[0].desc);
  }

  // The `max` shapes are only bounds: they need not fit together, or keep the kernels' limits.
  // So the build fails only if the `opt` shapes are refused too. Each run checks its own shapes.
  int32_t configurePlugin(const DynamicPluginTensorDesc* inputs, int32_t input_count,
                          const DynamicPluginTensorDesc* outputs,
                          int32_t output_count) noexcept override {
    return guarded([&] {
      check_counts(input_count, output_count);
      auto refusal = [&](Dims DynamicPluginTensorDesc::* shape) {
        unpool_tensor tensors[2 * UNPOOL_MAX_PORTS];
        for (int i = 0; i < inputs_ + outputs_; ++i) {
          const DynamicPluginTensorDesc& range = i < inputs_ ? inputs[i] : outputs[i - inputs_];
          tensors[i] = tensor(range.desc.type, range.*shape);
        }
        size_t bytes;
        return unpool_workspace_size(node_->get(), tensors, inputs_, tensors + inputs_, &bytes);
      };
      if (refusal(&DynamicPluginTensorDesc::max)) check(refusal(&DynamicPluginTensorDesc::opt));
    });
  }

  size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t,
                          const DynamicPluginTensorDesc* outputs, int32_t) const noexcept override {
    return unpool_workspace_bound(node_->get(), elements(inputs[0].max), elements(outputs[0].max));
  }

  // ---- Runtime ----

  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }

  const PluginFieldCollection* getFieldsToSerialize() noexcept override {
    return node_->serialized();
  }

  // Damaged fields could change the numbers of inputs and outputs, and enqueue is not told them.
  // So they are checked here, and everything else in enqueue.
  int32_t onShapeChange(const PluginTensorDesc*, int32_t input_count, const PluginTensorDesc*,
                        int32_t output_count) noexcept override {
    return guarded([&] { check_counts(std::min(input_count, inputs_), output_count); });
  }

  int32_t enqueue(const PluginTensorDesc* inputs, const PluginTensorDesc* outputs,
                  const void* const* input_data, void* const* output_data, void* workspace,
                  cudaStream_t stream) noexcept override {
    return guarded([&] {
      unpool_tensor tensors[2 * UNPOOL_MAX_PORTS];
      for (int i = 0; i < inputs_ + outputs_; ++i) {
        const PluginTensorDesc& desc = i < inputs_ ? inputs[i] : outputs[i - inputs_];
        if (!supports(i, desc, inputs[0]))
          fail(op_, "'" + std::string(port(i).name) + "' has the wrong type or format");
        tensors[i] =
            tensor(desc.type, desc.dims, i < inputs_ ? input_data[i] : output_data[i - inputs_]);
      }
      if (inputs[0].type == DataType::kINT8 && std::min(inputs[0].scale, outputs[0].scale) > 0 &&
          inputs[0].scale != outputs[0].scale)
        fail(op_, "its int8 input and output have different scales");
      unpool_context context{};
      context.cuda = 1;
      context.stored_channels_last = inputs[0].format != TensorFormat::kLINEAR;
      context.ignore_faults = phase_ == TensorRTPhase::kBUILD;  // the builder times on any data
      context.stream = stream;
      context.workspace = workspace;
      check(unpool_run(node_->get(), tensors, inputs_, tensors + inputs_, &context));
    });
  }

 private:
  // Positions number the inputs and then the outputs.
  const unpool_port& port(int position) const {
    return position < inputs_ ? op_.inputs[position] : op_.outputs[position - inputs_];
  }

  void check_counts(int input_count, int output_count) const {
    if (input_count != inputs_)
      fail(op_, "got " + std::to_string(input_count) + " tensor inputs; it takes " +
                    std::to_string(inputs_) + ", and a size only as a shape input");
    if (output_count != outputs_)
      fail(op_,
           "has " + std::to_string(outputs_) + " outputs, not " + std::to_string(output_count));
  }

  // The channels-last format that stores `x` with no padding lanes, or else kLINEAR.
  TensorFormat channels_last(const PluginTensorDesc& x) const {
    if (channels_first_ && spatial_rank_ > 1 && x.dims.nbDims == spatial_rank_ + 2 &&
        x.dims.d[1] > 0) {
      if (x.type == DataType::kFLOAT)
        return spatial_rank_ == 2 ? TensorFormat::kHWC : TensorFormat::kDHWC;
      if ((x.type == DataType::kHALF || x.type == DataType::kBF16) && x.dims.d[1] % 8 == 0)
        return spatial_rank_ == 2 ? TensorFormat::kHWC8 : TensorFormat::kDHWC8;
    }
    return TensorFormat::kLINEAR;
  }

  bool has_kernel(int32_t dtype) const {
    return std::count(op_.dtypes, op_.dtypes + op_.dtype_count, dtype) > 0;
  }

  // A weakly typed build may offer any type, and only one float type can replace another. With
  // int8 in place of floats, the kernels would copy values between tensors of different scales.
  bool takes(int32_t dtype) const {
    const int32_t declared = node_->declared_dtype;
    return has_kernel(dtype) &&
           (!declared || dtype == declared || (is_float(dtype) && is_float(declared)));
  }

  bool supports(int position, const PluginTensorDesc& desc, const PluginTensorDesc& x) const {
    if (position == 0)
      return takes(dtype_of(x.type)) &&
             (x.format == TensorFormat::kLINEAR || x.format == channels_last(x));
    return desc.type == type_of(port(position), x.type) &&
           desc.format == (port(position).role == UNPOOL_VALUES ? x.format : TensorFormat::kLINEAR);
  }

  std::shared_ptr<const Node> node_;
  const unpool_op_info& op_;
  TensorRTPhase phase_;
  int inputs_, outputs_;  // a size is a shape input, which TensorRT does not count
  int spatial_rank_;
  bool channels_first_;
};

}  // namespace

const char* plugin_version() noexcept {
  static const std::string version = std::to_string(UNPOOL_OPSET);
  return version.c_str();
}

IPluginV3* create_plugin(const unpool_op_info& op, const PluginFieldCollection* fields,
                         TensorRTPhase phase) {
  return new Plugin(std::make_shared<Node>(op, fields), phase);
}

}  // namespace unpool::trt
