// The shape hook. ONNX Runtime discards its errors, so the kernels check everything again.
#include <atomic>

#include "adapter.h"

namespace unpool::ort {
namespace {

template <class T>
Numbers read_as(const OrtOpAttr* attribute, OrtOpAttrType type) {
  T values[2 * UNPOOL_MAX_RANK];
  size_t bytes = 0;
  if (!succeeded(api->ReadOpAttr(attribute, type, values, sizeof values, &bytes)) || bytes == 0)
    return {};
  return std::vector<double>(values, values + bytes / sizeof(T));
}

Numbers read_attribute(const OrtShapeInferContext* context, const char* name) {
  const OrtOpAttr* attribute = nullptr;
  if (!succeeded(api->ShapeInferContext_GetAttribute(context, name, &attribute)) || !attribute)
    return {};
  for (Numbers numbers :
       {read_as<int64_t>(attribute, ORT_OP_ATTR_INTS),
        read_as<float>(attribute, ORT_OP_ATTR_FLOATS), read_as<int64_t>(attribute, ORT_OP_ATTR_INT),
        read_as<float>(attribute, ORT_OP_ATTR_FLOAT)})
    if (numbers) return numbers;
  return std::vector<double>();
}

// A dimension with neither value nor name would be taken for the value -1. Equal names promise
// equal sizes, so each is new.
std::string new_symbol() {
  static std::atomic<uint64_t> count{0};
  return "unpool_dim_" + std::to_string(count++);
}

struct Input {
  unpool_tensor tensor;
  const char* symbols[UNPOOL_MAX_RANK];
};

std::vector<Input> read_inputs(const OrtShapeInferContext* context) {
  size_t count;
  check(api->ShapeInferContext_GetInputCount(context, &count));
  std::vector<Input> inputs;
  for (size_t i = 0; i < count; ++i) {
    OrtTensorTypeAndShapeInfo* info = nullptr;
    if (!succeeded(api->ShapeInferContext_GetInputTypeShape(context, i, &info)) || !info) break;
    Input& input = inputs.emplace_back(Input{describe(info), {}});
    if (input.tensor.rank <= UNPOOL_MAX_RANK)
      check(api->GetSymbolicDimensions(info, input.symbols, input.tensor.rank));
  }
  return inputs;
}

}  // namespace

OrtStatus* infer_shapes(const OrtCustomOp* custom_op, OrtShapeInferContext* context) noexcept {
  const unpool_op_info& op = *static_cast<const CustomOp*>(custom_op)->info;
  succeeded(guarded([&] {
    Node node = create_node(op, [&](auto name) { return read_attribute(context, name); });
    std::vector<Input> inputs = read_inputs(context);
    if (inputs.empty()) return;
    int rank = inputs[0].tensor.rank;
    for (int output = 0; output < unpool_output_count(node.get()); ++output) {
      unpool_axis_rule rules[UNPOOL_MAX_RANK];
      check(unpool_shape_rules(node.get(), output, rank, int(inputs.size()), rules));
      int64_t shape[UNPOOL_MAX_RANK];
      std::string symbols[UNPOOL_MAX_RANK];
      const char* names[UNPOOL_MAX_RANK];
      const int output_rank = unpool_output_rank(node.get(), output, rank);
      for (int i = 0; i < output_rank; ++i) {
        const unpool_axis_rule& rule = rules[i];
        const Input& source = inputs.at(rule.input);
        bool is_dim = op.inputs[rule.input].role != UNPOOL_SIZE && source.tensor.rank == rank;
        int64_t n = rule.a == 0 ? 0 : is_dim ? source.tensor.shape[rule.axis] : -1;
        shape[i] = n < 0 ? -1 : unpool_axis_size(&rule, n);
        if (shape[i] < 0) {
          bool same = is_dim && rule.a == rule.c && rule.b == 0 && *source.symbols[rule.axis];
          symbols[i] = same ? source.symbols[rule.axis] : new_symbol();
          shape[i] = -1;
        }
        names[i] = symbols[i].c_str();
      }
      OrtTensorTypeAndShapeInfo* info;
      check(api->CreateTensorTypeAndShapeInfo(&info));
      ShapeInfo owner(info, api->ReleaseTensorTypeAndShapeInfo);
      check(api->SetTensorElementType(info, type_of(op.outputs[output], inputs[0].tensor.dtype)));
      check(api->SetDimensions(info, shape, output_rank));
      check(api->SetSymbolicDimensions(info, names, output_rank));
      check(api->ShapeInferContext_SetOutputTypeShape(context, output, info));
    }
  }));
  return nullptr;
}

}  // namespace unpool::ort
