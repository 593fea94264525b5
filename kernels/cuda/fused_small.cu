// The fused pass with a thread to each position and group of channels.
//
// A small job takes about as long as its slowest thread, so this kernel has no set-up to share and
// waits for memory only once. It also serves pictures, whose few channels have nothing to share.
#include "cuda/dependent_launch.cuh"
#include "cuda/fused_lanes.cuh"
#include "cuda/fused_places.cuh"
#include "cuda/stage.cuh"

namespace unpool::cuda {
namespace {

constexpr int kPictureLanes = 4, kPictureRepeats = 4;
// Past this, the main kernel's longer runs of loads are faster.
constexpr int kMostVectors = 5 * kResidentThreads / 2;

struct SmallParams {
  FusedPlan plan;
  Divisor groups, runs;  // The positions are cut into runs, and a thread takes one of each run.
  unsigned items;
};

template <class T, int V, bool kVectors, bool kPost>
__global__ __launch_bounds__(kThreads) void small_fused_kernel(
    const __grid_constant__ SmallParams p) {
  constexpr int kRepeats = kVectors ? 1 : kPictureRepeats;
  const FusedJob& job = p.plan.job;
  unsigned sample = blockIdx.x * kThreads + threadIdx.x;
  const bool exists = sample < p.items;
  const int number = kVectors ? p.groups.take(sample) : 0, first = p.runs.take(sample);
  const Group group = Group::of(p.plan, number, V);
  const View& view = group.part.view;
  const Stage& stage = group.part.stage;
  auto each_position = [&](auto body) {
#pragma unroll
    for (int r = 0; r < kRepeats; ++r)
      if (const int position = first + r * p.runs.value; r == 0 || position < p.plan.positions)
        body(r, position);
  };
  Place places[kRepeats];
  each_position([&](int r, int position) { places[r] = find_place<false>(p.plan, position); });
  wait_for_earlier_kernels();
  if (!exists) return;

  const bool has_residual = kVectors && job.residual.data;
  const bool adds_early = has_residual && !job.residual_is_post;
  const bool is_staged = stage.is_active() || adds_early;
  const T* source = static_cast<const T*>(view.data) + view.start(sample, group.channel);
  LoadedLanes<T, V, kVectors> loaded[kRepeats], residual;
  each_position([&](int r, int) {
    const int offset = group.is_x ? places[r].x : places[r].unpadded_position() * view.step[2];
    loaded[r].load(source + offset, view.lane_step(), group.used);
  });
  if (has_residual)
    residual.load(static_cast<const T*>(job.residual.data) +
                      job.residual.start(sample, group.output_channel) + places[0].residual,
                  1, job.residual.channels - group.output_channel);
  StageLanes<T, V> lanes{};
  if (kVectors && stage.coefficients) {
    lanes.load_vectors(stage, sample, group.channel);
  } else if (is_staged) {
#pragma unroll
    for (int i = 0; i < V; ++i)
      if (i < group.used) lanes.load_lane(i, kVectors ? Stage{} : stage, sample, i);
  }

  StageLanes<T, V> post;
  if constexpr (kPost) post.load(job.post, sample, group.output_channel, V);

  T* y = static_cast<T*>(job.y.data) + job.y.start(sample, group.output_channel);
  each_position([&](int r, int position) {
    float wide[V];
#pragma unroll
    for (int i = 0; i < V; ++i) wide[i] = loaded[r][i];
    if (is_staged)
      lanes.apply(wide, stage.activation, [&](int i) { return adds_early ? residual[i] : -0.0f; });
    if constexpr (kPost)
      post.apply(wide, job.post.activation,
                 [&](int i) { return has_residual && !adds_early ? residual[i] : -0.0f; });
#pragma unroll
    for (int i = 0; i < V; ++i) wide[i] = kVectors || i < group.used ? wide[i] : 0.0f;
    store_lanes<kVectors>(y + position * job.y.step[2], job.y.lane_step(), group.written,
                          narrowed<T>(wide));
  });
}

template <class T, int V, bool kVectors, bool kPost>
void launch_small(const FusedJob& job, const Device& device) {
  const int groups = ceil_div(job.output_channels, V), positions = volume(job.output_size());
  const int repeats =
      kVectors ? 1 : std::clamp(job.samples * positions / kResidentThreads, 1, kPictureRepeats);
  const int run = ceil_div(positions, repeats);
  const SmallParams p{FusedPlan(job, V, 1), groups, run, unsigned(job.samples * run * groups)};
  launch_dependent<SmallParams, small_fused_kernel<T, V, kVectors, kPost>>(
      p, device, ceil_div<unsigned>(p.items, kThreads), kThreads);
}

template <class T>
bool try_type(const FusedJob& job, const Device& device) {
  constexpr int V = kLanes<T>;
  const int64_t positions = int64_t{job.samples} * volume(job.output_size());
  const bool has_post = job.post.is_active() || (job.residual.data && job.residual_is_post);
  auto fits = [](const Part& part) {
    return part.channels % V == 0 && !part.stage.bias &&
           (!part.stage.coefficients || StageLanes<T, V>::has_vectors(part.stage));
  };
  if (loads_vectors(job, V) && stores_vectors(job, V) && fits(job.x) && fits(job.skip) &&
      job.output_channels == job.channels()) {
    if (positions * (job.output_channels / V) > kMostVectors) return false;
    (has_post ? launch_small<T, V, true, true> : launch_small<T, V, true, false>)(job, device);
    return true;
  }
  if (has_post || job.skip.channels || job.residual.data || job.output_channels > kPictureLanes ||
      positions > kMaxElements)
    return false;
  return launch_small<T, kPictureLanes, false, false>(job, device), true;
}

}  // namespace

bool try_small_fused_pass(const FusedJob& job, const Device& device) {
  if (job.intermediate.data || job.resample == kUnpool) return false;
  bool launched = false;
  with_stage_type(job.dtype, [&](auto type) { launched = try_type<decltype(type)>(job, device); });
  return launched;
}

}  // namespace unpool::cuda
