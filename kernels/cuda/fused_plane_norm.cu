// An instance norm of small channels-first planes, in one launch that reads x once.
//
// A block takes one plane at a time. Its threads hold the plane in their registers while they find
// the mean and the variance. The result passes through shared memory, from where the pad copies it.
#include "cuda/dependent_launch.cuh"
#include "cuda/fused_lanes.cuh"
#include "cuda/fused_places.cuh"
#include "cuda/stage.cuh"

namespace unpool::cuda {
namespace {

constexpr int kWarp = 32, kHeld = 16;  // The second is the elements of one thread.
constexpr int kMostThreads = 512, kMostSharedBytes = 47 << 10;

struct PlaneNormParams {
  FusedPlan plan;
  int vectors;  // of one plane of x
  unsigned planes;
  Divisor channels, width, height;
};

// Gives every thread the sum over the block. Two calls in a row must use different scratch arrays.
__device__ float sum_in_block(float value, float (&scratch)[kWarp]) {
  auto sum_in_warp = [&] {
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2)
      value += __shfl_xor_sync(~0u, value, distance);
  };
  const int lane = threadIdx.x % kWarp;
  sum_in_warp();
  if (lane == 0) scratch[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = lane * kWarp < blockDim.x ? scratch[lane] : 0.0f;
  sum_in_warp();
  return value;
}

template <class T>
__global__ __launch_bounds__(kMostThreads,
                             2) void plane_norm_kernel(const __grid_constant__ PlaneNormParams p) {
  constexpr int V = kLanes<T>, U = kHeld / V;
  extern __shared__ uint4 memory[];  // the plane, and then where each output is found in it
  __shared__ float scratch[2][kWarp];
  T* const results = reinterpret_cast<T*>(memory);
  uint16_t* const sources = reinterpret_cast<uint16_t*>(memory + p.vectors);
  const FusedJob& job = p.plan.job;
#pragma unroll 1
  for (int i = threadIdx.x; i < p.plan.positions; i += blockDim.x)
    sources[i] = find_place<false>(p.plan, i).unpadded_position();

  // A thread past the end of the plane loads its last vector, to no effect.
  int firsts[U], residual_firsts[U];
  auto exists = [&](int u) { return threadIdx.x + u * blockDim.x < p.vectors; };
#pragma unroll
  for (int u = 0; u < U; ++u) {
    unsigned slab = firsts[u] = min(threadIdx.x + u * blockDim.x, p.vectors - 1) * V;
    const int column = p.width.take(slab), row = p.height.take(slab);
    residual_firsts[u] = job.residual.offset({{int(slab), row, column}});
  }
  const float share = 1.0f / (p.vectors * V);
  wait_for_earlier_kernels();

#pragma unroll 1
  for (unsigned plane = blockIdx.x; plane < p.planes; plane += gridDim.x) {
    unsigned sample = p.planes - 1 - plane;  // The end of x is still in the cache.
    const int channel = p.channels.take(sample);
    auto start_of = [&](const View& view) {
      return static_cast<T*>(view.data) + sample * view.sample_step + channel * view.block_step;
    };
    const bool has_residual = channel < job.residual.channels;
    LoadedLanes<T, V, true> loaded[U], added[U];
#pragma unroll
    for (int u = 0; u < U; ++u) {
      loaded[u].load(start_of(job.x.view) + firsts[u], 1, V);
      if (!has_residual) continue;
      const T* residual = start_of(job.residual) + residual_firsts[u];
      if (is_aligned(residual)) {
        added[u].load(residual, 1, V);
      } else {
        Vector<T, V> each;
#pragma unroll
        for (int k = 0; k < V; ++k) each[k] = __ldg(residual + k);
        added[u] = added[u].of(each);
      }
    }
    StageLanes<T, 1> before, after;
    before.load_lane(0, job.x.stage, sample, channel);
    after.load_lane(0, job.post, sample, channel);

    float wide[U][V], sum = 0, squares = 0;
    auto for_each = [&](auto body) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) body(wide[i / V][i % V], i / V, i % V);
    };
    auto add_residual = [&] { for_each([&](float& x, int u, int k) { x += added[u][k]; }); };
    for_each([&](float& x, int u, int k) {
      x = fmaf(loaded[u][k], before.rows[kScale][0], before.rows[kShift][0]);
    });
    if (has_residual && !job.residual_is_post) add_residual();
    for_each([&](float x, int u, int) { sum += exists(u) ? x : 0.0f; });
    const float mean = sum_in_block(sum, scratch[0]) * share;
    for_each([&](float& x, int u, int) { x -= mean, squares += exists(u) ? x * x : 0.0f; });
    const float variance = sum_in_block(squares, scratch[1]) * share;
    const float scale = after.rows[kScale][0] * rsqrtf(variance + job.norm.epsilon);
    for_each([&](float& x, int, int) { x = fmaf(x, scale, after.rows[kShift][0]); });
    if (has_residual && job.residual_is_post) add_residual();
    with_activation(job.post.activation, [&](auto tag) {
      for_each(
          [&](float& x, int, int) { x = activate<tag.kValue, V == 8>(x, after.rows[kSlope][0]); });
    });
#pragma unroll
    for (int u = 0; u < U; ++u)
      if (exists(u)) store_vector(results + firsts[u], narrowed<T>(wide[u]));
    __syncthreads();

    T* const y = start_of(job.y);
#pragma unroll 6
    for (int i = threadIdx.x; i < p.plan.positions; i += blockDim.x) y[i] = results[sources[i]];
  }
}

template <class T>
bool try_type(const FusedJob& job, const Device& device) {
  constexpr int V = kLanes<T>;
  const Axes<int> size = job.unpadded_size();
  const int count = volume(size), threads = ceil_div(count, kHeld * kWarp) * kWarp;
  const int64_t planes = int64_t{job.samples} * job.channels();
  // A vector of a residual that has a border of its own must lie in one row.
  const bool has_gaps = job.residual.data && job.residual.block_step != count;
  if ((has_gaps ? size[2] : count) % V || !is_aligned(job.x.view.data) ||
      job.x.view.block_step != count || threads > kMostThreads || planes > INT_MAX)
    return false;
  const size_t bytes = count * sizeof(T) + volume(job.output_size()) * sizeof(uint16_t);
  if (bytes > kMostSharedBytes) return false;
  const PlaneNormParams p{FusedPlan(job, V, 1), count / V, unsigned(planes),
                          job.channels(),       size[2],   size[1]};
  // A block's table of sources should serve several planes, as long as the GPU stays full.
  const int64_t repeats = ceil_div<int64_t>(planes * threads, kResidentThreads / 2);
  launch_dependent<PlaneNormParams, plane_norm_kernel<T>>(
      p, device, unsigned(ceil_div(planes, repeats)), threads, bytes);
  return true;
}

}  // namespace

bool try_plane_norm(const FusedJob& job, const Device& device) {
  if (job.x.view.block != 1 || job.y.block != 1 || job.resample != kKeep || job.skip.channels ||
      job.x.stage.activation != kIdentity || job.intermediate.data ||
      job.output_channels > job.channels() || job.norm.groups != job.channels())
    return false;
  bool launched = false;
  with_stage_type(job.dtype, [&](auto type) { launched = try_type<decltype(type)>(job, device); });
  return launched;
}

}  // namespace unpool::cuda
