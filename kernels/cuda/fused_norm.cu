// A normalised pass (see core/normalised_pass.h) in one launch that reads x once.
//
// A block holds a tile of the channels, at a chunk of the output's positions, in shared memory. The
// blocks of one tile are a cluster. They send each other their sums, and then each normalises what
// it holds. A small job lasts as long as one thread's instructions do, so those are kept few.
#include <cuda_pipeline.h>

#include <array>
#include <utility>

#include "core/kernels.h"
#include "cuda/cluster.cuh"
#include "cuda/fused_lanes.cuh"
#include "cuda/fused_places.cuh"
#include "cuda/statistics.cuh"

namespace unpool::cuda {
namespace {

constexpr int kNormThreads = 384, kBlocksPerMultiprocessor = 2;
constexpr int kMaxTileBits = 3;
// Sums are taken about the median of three values, so that neither a large mean nor an outlier
// makes them cancel.
constexpr int kProbes = 3;
// These leave few multiprocessors over, in groups of 16 or 18.
constexpr std::array kClusterSizes{1, 2, 3, 4, 6, 8, 12, 16};
constexpr int kWarp = 32;

// Where a block's arrays begin in its dynamic shared memory, after the vectors that it holds.
struct SharedLayout {
  int warp_sums;  // [warp, lane, sum or squares]
  int peer_sums;  // [block of the cluster, lane, sum or squares]
  // For each position and then each probe: its offsets in x, the residual and the intermediate
  // tensor. The offset in x is even, and has 1 added for a copy in the pad.
  int sources, residuals, kept;
  int bytes;
};

struct ResidentParams {
  FusedPlan plan;
  SharedLayout layout;
  int positions_per_chunk;
  int tile_bits;  // A tile has 2 ** tile_bits vectors.
  int group_size;
  float position_share;  // one over the positions of a channel, without the pad
  Divisor chunks, tiles;
};

// Sums values[i] over the threads of a warp that lie a multiple of `stride` apart, into `totals`.
// At each step a thread keeps half of its values, and hands the other half over.
template <int N, int kDistance = 16>
__device__ void sum_in_warp(const float (&values)[N], int stride, float* totals) {
  if constexpr (N > 1 && kDistance > 0) {
    if (kDistance >= stride) {
      const bool is_upper = threadIdx.x & kDistance;
      float kept[N / 2];
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        const float given = is_upper ? values[i] : values[N / 2 + i];
        kept[i] =
            (is_upper ? values[N / 2 + i] : values[i]) + __shfl_xor_sync(~0u, given, kDistance);
      }
      return sum_in_warp<N / 2, kDistance / 2>(kept, stride, totals + is_upper * (N / 2));
    }
  }
  if constexpr (N == 1) {
    float total = values[0];
#pragma unroll
    for (int distance = kDistance; distance > 0; distance /= 2)
      if (distance >= stride) total += __shfl_xor_sync(~0u, total, distance);
    if ((threadIdx.x & (2 * kDistance - 1)) < stride) *totals = total;
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) totals[i] = values[i];
  }
}

// With kStores the first stage is computed and stored. Otherwise it is at most a scale and a shift,
// which are applied to the moments and the coefficients instead.
template <class T, bool kStores>
__global__ __launch_bounds__(kNormThreads, kBlocksPerMultiprocessor) void resident_norm_kernel(
    const __grid_constant__ ResidentParams p) {
#if __CUDA_ARCH__ >= 900
  constexpr int V = kLanes<T>, kMaxTileLanes = V << kMaxTileBits;
  constexpr int kLoadsAhead = 8, kResidualsAhead = 4;
  using Loaded = LoadedLanes<T, V, true>;
  extern __shared__ uint4 vectors[];  // [position, vector of the tile]
  __shared__ __align__(16) float rows[kCoefficientRows][kMaxTileLanes], pivots[kMaxTileLanes];
  __shared__ Mailbox mailbox;
  auto floats = [&](int at) {
    return reinterpret_cast<float*>(reinterpret_cast<char*>(vectors) + at);
  };
  float* const warp_sums = floats(p.layout.warp_sums);
  float* const peer_sums = floats(p.layout.peer_sums);
  auto table = [&](int at) { return reinterpret_cast<unsigned*>(floats(at)); };
  unsigned *const sources = table(p.layout.sources), *const residuals = table(p.layout.residuals);

  const FusedJob& job = p.plan.job;
  const int width = 1 << p.tile_bits, lanes = width * V, peers = p.chunks.value;
  const int slot = threadIdx.x & (width - 1), rank = threadIdx.x >> p.tile_bits;
  const int step = computed_once(kNormThreads >> p.tile_bits);
  unsigned sample = blockIdx.x;
  const int chunk = p.chunks.take(sample), first_channel = p.tiles.take(sample) * lanes;
  sample = job.samples - 1 - sample;  // The end of a convolution's output is still in the cache.
  const int begin = chunk * p.positions_per_chunk, channel = first_channel + slot * V;
  const int count = min(p.positions_per_chunk, p.plan.positions - begin);
  mailbox.open(peers * 2 * lanes * sizeof(float));

#pragma unroll 1
  for (int i = threadIdx.x; i < count + kProbes; i += kNormThreads) {
    const int probe = p.plan.positions / 7 + p.plan.positions / 3 * (i - count);
    const Place place = find_place<false>(p.plan, i < count ? begin + i : probe);
    sources[i] = place.x + (place.position < 0);
    if (job.residual.data) residuals[i] = place.residual;
    if (kStores) table(p.layout.kept)[i] = place.unpadded_position() * job.intermediate.step[2];
  }
  auto start_of = [&](const View& view) {
    return computed_once(static_cast<T*>(view.data) + sample * view.sample_step + channel);
  };
  const T *const x = start_of(job.x.view), *const residual = start_of(job.residual);
  T* const intermediate = kStores ? start_of(job.intermediate) : nullptr;
  const bool has_residual = channel < job.residual.channels;
  const bool adds_early = kStores && has_residual && !job.residual_is_post;
  const bool adds_late = has_residual && job.residual_is_post;
  // A thread reads back only the vectors that it loaded itself, which lie kNormThreads apart.
  uint4* const first_held = vectors + threadIdx.x;
  auto start_loading = [&](int i, uint4* to) {
    if (i < count) {
      __pipeline_memcpy_async(to, x + (sources[i] & ~1u), sizeof(uint4));
      if (adds_early) prefetch(residual + residuals[i]);
    }
    __pipeline_commit();
  };
  auto load_residual = [&](int i, bool exists) {
    Loaded loaded;
    if (exists) loaded.load(residual + residuals[i], 1, V);
    return loaded;
  };
  __syncthreads();
  wait_for_earlier_kernels();

  Loaded probes[kProbes], added[kResidualsAhead];
#pragma unroll
  for (int k = 0; k < kProbes; ++k) {
    probes[k].load(x + (sources[count + k] & ~1u), 1, V);
    added[k] = load_residual(count + k, adds_early);
  }
#pragma unroll
  for (int k = 0; k < kLoadsAhead; ++k)
    start_loading(rank + k * step, first_held + k * kNormThreads);
  // One thread for each lane of the tile will make its coefficients.
  const int lane = threadIdx.x & (lanes - 1);
  auto given = [&](const Stage& stage, int row, int at) {
    return stage.coefficient(row, sample, at, [](const void*, int) { return 0.0f; });
  };
  float before[2] = {}, after[kCoefficientRows] = {};
  if (threadIdx.x < max(lanes, kWarp)) {
#pragma unroll
    for (int row = 0; row < kCoefficientRows; ++row) {
      after[row] = given(job.post, row, first_channel + lane);
      if (row < 2)
        before[row] = kStores ? row == kScale : given(job.x.stage, row, first_channel + lane);
    }
  }

  float scale[V], shift[V];
  if constexpr (kStores) {
#pragma unroll
    for (int k = 0; k < V; ++k) {
      scale[k] = given(job.x.stage, kScale, channel + k);
      shift[k] = given(job.x.stage, kShift, channel + k);
    }
  }
  auto staged = [&](const Loaded& loaded, const Loaded& addend) {
    if constexpr (!kStores) {
      return loaded;
    } else {
      float wide[V];
#pragma unroll
      for (int k = 0; k < V; ++k)
        wide[k] = fmaf(loaded[k], scale[k], shift[k]) + (adds_early ? addend[k] : -0.0f);
      return Loaded::of(narrowed<T>(wide));
    }
  };
  float pivot[V], sums[2 * V] = {};
#pragma unroll
  for (int k = 0; k < kProbes; ++k) probes[k] = staged(probes[k], added[k]);
#pragma unroll
  for (int k = 0; k < V; ++k) pivot[k] = median(probes[0][k], probes[1][k], probes[2][k]);

  // Each vector is summed as it arrives.
  added[0] = load_residual(rank, adds_early && rank < count);
  uint4* held = first_held;
#pragma unroll 1
  for (int i = rank; i < count; i += step, held += kNormThreads) {
    start_loading(i + kLoadsAhead * step, held + kLoadsAhead * kNormThreads);
    __pipeline_wait_prior(kLoadsAhead);
    const Loaded loaded = staged(Loaded::of(*held), added[0]);
    if constexpr (kStores) {
      added[0] = load_residual(i + step, adds_early && i + step < count);
      *held = loaded.as_word();
    }
    if (sources[i] & 1) continue;
    if (kStores)
      *reinterpret_cast<uint4*>(intermediate + table(p.layout.kept)[i]) = loaded.as_word();
#pragma unroll
    for (int k = 0; k < V; ++k) {
      const float deviation = loaded[k] - pivot[k];
      sums[2 * k] += deviation, sums[2 * k + 1] += deviation * deviation;
    }
  }

  // Memory would be idle while the sums are exchanged, so the residual is fetched now.
  auto load_residuals = [&](int first) {
#pragma unroll
    for (int u = 0; u < kResidualsAhead; ++u)
      added[u] = load_residual(first + u * step, first + u * step < count);
  };
  if (adds_late) {
    load_residuals(rank);
#pragma unroll 1
    for (int i = rank + kResidualsAhead * step; i < count; i += step)
      prefetch(residual + residuals[i]);
  }
  sum_in_warp(sums, width, warp_sums + (threadIdx.x / kWarp * lanes + slot * V) * 2);
  if (rank == 0) {
#pragma unroll
    for (int k = 0; k < V; ++k) pivots[slot * V + k] = pivot[k];
  }
  __syncthreads();

  // The first warps add up the block's sums, then the cluster's, and make the coefficients.
  Mailbox::wait_until_all_are_open();
  if (threadIdx.x < max(lanes, kWarp)) {
    auto total_of = [&](const float* all, int parts) {
      float2 total{};
#pragma unroll 4
      for (int part = 0; part < parts; ++part) {
        const float2 each = reinterpret_cast<const float2*>(all)[part * lanes + lane];
        total.x += each.x, total.y += each.y;
      }
      return total;
    };
    float2 total = total_of(warp_sums, kNormThreads / kWarp);
    if (peers > 1) {
#pragma unroll 2
      for (int peer = threadIdx.x / V >> p.tile_bits; peer < peers;
           peer += max(kWarp / V >> p.tile_bits, 1))
        mailbox.send(peer, peer_sums + (chunk * lanes + lane) * 2, total);
      mailbox.wait();
      total = total_of(peer_sums, peers);
    }
    const float offset = total.x * p.position_share;
    float mean = fmaf(pivots[lane] + offset, before[kScale], before[kShift]);
    float variance =
        (total.y * p.position_share - offset * offset) * before[kScale] * before[kScale];
    // Neighbouring lanes that are one group merge in pairs.
#pragma unroll 1
    for (int distance = 1; distance < p.group_size; distance *= 2) {
      const float other = __shfl_xor_sync(~0u, mean, distance), half = 0.5f * (other - mean);
      variance = fmaf(half, half, 0.5f * (variance + __shfl_xor_sync(~0u, variance, distance)));
      mean = 0.5f * (mean + other);
    }
    const float factor = after[kScale] * rsqrtf((variance < 0 ? 0 : variance) + job.norm.epsilon);
    if (threadIdx.x < lanes) {
      rows[kScale][lane] = factor * before[kScale];
      rows[kShift][lane] = fmaf(before[kShift] - mean, factor, after[kShift]);
      rows[kSlope][lane] = after[kSlope];
    }
  }
  __syncthreads();

  const auto scales = shared_vector<V>(&rows[kScale][slot * V]);
  const auto shifts = shared_vector<V>(&rows[kShift][slot * V]);
  const auto slopes = shared_vector<V>(&rows[kSlope][slot * V]);
  T* y = start_of(job.y) + (begin + rank) * job.y.step[2];
  const int y_step = computed_once(step * job.y.step[2]);
  held = first_held;
  auto apply = [&](auto tag) {
#pragma unroll 1
    for (int i = rank, turn = 1; i < count; i += step, ++turn, held += kNormThreads, y += y_step) {
      const Loaded loaded = Loaded::of(*held);
      float wide[V];
#pragma unroll
      for (int k = 0; k < V; ++k) wide[k] = fmaf(loaded[k], scales[k], shifts[k]);
      if (adds_late) {
#pragma unroll
        for (int k = 0; k < V; ++k) wide[k] += added[0][k];
#pragma unroll
        for (int u = 1; u < kResidualsAhead; ++u) added[u - 1] = added[u];
        if (turn % kResidualsAhead == 0) load_residuals(i + step);
      }
#pragma unroll
      for (int k = 0; k < V; ++k) wide[k] = activate<tag.kValue, V == 8>(wide[k], slopes[k]);
      store_vector(y, narrowed<T>(wide));
    }
  };
  job.post.activation == kIdentity ? apply(ActivationTag<kIdentity>())
                                   : with_activation(job.post.activation, apply);
#endif
}

// What the current GPU has for the kernel.
struct Limits {
  int multiprocessors, shared_bytes, cluster_blocks;
};

template <auto kKernel>
void allow_large_launches(int shared_bytes) {
  check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
}

template <auto kKernel>
Limits current_limits() {
  constexpr int kOtherSharedBytes = 3 << 10;  // the kernel's fixed arrays, and the driver's
  thread_local int known_device = -1;
  thread_local Limits limits;
  const int device = current_device();
  if (device == known_device) return limits;
  auto attribute = [&](cudaDeviceAttr which) {
    int value;
    check(cudaDeviceGetAttribute(&value, which, device));
    return value;
  };
  limits = {attribute(cudaDevAttrMultiProcessorCount),
            attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / kBlocksPerMultiprocessor -
                kOtherSharedBytes,
            0};
  if (has_hopper_code<kKernel>() && attribute(cudaDevAttrClusterLaunch)) {
    allow_large_launches<kKernel>(limits.shared_bytes);
    const cudaLaunchConfig_t config{kClusterSizes.back(), kNormThreads,
                                    size_t(limits.shared_bytes)};
    check(cudaOccupancyMaxPotentialClusterSize(&limits.cluster_blocks, kKernel, &config));
  }
  known_device = device;
  return limits;
}

// Cuts the job into tiles of 2 ** bits vectors, and each into about this many chunks.
void cut(ResidentParams& p, int vector_lanes, int bits, int chunks) {
  const FusedJob& job = p.plan.job;
  const int lanes = vector_lanes << bits;
  p.tile_bits = bits, p.tiles = job.channels() / lanes;
  p.positions_per_chunk = ceil_div(p.plan.positions, chunks);
  p.chunks = ceil_div(p.plan.positions, p.positions_per_chunk);
  int bytes = p.positions_per_chunk * sizeof(uint4) << bits;
  auto take = [&](int words) { return std::exchange(bytes, bytes + 4 * words); };
  const int table = p.positions_per_chunk + kProbes;
  p.layout.warp_sums = take(kNormThreads / kWarp * 2 * lanes);
  p.layout.peer_sums = take(p.chunks.value * 2 * lanes);
  p.layout.sources = take(table);
  p.layout.residuals = take(job.residual.data ? table : 0);
  p.layout.kept = take(job.intermediate.data ? table : 0);
  p.layout.bytes = bytes;
}

// Chooses the tiles and the chunks. False if the job does not fit, or if two passes are faster.
bool share_out(ResidentParams& p, int vector_lanes, const Limits& limits) {
  // A block that holds up to this many vectors spends most of its time waiting anyway.
  constexpr int kQuickVectors = 6 * kNormThreads;
  const FusedJob& job = p.plan.job;
  const int positions = p.plan.positions, gpu = limits.multiprocessors;
  if (positions > kClusterSizes.back() * (limits.shared_bytes / int(sizeof(uint4)))) return false;
  for (int bits = kMaxTileBits; bits >= 0; --bits) {
    const int lanes = vector_lanes << bits;
    if (job.channels() % lanes || lanes % p.group_size) continue;
    const int64_t clusters = int64_t{job.samples} * (job.channels() / lanes);
    auto vectors = [&] { return p.positions_per_chunk << bits; };
    auto blocks = [&] { return clusters * p.chunks.value; };
    auto fits = [&] { return p.layout.bytes <= limits.shared_bytes; };
    for (const int chunks : kClusterSizes) {
      if (chunks > limits.cluster_blocks) break;
      cut(p, vector_lanes, bits, chunks);
      const bool has_enough = vectors() <= kQuickVectors
                                  ? blocks() >= gpu * 2 / 5 || vectors() < 2 * kNormThreads
                                  : blocks() >= gpu * 4 / 3;
      if (fits() && has_enough) break;
    }
    if (!fits() || blocks() > INT_MAX) continue;
    // Wide tiles use more of each memory transaction, and narrow ones make more blocks.
    const bool is_quick = vectors() <= kQuickVectors;
    if (bits == kMaxTileBits ? lanes == p.group_size || (blocks() >= gpu && p.chunks.value <= 8)
                             : is_quick || (bits > 1 && blocks() >= gpu / 3))
      return true;
  }
  return false;
}

template <class T, bool kStores>
bool try_variant(const FusedJob& job, const Device& device) {
  constexpr auto kKernel = resident_norm_kernel<T, kStores>;
  const Limits limits = current_limits<kKernel>();
  ResidentParams p{FusedPlan(job, kLanes<T>, 1)};
  p.group_size = job.channels() / job.norm.groups;
  if (!limits.cluster_blocks || p.group_size > kWarp || !share_out(p, kLanes<T>, limits))
    return false;
  p.position_share = 1.0f / volume(job.unpadded_size());
  allow_large_launches<kKernel>(limits.shared_bytes);  // This lasts only as long as a context does.
  launch_dependent<ResidentParams, kKernel>(p, device, job.samples * p.tiles.value * p.chunks.value,
                                            kNormThreads, p.layout.bytes, p.chunks.value);
  return true;
}

}  // namespace

bool try_resident_norm(const FusedJob& job, const Device& device) {
  if (try_plane_norm(job, device)) return true;
  const bool stores = job.intermediate.data;
  if (job.skip.channels || job.x.stage.activation != kIdentity ||
      job.output_channels > job.channels() || !(stores || job.is_affine_before_norm()))
    return false;
  bool launched = false;
  with_stage_type(job.dtype, [&](auto type) {
    using T = decltype(type);
    launched = loads_vectors(job, kLanes<T>) && stores_vectors(job, kLanes<T>) &&
               (stores ? try_variant<T, true> : try_variant<T, false>)(job, device);
  });
  return launched;
}

}  // namespace unpool::cuda
