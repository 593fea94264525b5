// What a file in ops/ provides: an Operator, and its Definition for the table.
#pragma once

#include <memory>

#include "core/attributes.h"
#include "core/error.h"

namespace unpool {

// The size of one spatial axis of the output: floor((a * n + b) / c), where n is that axis of the
// first port with the role `source`.
struct SizeRule {
  int64_t a = 1, b = 0, c = 1;
  unpool_role source = UNPOOL_VALUES;
};

// `axis` is 0, 1 or 2 for depth, height and width throughout.
class Operator {
 public:
  virtual ~Operator() = default;
  // The output size where neither "output_size" nor a size input sets it; none if one must.
  virtual std::optional<SizeRule> default_size(int /*axis*/) const { return {}; }
  // What the operator adds to the size that is set in any of these ways.
  virtual int64_t margin(int /*axis*/) const { return 0; }
  // Whether a default size below 1 is raised to 1.
  virtual bool keeps_one() const { return false; }
  // How many slabs of x make one slab of y (see core/slabs.h), where `axis` is the first spatial
  // one. 0 if `run` does not take a sample past kMaxElements.
  virtual int slabs_read(int /*axis*/, int /*in*/, int /*out*/) const { return 0; }
  // Refuses sizes that the kernels cannot take. Both are below kMaxElements; `out` may be negative.
  virtual void check(int axis, int in, int out) const = 0;
  // Scratch bytes for a CUDA run, growing with both element counts.
  virtual size_t workspace(int64_t /*x_count*/, int64_t /*y_count*/) const { return 0; }
  virtual void run(const Job& job, const Device& device) const = 0;
};

class Node;
struct Entry;

struct Definition {
  const char* name;
  const char* doc;
  std::vector<unpool_port> inputs, outputs;
  std::vector<unpool_attribute_info> attributes;
  std::vector<int32_t> dtypes;
  std::unique_ptr<Operator> (*create)(const Attributes&);
  unpool_op_kind kind = UNPOOL_PLAIN;
  // In place of `create`, for an operator that reads several tensors of values.
  std::unique_ptr<Node> (*create_node)(const Entry&, const Attributes&) = nullptr;
  bool in_place = false;  // see unpool_op_info
};

template <class Op>
std::unique_ptr<Operator> create(const Attributes& attributes) {
  return std::make_unique<Op>(attributes);
}

inline void require_not_empty(int size, const char* which) {
  require(size > 0, "the ", which, " would have a spatial axis of size ", size);
}

constexpr unpool_port kX{"x", UNPOOL_VALUES, 0, 0}, kY{"y", UNPOOL_VALUES, 0, 0};
constexpr unpool_port kDx{"dx", UNPOOL_VALUES, 0, 0}, kDy{"dy", UNPOOL_VALUES, 0, 0};
constexpr unpool_port kIndices{"indices", UNPOOL_INDICES, UNPOOL_INT64, 0};
constexpr unpool_port kOptionalIndices{"indices", UNPOOL_INDICES, UNPOOL_INT64, 1};
constexpr unpool_port kSize{"size", UNPOOL_SIZE, UNPOOL_INT64, 1};

constexpr unpool_attribute_info kOutputSize{
    "output_size", UNPOOL_INTS,
    "The spatial size of the result, in place of the input `size`; -1 keeps an axis as it is."};

constexpr unpool_attribute_info kActivation{
    "activation", UNPOOL_INT,
    "Of the stage on `x`: 0 none (default), 1 ReLU, 2 LeakyReLU or PReLU, 3 ELU, 4 SiLU, 5 Tanh, 6 "
    "Sigmoid, 7 ReLU that is capped at the slope, as ReLU6 is, 8 hard sigmoid: slope * x + 0.5 "
    "within 0 and 1, 9 hard swish: x times that, 10 GELU."};

inline Activation activation_in(const Attributes& attributes, const char* name) {
  return Activation(attributes.integer(name, kIdentity, kLastActivation));
}

inline std::vector<int32_t> stage_types() { return {UNPOOL_FLOAT32, UNPOOL_FLOAT16}; }

inline std::vector<int32_t> float_types() {
  return {UNPOOL_FLOAT32, UNPOOL_FLOAT16, UNPOOL_BFLOAT16, UNPOOL_FLOAT64};
}

inline std::vector<int32_t> all_types() {
  auto types = float_types();
  types.insert(types.end(), {UNPOOL_UINT8, UNPOOL_INT8, UNPOOL_INT16, UNPOOL_INT32, UNPOOL_INT64});
  return types;
}

}  // namespace unpool
