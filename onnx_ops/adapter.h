// What the kernels and the shape hook of the ONNX Runtime adapter share.
#pragma once

#include <onnxruntime_c_api.h>

#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "unpool.h"

namespace unpool::ort {

// The oldest version with scratch buffers. Newer runtimes keep serving it.
constexpr uint32_t kApiVersion = 18;
extern const OrtApi* api;

// One overload: a table entry on one provider, for one type.
struct CustomOp : OrtCustomOp {
  const unpool_op_info* info;
  bool cuda;
  int dtype;
};

inline ONNXTensorElementDataType type_of(const unpool_port& port, int value_type) {
  return ONNXTensorElementDataType(port.dtype ? port.dtype : value_type);
}

inline void check(const char* error) {
  if (error) throw std::runtime_error(error);
}

inline void check(OrtStatus* status) {
  if (!status) return;
  std::string message = api->GetErrorMessage(status);
  api->ReleaseStatus(status);
  throw std::runtime_error(message);
}

inline bool succeeded(OrtStatus* status) {
  if (status) api->ReleaseStatus(status);
  return !status;
}

// The one error guard: every callback that can fail runs inside it.
template <class Body>
OrtStatus* guarded(Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return api->CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  }
}

using Node = std::unique_ptr<unpool_node, void (*)(unpool_node*)>;
using Numbers = std::optional<std::vector<double>>;

// `read` gives an attribute's numbers, or nothing if the node lacks it.
inline Node create_node(const unpool_op_info& op, const std::function<Numbers(const char*)>& read) {
  std::vector<Numbers> values(op.attribute_count);
  std::vector<unpool_attribute> attributes;
  for (int i = 0; i < op.attribute_count; ++i) {
    const char* name = op.attributes[i].name;
    if ((values[i] = read(name)))
      attributes.push_back({name, values[i]->data(), int32_t(values[i]->size())});
  }
  unpool_node* node = nullptr;
  check(unpool_create(op.name, attributes.data(), int32_t(attributes.size()), &node));
  return {node, unpool_destroy};
}

using ShapeInfo = std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)>;

// Type and shape, without data. A rank past the limit is kept, for the kernels to refuse.
inline unpool_tensor describe(const OrtTensorTypeAndShapeInfo* info) {
  ONNXTensorElementDataType dtype;
  size_t rank;
  check(api->GetTensorElementType(info, &dtype));
  check(api->GetDimensionsCount(info, &rank));
  unpool_tensor tensor{nullptr, dtype, int32_t(rank), {}};
  if (rank <= UNPOOL_MAX_RANK) check(api->GetDimensions(info, tensor.shape, rank));
  return tensor;
}

OrtStatus* infer_shapes(const OrtCustomOp* op, OrtShapeInferContext* context) noexcept;

}  // namespace unpool::ort
