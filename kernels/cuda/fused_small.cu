// The fused pass with a thread to each position and group of channels, for jobs with one stage.
//
// A small job takes about as long as its slowest thread, so this kernel has no set-up to share and
// waits for memory only once. It also serves pictures, whose few channels have nothing to share.
#include "cuda/dependent_launch.cuh"
#include "cuda/fused_lanes.cuh"
#include "cuda/fused_places.cuh"
#include "cuda/stage.cuh"

namespace unpool::cuda {
namespace {

constexpr int kPictureLanes = 4;
// Past this, the main kernel's longer runs of loads are faster.
constexpr int kMostVectors = 5 * kResidentThreads / 2;

struct SmallParams {
  FusedPlan plan;
  Divisor groups, positions;
  unsigned items;
};

template <class T, int V, bool kVectors>
__global__ __launch_bounds__(kThreads) void small_fused_kernel(
    const __grid_constant__ SmallParams p) {
  const FusedJob& job = p.plan.job;
  unsigned sample = blockIdx.x * kThreads + threadIdx.x;
  const bool exists = sample < p.items;
  const int number = kVectors ? p.groups.take(sample) : 0, position = p.positions.take(sample);
  const Group group = Group::of(p.plan, number, V);
  const Place place = find_place<false>(p.plan, position);
  const View& view = group.part.view;
  const Stage& stage = group.part.stage;
  const int offset = group.is_x ? place.x : place.unpadded_position() * view.step[2];
  wait_for_earlier_kernels();
  if (!exists) return;

  LoadedLanes<T, V, kVectors> loaded, residual;
  loaded.load(static_cast<const T*>(view.data) + view.start(sample, group.channel) + offset,
              view.lane_step(), group.used);
  if (job.residual.data)
    residual.load(static_cast<const T*>(job.residual.data) +
                      job.residual.start(sample, group.output_channel) + place.residual,
                  job.residual.lane_step(),
                  min(job.residual.channels - group.output_channel, group.used));
  StageLanes<T, V> lanes{};
  if (kVectors && stage.coefficients) {
    lanes.load_vectors(stage, sample, group.channel);
  } else if (stage.is_active() || job.residual.data) {
#pragma unroll
    for (int i = 0; i < V; ++i)
      if (i < group.used) lanes.load_lane(i, kVectors ? Stage{} : stage, sample, i);
  }

  float wide[V];
#pragma unroll
  for (int i = 0; i < V; ++i) wide[i] = loaded[i];
  if (stage.is_active() || job.residual.data)
    lanes.apply(wide, stage.activation,
                [&](int i) { return job.residual.data ? residual[i] : -0.0f; });
#pragma unroll
  for (int i = 0; i < V; ++i) wide[i] = kVectors || i < group.used ? wide[i] : 0.0f;
  T* y = static_cast<T*>(job.y.data) + job.y.start(sample, group.output_channel);
  store_lanes<kVectors>(y + position * job.y.step[2], job.y.lane_step(), group.written,
                        narrowed<T>(wide));
}

template <class T, int V, bool kVectors>
void launch_small(const FusedJob& job, const Device& device) {
  const int groups = ceil_div(job.output_channels, V), positions = volume(job.output_size());
  const SmallParams p{FusedPlan(job, V, 1), groups, positions,
                      unsigned(job.samples * positions * groups)};
  launch_dependent<SmallParams, small_fused_kernel<T, V, kVectors>>(
      p, device, ceil_div<unsigned>(p.items, kThreads), kThreads);
}

template <class T>
bool try_type(const FusedJob& job, const Device& device) {
  constexpr int V = kLanes<T>;
  const int64_t positions = int64_t{job.samples} * volume(job.output_size());
  auto fits = [](const Part& part) {
    return part.channels % V == 0 && !part.stage.bias &&
           (!part.stage.coefficients || StageLanes<T, V>::has_vectors(part.stage));
  };
  if (loads_vectors(job, V) && stores_vectors(job, V) && fits(job.x) && fits(job.skip) &&
      job.output_channels == job.channels()) {
    if (positions * (job.output_channels / V) > kMostVectors) return false;
    return launch_small<T, V, true>(job, device), true;
  }
  if (job.skip.channels || job.output_channels > kPictureLanes || positions > kMaxElements)
    return false;
  return launch_small<T, kPictureLanes, false>(job, device), true;
}

}  // namespace

bool try_small_fused_pass(const FusedJob& job, const Device& device) {
  const bool has_post = job.post.is_active() || (job.residual.data && job.residual_is_post);
  if (has_post || job.intermediate.data || job.resample == kUnpool) return false;
  bool launched = false;
  with_stage_type(job.dtype, [&](auto type) { launched = try_type<decltype(type)>(job, device); });
  return launched;
}

}  // namespace unpool::cuda
