// A node that runs one Operator on one tensor: everything about ports, types, shapes and layouts
// that those operators have in common.
#pragma once

#include "core/node.h"

namespace unpool {

class PlainNode final : public Node {
 public:
  PlainNode(const Entry& entry, const Attributes& attributes);

  int output_count() const override { return output_count_; }
  void rules(int output, int rank, int input_count, unpool_axis_rule* rules) const override;
  size_t workspace(const unpool_tensor* inputs, int input_count,
                   const unpool_tensor* outputs) const override;
  void run(const unpool_tensor* inputs, int input_count, const unpool_tensor* outputs,
           const unpool_context& context) const override;
  size_t workspace_bound(int64_t x_count, int64_t y_count) const override;

 private:
  // The tensors as [outer, spatial..., inner].
  struct Layout {
    int64_t outer, inner;
    Axes<int> in, out;
  };

  int input_with(unpool_role role) const;
  int first_spatial(int rank) const;
  int channel_axis(int rank) const;
  int64_t samples(const unpool_tensor& x) const;
  bool holds_codes(const unpool_port& port) const { return compact_ && port.role != UNPOOL_VALUES; }
  // Whether the kernels can take one sample, as a whole or in slabs.
  bool fits_jobs(const Layout& layout) const;
  void check_input_count(int count) const;
  void check_inputs(const unpool_tensor* inputs, int count) const override;
  void correct(unpool_tensor& output) const override;
  void check_like(const unpool_port& port, const unpool_tensor& tensor,
                  const unpool_tensor& pooled) const;
  Layout check(const unpool_tensor* inputs, int input_count, const unpool_tensor* outputs) const;

  std::unique_ptr<Operator> op_;
  int spatial_rank_, inner_axes_, output_count_, index_input_;
  Activation activation_;
  bool compact_;
  std::optional<Axes<int>> output_size_;
};

}  // namespace unpool
