// An operator with its attributes. Its methods are the functions of the C API.
#pragma once

#include "core/table.h"

struct unpool_node {};

namespace unpool {

int64_t evaluate(const unpool_axis_rule& rule, int64_t n);

class Node : public unpool_node {
 public:
  explicit Node(const Entry& entry) : entry_(entry) {}
  virtual ~Node() = default;

  const Entry& entry() const { return entry_; }
  int output_rank(int output, int rank) const;
  void infer(const unpool_tensor* inputs, int input_count, unpool_tensor* outputs) const;

  virtual int output_count() const = 0;
  virtual void rules(int output, int rank, int input_count, unpool_axis_rule* rules) const = 0;
  virtual size_t workspace(const unpool_tensor* inputs, int input_count,
                           const unpool_tensor* outputs) const = 0;
  virtual void run(const unpool_tensor* inputs, int input_count, const unpool_tensor* outputs,
                   const unpool_context& context) const = 0;
  // Scratch bytes that suffice for all tensors of up to these numbers of elements.
  virtual size_t workspace_bound(int64_t /*x_count*/, int64_t /*y_count*/) const { return 0; }

 protected:
  // Refuses inputs that the shape rules cannot be applied to.
  virtual void check_inputs(const unpool_tensor* inputs, int count) const = 0;
  // Corrects an output shape that the shape rules gave, where no rule can express it.
  virtual void correct(unpool_tensor& /*output*/) const {}
  void check_first_input(const unpool_tensor& x) const;
  // What `run` checks beyond types and shapes.
  void check_memory(const unpool_tensor* inputs, int input_count, const unpool_tensor* outputs,
                    const unpool_context& context) const;

  const Entry& entry_;
};

}  // namespace unpool
