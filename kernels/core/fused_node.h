// A node that runs the fused kernels (see core/fused_job.h).
#pragma once

#include "core/fused_job.h"
#include "core/node.h"
#include "ops/padding.h"
#include "ops/sampling.h"
#include "ops/sliding_window.h"

namespace unpool {

// The names of the inputs for each part of a concatenation after the first two.
struct ExtraPorts {
  const char *values, *coefficients;
};
constexpr ExtraPorts kExtraPorts[kMaxExtraParts] = {
    {"extra1", "extra1_coefficients"}, {"extra2", "extra2_coefficients"},
    {"extra3", "extra3_coefficients"}, {"extra4", "extra4_coefficients"},
    {"extra5", "extra5_coefficients"}, {"extra6", "extra6_coefficients"}};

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
  bool applies_norm() const {
    return groups_ && norm_kind_ == Norm::kNormalises &&
           entry_.info.outputs[0].role == UNPOOL_VALUES;
  }
  // The size of an axis after resampling, where no size input gives it.
  SizeRule resampled_size(int axis) const;
  // Checks all types and shapes. The job points to `extras`, which this fills.
  FusedJob plan(const unpool_tensor* inputs, int input_count, const unpool_tensor* outputs,
                Part (&extras)[kMaxExtraParts]) const;
  void read_norm(const Attributes& attributes);
  void plan_resampling(FusedJob& job, const Axes<int>& in, const Axes<int>& resampled) const;

  int spatial_rank_, output_count_;
  bool channels_last_, transpose_, skip_first_, has_crops_;
  Norm::Kind norm_kind_;
  int channels_, skip_channels_;
  std::vector<int> extra_channels_, extra_activations_, first_channels_;
  int total_channels_, output_channels_, channel_block_;
  Activation activation_, skip_activation_, post_activation_;
  Resample resample_;
  Sampling sampling_;
  Coordinates coordinates_;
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
