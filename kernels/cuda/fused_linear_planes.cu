// A linear resize whose output is channels first.
//
// A thread takes a vector of neighbouring columns in one plane, and walks down a band of its rows.
// It keeps the two input rows that it is between, already resized along the row, so an upsample
// loads each of them only once.
#include "cuda/dependent_launch.cuh"
#include "cuda/fused_lanes.cuh"
#include "cuda/fused_plan.cuh"
#include "cuda/stage.cuh"

namespace unpool::cuda {
namespace {

constexpr int kLinearThreads = 128, kMostRows = 32;
// With a channels-last input, a warp takes this many vectors of several channels, so that both its
// loads and its stores are close together.
constexpr int kNearVectors = 4;

struct LinearParams {
  FusedJob job;
  // The axes of the threads, with the fastest first.
  Divisor near_vectors, near_channels, far_vectors, bands, depth, far_channels;
  int rows_per_band;
  unsigned threads, element_bytes;
};

// The two elements of x between which an output lies along one axis.
struct Between {
  unsigned first, second;  // offsets
  float weight;            // of the second

  Between() = default;
  __device__ Between(const FusedJob& job, int axis, int position) {
    const LinearTaps taps = job.linear[axis].taps(position);
    first = taps.first * job.x.view.step[axis], second = taps.second * job.x.view.step[axis];
    weight = taps.shared_weight();
  }
};

template <class T>
__global__ __launch_bounds__(kLinearThreads, sizeof(T) == 2 ? 4 : 5) void linear_planes_kernel(
    const __grid_constant__ LinearParams p) {
  constexpr int V = kLanes<T>;
  const FusedJob& job = p.job;
  unsigned sample = blockIdx.x * kLinearThreads + threadIdx.x;
  if (sample >= p.threads) return;
  int column = p.near_vectors.take(sample) * V, channel = p.near_channels.take(sample);
  column += p.far_vectors.take(sample) * p.near_vectors.value * V;
  const int first_row = p.bands.take(sample) * p.rows_per_band, slab = p.depth.take(sample);
  channel += p.far_channels.take(sample);
  const int width = job.border[2].out, output_channel = job.x.first + channel;
  if (column >= width) return;
  const int end_row = min(first_row + p.rows_per_band, job.border[1].out);
  const Between deep(job, 0, slab);
  const int layers = job.linear[0].is_copy() ? 1 : 2;
  Between across[V];  // Columns past the end of the row repeat its last.
#pragma unroll
  for (int k = 0; k < V; ++k) across[k] = {job, 2, min(column + k, width - 1)};
  const T* const x =
      computed_once(static_cast<const T*>(job.x.view.data) + job.x.view.start(sample, channel));
  T* y = static_cast<T*>(job.y.data) + sample * job.y.sample_step +
         output_channel * job.y.block_step + job.y.offset({{slab, first_row, column}});
  wait_for_earlier_kernels();

  StageLanes<T, 1> stage, post;
  stage.load_lane(0, job.x.stage, sample, channel);
  post.load_lane(0, job.post, sample, output_channel);
  float upper[V], lower[V] = {};
  auto move_down_to = [&](unsigned row_offset) {
#pragma unroll
    for (int k = 0; k < V; ++k) upper[k] = lower[k], lower[k] = -0.0f;
#pragma unroll 1
    for (int layer = 0; layer < layers; ++layer) {
      const T* row = x + (row_offset + (layer ? deep.second : deep.first));
      float wide[2 * V][1];
#pragma unroll
      for (int k = 0; k < V; ++k) {
        wide[2 * k][0] = float(__ldg(offset_by(row, across[k].first, p.element_bytes)));
        wide[2 * k + 1][0] = float(__ldg(offset_by(row, across[k].second, p.element_bytes)));
      }
      stage.apply_to_each(wide, job.x.stage.activation);
      const float share = layers == 1 ? 1 : layer ? deep.weight : 1 - deep.weight;
#pragma unroll
      for (int k = 0; k < V; ++k) {
        const float sum =
            fmaf(across[k].weight, wide[2 * k + 1][0], (1 - across[k].weight) * wide[2 * k][0]);
        lower[k] = fmaf(share, sum, lower[k]);
      }
    }
  };

  unsigned upper_at = ~0u, lower_at = ~0u;
#pragma unroll 1
  for (int row = first_row; row < end_row; ++row, y += width) {
    const Between down(job, 1, row);
    if (down.first != upper_at) {
      // The next step down would wait for memory too.
      prefetch(x + (min(2 * down.second - down.first + job.x.view.step[1],
                        job.linear[1].last * job.x.view.step[1]) +
                    deep.first + across[0].first));
#pragma unroll 1
      for (int tap = down.first == lower_at; tap < 2; ++tap)
        move_down_to(tap ? down.second : down.first);
      upper_at = down.first, lower_at = down.second;
    }
    float wide[V][1], results[V];
#pragma unroll
    for (int k = 0; k < V; ++k)
      wide[k][0] = fmaf(down.weight, lower[k], (1 - down.weight) * upper[k]);
    if (job.post.is_active()) post.apply_to_each(wide, job.post.activation);
#pragma unroll
    for (int k = 0; k < V; ++k) results[k] = wide[k][0];
    store_lanes<false>(y, 1, min(width - column, V), narrowed<T>(results));
  }
}

}  // namespace

void resize_planes(const FusedJob& job, const Device& device) {
  with_stage_type(job.dtype, [&](auto type) {
    using T = decltype(type);
    const Axes<int> size = job.output_size();
    const int vectors = ceil_div(size[2], kLanes<T>);
    const bool is_planar = job.x.view.block == 1;
    const int near = is_planar ? vectors : std::min(vectors, kNearVectors);
    const int far = ceil_div(vectors, near), near_channels = is_planar ? 1 : job.x.channels;
    const int64_t columns = int64_t{job.samples} * job.x.channels * size[0] * near * far;
    // A thread should serve several rows, as long as the GPU stays full.
    const int rows =
        int(std::clamp<int64_t>(columns * size[1] / (kResidentThreads / 2), 1, kMostRows));
    const int bands = ceil_div(size[1], rows);
    require(columns * bands <= INT_MAX, "the tensor is too large for one launch");
    const LinearParams p{job,
                         near,
                         near_channels,
                         far,
                         bands,
                         size[0],
                         job.x.channels / near_channels,
                         rows,
                         unsigned(columns * bands),
                         sizeof(T)};
    launch_dependent<LinearParams, linear_planes_kernel<T>>(
        p, device, ceil_div<unsigned>(p.threads, kLinearThreads), kLinearThreads);
  });
}

}  // namespace unpool::cuda
