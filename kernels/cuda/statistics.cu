// The statistics of a norm, where they need nothing of the fused kernel; and merging partial ones.
#include "core/kernels.h"
#include "cuda/fused_lanes.cuh"
#include "cuda/stage.cuh"
#include "cuda/statistics.cuh"

namespace unpool::cuda {
namespace {

template <class T>
__device__ void write_result(const Norm& norm, int sample, int channel, int channels, double mean,
                             double variance) {
  if (norm.kind != Norm::kMeans) return norm.write(sample, channel, channels, mean, variance);
  static_cast<T*>(norm.result)[int64_t{sample} * channels + channel] = T(float(mean));
}

// The norm's weights are needed last, but asking for them early saves a wait for memory.
__device__ void prefetch_affine(const Norm& norm, int channel) {
  for (int row = 0; row < kCoefficientRows && norm.affine.coefficients; ++row)
    asm volatile("prefetch.global.L1 [%0];" ::"l"(norm.affine.coefficients +
                                                  row * norm.affine.row_step + channel));
}

struct MergeParams {
  Norm norm;
  const float2* partials;  // see merge_statistics
  Divisor chunks, groups;
  int channels, pooled_channels, positions, positions_per_chunk;
};

// A block to each group of each sample.
template <class T>
__global__ void merge_moments_kernel(const MergeParams p) {
  wait_for_earlier_kernels();
  unsigned sample = blockIdx.x;
  const int per_group = p.groups.divide(p.channels), first = p.groups.take(sample) * per_group;
  const int count = per_group / p.pooled_channels * p.chunks.value;
  const float2* partials = p.partials + int64_t{blockIdx.x} * count;
  const double pivot = partials[0].x;
  if (threadIdx.x < per_group) prefetch_affine(p.norm, first + threadIdx.x);
  double sum = 0, squares = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    unsigned channel = i;
    const double weight =
        double(p.pooled_channels) *
        min(p.positions_per_chunk, p.positions - p.chunks.take(channel) * p.positions_per_chunk);
    const float2 partial = partials[i];
    const double deviation = partial.x - pivot;
    sum += deviation * weight, squares += deviation * deviation * weight + partial.y;
  }
  auto sum_over_warp = [&] {
    for (int step = 16; step > 0; step /= 2)
      sum += __shfl_xor_sync(~0u, sum, step), squares += __shfl_xor_sync(~0u, squares, step);
  };
  sum_over_warp();
  if (blockDim.x > 32) {
    __shared__ double2 warps[32];
    const unsigned lane = threadIdx.x % 32;
    if (lane == 0) warps[threadIdx.x / 32] = {sum, squares};
    __syncthreads();
    const double2 mine = lane < blockDim.x / 32 ? warps[lane] : double2{};
    sum = mine.x, squares = mine.y;
    sum_over_warp();
  }
  const double share = 1 / (double(per_group) * p.positions), offset = sum * share;
  for (int c = threadIdx.x; c < per_group; c += blockDim.x)
    write_result<T>(p.norm, sample, first + c, p.channels, pivot + offset,
                    squares * share - offset * offset);
}

constexpr int kMaxThreads = 512, kMaxColumns = 32, kUnroll = 4;

// x is a matrix of 16-byte vectors for each sample. In channels-last layout a row is a position. In
// channels-first layout a column is a plane. A block takes a tile of columns, and a chunk of rows.
struct PlainParams {
  const void* x;
  Stage stage;
  Norm norm;
  float2* partials;  // null if a block has whole groups, and so writes the norm itself
  int64_t sample_step, column_step;
  int row_step, rows, rows_per_chunk, columns, channels;
  int tile_bits;        // A tile has 2 ** tile_bits columns.
  int pooled_channels;  // neighbours in one group, whose moments a block takes together
  bool planar;
  Divisor tiles, chunks;
};

struct Moments {
  double mean, variance;
};

// The moments of `count` equally large sets taken together.
__device__ Moments pooled(const Moments* sets, int count) {
  double sum = 0, squares = 0;
  for (int i = 0; i < count; ++i) {
    const double deviation = sets[i].mean - sets[0].mean;
    sum += deviation, squares += deviation * deviation + sets[i].variance;
  }
  const double share = 1.0 / count, offset = sum * share;
  return {sets[0].mean + offset, squares * share - offset * offset};
}

// With kActivates the stage is computed for each element. Otherwise it is at most a scale and a
// shift, which are applied to the moments instead.
template <class T, bool kActivates>
__global__ __launch_bounds__(kMaxThreads,
                             kActivates ? 1 : 2) void plain_statistics_kernel(const PlainParams p) {
  constexpr int V = kLanes<T>;
  using Loaded = LoadedLanes<T, V, true>;
  __shared__ float2 warp_sums[kMaxThreads / 32][V][kMaxColumns];
  __shared__ float pivots[kMaxColumns * V];
  __shared__ Moments moments[kMaxColumns * V];

  // Backwards, because the end of a convolution's output is still in the cache.
  unsigned sample = gridDim.x - 1 - blockIdx.x;
  const int tile = p.tiles.take(sample), chunk = p.chunks.take(sample);
  const int width = 1 << p.tile_bits, slot = threadIdx.x & (width - 1),
            step = blockDim.x >> p.tile_bits;
  const int first_row = chunk * p.rows_per_chunk, rows = min(p.rows_per_chunk, p.rows - first_row);
  const T* x = static_cast<const T*>(p.x) + sample * p.sample_step +
               min(tile * width + slot, p.columns - 1) * p.column_step + first_row * p.row_step;
  wait_for_earlier_kernels();

  // Sums are taken about the median of three values, so that neither a large mean nor an outlier
  // makes them cancel.
  Loaded loaded[kUnroll], probes[3];
  int row = threadIdx.x >> p.tile_bits;
  auto load = [&] {
#pragma unroll
    for (int u = 0; u < kUnroll; ++u)
      loaded[u].load(x + min(row + u * step, rows - 1) * p.row_step, 1, V);
  };
#pragma unroll
  for (int i = 0; i < 3; ++i) probes[i].load(x + (rows / 7 + rows / 3 * i) * p.row_step, 1, V);
  load();
  StageLanes<T, V> stage;
  if constexpr (kActivates) {
    const int first = min(tile * width + slot, p.columns - 1) * V;
    stage.load(p.stage, sample, first, min(p.channels - first, V));
  }
  auto widen = [&](auto& wide, const Loaded* from) {
#pragma unroll
    for (int i = 0; i < sizeof wide / sizeof(float); ++i) wide[i / V][i % V] = from[i / V][i % V];
    if constexpr (kActivates) stage.apply_to_each(wide, p.stage.activation);
  };
  float probed[3][V], pivot[V], sum[V] = {}, squares[V] = {};
  widen(probed, probes);
#pragma unroll
  for (int i = 0; i < V; ++i) pivot[i] = median(probed[0][i], probed[1][i], probed[2][i]);
#pragma unroll 1
  while (true) {
    float wide[kUnroll][V];
    widen(wide, loaded);
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (row + u * step >= rows) break;
#pragma unroll
      for (int i = 0; i < V; ++i) {
        const float deviation = wide[u][i] - pivot[i];
        sum[i] += deviation, squares[i] += deviation * deviation;
      }
    }
    if ((row += kUnroll * step) >= rows) break;
    load();
  }

#pragma unroll 1
  for (int distance = 16; distance >= width; distance /= 2) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      sum[i] += __shfl_xor_sync(~0u, sum[i], distance);
      squares[i] += __shfl_xor_sync(~0u, squares[i], distance);
    }
  }
#pragma unroll
  for (int i = 0; i < V; ++i) {
    if (threadIdx.x % 32 < width) warp_sums[threadIdx.x / 32][i][slot] = {sum[i], squares[i]};
    if (threadIdx.x < width) pivots[slot * V + i] = pivot[i];
  }
  __syncthreads();

  // From here a thread stands for one lane of the tile.
  const int lane = threadIdx.x, channel = p.planar ? tile : tile * width * V + lane;
  const bool exists = lane < width * V && channel < p.channels;
  if (exists) {
    const Stage late = kActivates ? Stage{} : p.stage;
    const double scale = late.coefficient(kScale, sample, channel, ReadAs<T>());
    const double shift = late.coefficient(kShift, sample, channel, ReadAs<T>());
    double total = 0, total_squares = 0;
#pragma unroll 4
    for (int warp = 0; warp < blockDim.x / 32; ++warp) {
      const float2 sums = warp_sums[warp][lane % V][lane / V];
      total += sums.x, total_squares += sums.y;
    }
    const double share = 1.0 / rows, offset = total * share;
    moments[lane] = {(pivots[lane] + offset) * scale + shift,
                     (total_squares * share - offset * offset) * scale * scale};
  }
  __syncthreads();
  if (!exists || (p.planar && lane > 0)) return;
  const int lanes = p.planar ? V : p.pooled_channels;
  if (p.partials && lane % lanes) return;
  const Moments result = lanes == 1 ? moments[lane] : pooled(moments + lane / lanes * lanes, lanes);
  if (!p.partials)
    return write_result<T>(p.norm, sample, channel, p.channels, result.mean, result.variance);
  const int64_t set = (int64_t{sample} * p.channels + channel) / p.pooled_channels;
  p.partials[set * p.chunks.value + chunk] = {float(result.mean),
                                              float(result.variance * rows * lanes)};
}

struct GateParams {
  const void* x;
  int64_t sample_step;
  Stage stage;
  Norm norm;
  Divisor channels;
  unsigned count;
};

// Planes of one position are their own means. A thread takes one, and waits for memory only once.
template <class T>
__global__ __launch_bounds__(kThreads) void gate_kernel(const GateParams p) {
  unsigned sample = blockIdx.x * kThreads + threadIdx.x;
  const bool exists = sample < p.count;
  const int channel = p.channels.take(sample);
  wait_for_earlier_kernels();
  if (!exists) return;
  float value[1] = {float(static_cast<const T*>(p.x)[sample * p.sample_step + channel])};
  StageLanes<T, 1> stage;
  stage.load_lane(0, p.stage, sample, channel);
  prefetch_affine(p.norm, channel);
  stage.apply(value, p.stage.activation, [](int) { return -0.0f; });
  write_result<T>(p.norm, sample, channel, p.channels.value, value[0], 0);
}

int bits_for(int count) { return count > 1 ? 32 - __builtin_clz(count - 1) : 0; }

// The tile with which one launch does it all, or -1. Each block must then have whole groups, and so
// few bytes that its threads load them all at about the same time.
int whole_group_tile_bits(const PlainParams& p, int samples, int lanes) {
  constexpr int kMostVectors = 2560, kEnoughBlocks = 128;
  const int per_group = p.channels / p.norm.groups;
  if (p.planar) return per_group == 1 && p.rows <= kMostVectors ? 0 : -1;
  if (per_group & (per_group - 1)) return -1;
  const int64_t columns = int64_t{samples} * p.columns;
  int bits = bits_for(ceil_div(per_group, lanes));
  // Wider tiles use more of each memory transaction.
  while (bits < 3 && (2 << bits) <= p.columns && columns >> (bits + 1) >= kEnoughBlocks) ++bits;
  return 1 << bits <= kMaxColumns && int64_t{p.rows} << bits <= kMostVectors ? bits : -1;
}

template <class T>
bool try_type(const FusedJob& job, const Device& device) {
  constexpr int V = kLanes<T>;
  const View& view = job.x.view;
  const int positions = volume(job.output_size());
  if (const int64_t count = int64_t{job.samples} * job.channels();
      positions == 1 && job.norm.kind != Norm::kNormalises && count <= INT_MAX) {
    const GateParams p{view.data, view.sample_step, job.x.stage,
                       job.norm,  job.channels(),   unsigned(count)};
    launch_dependent<GateParams, gate_kernel<T>>(p, device, ceil_div<unsigned>(count, kThreads),
                                                 kThreads);
    return true;
  }
  const bool planar = view.block == 1;
  const bool activates = job.x.stage.activation != kIdentity;
  if ((planar && activates) || !is_aligned(view.data) || (planar ? positions : view.channels) % V)
    return false;
  PlainParams p{view.data,
                job.x.stage,
                job.norm,
                nullptr,
                view.sample_step,
                planar ? view.block_step : V,
                planar ? V : view.channels};
  p.rows = p.rows_per_chunk = planar ? positions / V : positions;
  p.channels = job.channels();
  p.columns = planar ? p.channels : ceil_div(p.channels, V);
  p.planar = planar;
  p.tile_bits = whole_group_tile_bits(p, job.samples, V);
  if (p.tile_bits < 0) {
    p.partials = partial_statistics(device);
    p.tile_bits = planar ? 0 : std::min(bits_for(p.columns), 3);
  }
  p.pooled_channels = planar ? 1 : std::gcd(p.channels / p.norm.groups, V << p.tile_bits);
  p.tiles = ceil_div(p.columns, 1 << p.tile_bits);
  const int64_t tiles = int64_t{job.samples} * p.tiles.value;
  if (p.partials) {
    const int round = (kMaxThreads >> p.tile_bits) * kUnroll;
    // With its many registers, a multiprocessor holds only one block that activates.
    const int blocks = kStatisticsBlocks / (activates ? 4 : 1);
    const int chunks = int(std::max<int64_t>(blocks / tiles, 1));
    p.rows_per_chunk = std::min(ceil_div(ceil_div(p.rows, chunks), round) * round, p.rows);
  }
  p.chunks = ceil_div(p.rows, p.rows_per_chunk);
  if (tiles * p.chunks.value > INT_MAX) return false;
  const int64_t busy = ceil_div<int64_t>(int64_t{p.rows_per_chunk} << p.tile_bits, kUnroll);
  const int threads =
      std::max({32, V << p.tile_bits, 1 << bits_for(int(std::min<int64_t>(busy, kMaxThreads)))});
  const auto launch = activates ? launch_dependent<PlainParams, plain_statistics_kernel<T, true>>
                                : launch_dependent<PlainParams, plain_statistics_kernel<T, false>>;
  launch(p, device, unsigned(tiles * p.chunks.value), threads, 0, 0);
  if (p.partials)
    merge_statistics(job, p.rows_per_chunk * (planar ? V : 1), p.pooled_channels, device);
  return true;
}

}  // namespace

void merge_statistics(const FusedJob& job, int positions_per_chunk, int pooled_channels,
                      const Device& device) {
  const int positions = volume(job.output_size()),
            chunks = ceil_div(positions, positions_per_chunk);
  const MergeParams p{job.norm,       partial_statistics(device),
                      chunks,         job.norm.groups,
                      job.channels(), pooled_channels,
                      positions,      positions_per_chunk};
  const int64_t groups = int64_t{job.samples} * job.norm.groups;
  const int64_t partials = int64_t{job.channels()} / job.norm.groups / pooled_channels * chunks;
  require(groups <= INT_MAX, "the tensor is too large for one launch");
  // A thread adds up a few partial statistics, and writes the coefficients of one channel.
  const int64_t threads =
      std::max<int64_t>(ceil_div<int64_t>(partials, 4), job.channels() / job.norm.groups);
  const int64_t warps = std::min<int64_t>(ceil_div<int64_t>(threads, 32), 32);
  with_stage_type(job.dtype, [&](auto type) {
    launch_dependent<MergeParams, merge_moments_kernel<decltype(type)>>(p, device, unsigned(groups),
                                                                        unsigned(32 * warps));
  });
}

bool try_plain_statistics(const FusedJob& job, const Device& device) {
  if (job.resample != kKeep || job.skip.channels || job.residual.data || job.y.data ||
      job.post.is_active())
    return false;
  bool launched = false;
  with_stage_type(job.dtype, [&](auto type) { launched = try_type<decltype(type)>(job, device); });
  return launched;
}

}  // namespace unpool::cuda
