// An operator with its attributes: everything about ports, types, shapes and layouts that the
// operators have in common.
#pragma once

#include "core/table.h"

namespace unpool {

int64_t evaluate(const unpool_axis_rule& rule, int64_t n);

class Node {
 public:
  Node(const Entry& entry, const Attributes& attributes);

  const Entry& entry() const { return entry_; }
  int output_count() const { return output_count_; }
  void rules(int output, int rank, int input_count, unpool_axis_rule* rules) const;
  void infer(const unpool_tensor* inputs, int input_count, unpool_tensor* outputs) const;
  size_t workspace(const unpool_tensor* inputs, int input_count,
                   const unpool_tensor* outputs) const;
  void run(const unpool_tensor* inputs, int input_count, const unpool_tensor* outputs,
           const unpool_context& context) const;

 private:
  // The tensors as [outer, spatial..., inner].
  struct Layout {
    int64_t outer, inner;
    Axes<int> in, out;
  };

  int input_with(unpool_role role) const;
  int first_spatial(int rank) const;
  int channel_axis(int rank) const;
  void check_input_count(int count) const;
  void check_inputs(const unpool_tensor* inputs, int count) const;
  void check_like(const unpool_port& port, const unpool_tensor& tensor,
                  const unpool_tensor& pooled) const;
  Layout check(const unpool_tensor* inputs, int input_count, const unpool_tensor* outputs) const;

  const Entry& entry_;
  std::unique_ptr<Operator> op_;
  int spatial_rank_, inner_axes_, output_count_;
  bool relu_, compact_;
  std::optional<Axes<int>> output_size_;
};

}  // namespace unpool
