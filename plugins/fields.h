// A node, made from TensorRT's plugin fields and serialized to them.
#pragma once

#include <NvInferRuntime.h>

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "unpool.h"

namespace unpool::trt {

nvinfer1::PluginFieldType field_type(const unpool_attribute_info& attribute);

// Shared by a plugin's clones.
class Node {
 public:
  Node(const unpool_op_info& op, const nvinfer1::PluginFieldCollection* fields);
  Node(const Node&) = delete;

  const unpool_op_info& op;
  // The type that the network gives the first input; 0 until TensorRT has told it.
  mutable std::atomic<int32_t> declared_dtype{0};

  const unpool_node* get() const { return node_.get(); }
  // An attribute that holds one integer; 0 if it is absent.
  int integer(const char* name) const;
  // The attributes that were given, in the table's order, as int32 or float32.
  const nvinfer1::PluginFieldCollection* serialized() const { return &serialized_; }

 private:
  void serialize();

  std::map<std::string, std::vector<double>> values_;
  std::unique_ptr<unpool_node, void (*)(unpool_node*)> node_{nullptr, unpool_destroy};
  std::vector<std::vector<int32_t>> ints_;
  std::vector<std::vector<float>> floats_;
  std::vector<nvinfer1::PluginField> fields_;
  nvinfer1::PluginFieldCollection serialized_;
};

}  // namespace unpool::trt
