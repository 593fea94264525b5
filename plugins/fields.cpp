#include "fields.h"

#include <cstring>

#include "errors.h"

namespace unpool::trt {

using namespace nvinfer1;

namespace {

// Far more than any attribute holds. A damaged length is refused before its data is read.
constexpr int kMaxLength = 2 * UNPOOL_MAX_RANK;

// Fields read from an engine need not be aligned.
template <class T>
std::vector<double> read(const PluginField& field) {
  T values[kMaxLength];
  std::memcpy(values, field.data, field.length * sizeof(T));
  return {values, values + field.length};
}

std::vector<double> numbers(const unpool_op_info& op, const PluginField& field) {
  std::string attribute = "attribute '" + std::string(field.name) + "' ";
  if (field.length <= 0 || !field.data) fail(op, attribute + "holds no number");
  if (field.length > kMaxLength) fail(op, attribute + "holds too many numbers");
  switch (field.type) {
    case PluginFieldType::kINT32: return read<int32_t>(field);
    case PluginFieldType::kINT64: return read<int64_t>(field);
    case PluginFieldType::kFLOAT32: return read<float>(field);
    case PluginFieldType::kFLOAT64: return read<double>(field);
    default: fail(op, attribute + "takes integers or floats of 32 or 64 bits");
  }
}

}  // namespace

PluginFieldType field_type(const unpool_attribute_info& attribute) {
  return attribute.kind == UNPOOL_FLOATS ? PluginFieldType::kFLOAT32 : PluginFieldType::kINT32;
}

Node::Node(const unpool_op_info& op, const PluginFieldCollection* fields) : op(op) {
  std::vector<unpool_attribute> attributes;
  for (int i = 0; fields && fields->fields && i < fields->nbFields; ++i) {
    const PluginField& field = fields->fields[i];
    if (!field.name) fail(op, "an attribute has no name");
    const auto& values = values_.try_emplace(field.name, numbers(op, field)).first->second;
    attributes.push_back({field.name, values.data(), int32_t(values.size())});
  }
  unpool_node* node = nullptr;
  check(unpool_create(op.name, attributes.data(), int32_t(attributes.size()), &node));
  node_.reset(node);
  serialize();
}

int Node::integer(const char* name) const {
  auto found = values_.find(name);
  return found == values_.end() ? 0 : int(found->second[0]);
}

void Node::serialize() {
  for (auto* attribute = op.attributes; attribute < op.attributes + op.attribute_count;
       ++attribute) {
    auto found = values_.find(attribute->name);
    if (found == values_.end()) continue;
    const auto& values = found->second;
    const void* data = attribute->kind == UNPOOL_FLOATS
                           ? (void*)floats_.emplace_back(values.begin(), values.end()).data()
                           : (void*)ints_.emplace_back(values.begin(), values.end()).data();
    fields_.emplace_back(attribute->name, data, field_type(*attribute), int32_t(values.size()));
  }
  serialized_ = {int32_t(fields_.size()), fields_.data()};
}

}  // namespace unpool::trt
