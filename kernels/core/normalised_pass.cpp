#include "core/normalised_pass.h"

#include <utility>
#include <vector>

#include "core/kernels.h"

namespace unpool {
namespace {

size_t coefficient_count(const FusedJob& job) {
  return size_t(job.samples) * kCoefficientRows * job.channels();
}

// On a GPU the coefficients follow the partial statistics in the workspace, aligned for vectors.
constexpr size_t kAlignment = 16;

float* device_coefficients(const FusedJob& job, const Device& device) {
  const uintptr_t end =
      uintptr_t(device.workspace) + cuda::statistics_workspace(job.samples, job.channels());
  return reinterpret_cast<float*>(ceil_div<uintptr_t>(end, kAlignment) * kAlignment);
}

// The pass that finds the coefficients. It also stores the intermediate tensor, if that is wanted.
FusedJob first_pass(FusedJob job, float* coefficients) {
  job.norm.result = coefficients;
  job.norm.affine = std::exchange(job.post, {});
  if (job.is_affine_before_norm()) job.norm.included = job.x.stage;
  if (job.residual_is_post) job.residual = {};
  job.y = std::exchange(job.intermediate, {});
  job.output_channels = job.channels();
  for (Border& border : job.border.axis) border = {border.last, 0, border.last + 1};
  job.merge_rows();
  return job;
}

FusedJob second_pass(FusedJob job, const float* coefficients) {
  const int channels = job.channels();
  const bool is_one_stage = job.intermediate.data || job.is_affine_before_norm();
  job.norm = {};
  job.post = {coefficients, nullptr, channels, kCoefficientRows * channels, job.post.activation};
  if (job.intermediate.data) {
    job.x = {std::exchange(job.intermediate, {}), {}, channels, 0};
    job.skip = {}, job.resample = kKeep;
    if (!job.residual_is_post) job.residual = {};
  }
  if (is_one_stage) job.x.stage = std::exchange(job.post, {}), job.residual_is_post = false;
  job.merge_rows();
  return job;
}

}  // namespace

size_t normalised_pass_workspace(const FusedJob& job) {
  return cuda::statistics_workspace(job.samples, job.channels()) + kAlignment +
         coefficient_count(job) * sizeof(float);
}

void run_normalised_pass(const FusedJob& job, const Device& device) {
  if constexpr (kHasCuda) {
    if (device.cuda && cuda::try_resident_norm(job, device)) return;
  }
  std::vector<float> on_host(device.cuda ? 0 : coefficient_count(job));
  float* coefficients = device.cuda ? device_coefficients(job, device) : on_host.data();
  for (const FusedJob& pass : {first_pass(job, coefficients), second_pass(job, coefficients)}) {
    UNPOOL_LAUNCH(device, fused_pass, pass)
  }
}

}  // namespace unpool
