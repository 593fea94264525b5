// A node that runs the fused kernels (see core/fused_job.h).
#pragma once

#include "core/fused_job.h"
#include "core/node.h"
#include "ops/padding.h"
#include "ops/sampling.h"
#include "ops/sliding_window.h"

namespace unpool {

class FusedNode final : public Node {
 public:
  FusedNode(const Entry& entry, const Attributes& attributes);

  int output_count() const override { return output_count_; }
  void rules(int output, int rank, int input_count, unpool_axis_rule* rules) const override;
  size_t workspace(const unpool_tensor* inputs, int input_count,
                   const unpool_tensor* outputs) const override;
  void run(const unpool_tensor* inputs, int input_count, const unpool_tensor* outputs,
           const unpool_context& context) const override;

 private:
  class Operands;

  void check_inputs(const unpool_tensor* inputs, int count) const override;
  bool takes_size_input() const;
  // The size of an axis after resampling, where no size input gives it.
  SizeRule resampled_size(int axis) const;
  // Checks all types and shapes.
  FusedJob plan(const unpool_tensor* inputs, int input_count, const unpool_tensor* outputs) const;
  void plan_resampling(FusedJob& job, const Axes<int>& in, const Axes<int>& resampled) const;

  int spatial_rank_, output_count_;
  bool channels_last_, transpose_, skip_first_, has_crops_;
  int channels_, skip_channels_, output_channels_, channel_block_;
  Activation activation_, skip_activation_, post_activation_;
  Resample resample_;
  Sampling sampling_;
  std::optional<Axes<int>> output_size_;
  std::optional<SlidingWindow> window_;
  Axes<int> blocks_;
  Pads crops_, residual_pads_;
  Padding padding_;
  int groups_ = 0;  // of the norm; 0 without one
  float epsilon_ = 0;
  bool includes_stage_ = false;
};

}  // namespace unpool
