// The fused pass (see core/fused_job.h).
//
// A thread keeps to one group of V channels, and loads several output positions at a time. Its
// block first works out, once for all its groups, where the operands of each position lie.
// Channels-last tensors move as vectors. In any other layout neighbouring threads take neighbouring
// positions, and move their channels one by one.
#include "core/kernels.h"
#include "cuda/fused_lanes.cuh"
#include "cuda/fused_places.cuh"
#include "cuda/statistics.cuh"

namespace unpool::cuda {
namespace {

enum Mode { kCopy, kStatistics, kUnpooling };

// What one instance of the kernel can do. The lean ones keep more loads in flight.
template <class Element, Mode kItsMode, bool kLoads, bool kStores, bool kHasResidual = true>
struct Variant {
  using T = Element;
  static constexpr int V = kLanes<T>;
  static constexpr Mode kMode = kItsMode;
  static constexpr bool kVectorLoads = kLoads, kVectorStores = kStores, kResidual = kHasResidual;
  static constexpr int kUnroll = kMode == kUnpooling || (!kLoads && V == 8 && kResidual) ? 2 : 4;
  static constexpr int kBlocksPerMultiprocessor = kMode == kStatistics   ? 2
                                                  : kResidual || !kLoads ? 3
                                                                         : 4;
};

// The coefficients of a block's two stages, in shared memory.
template <class T>
struct SharedStages {
  static constexpr int V = kLanes<T>, kQuads = 2 * kCoefficientRows * V / 4;
  float4 quads[kQuads][kMaxGroups];  // [stage, row, lane / 4][group]

  // The threads of one group share this work, by their `rank`.
  __device__ void fill(const FusedPlan& p, const Group& group, int sample, int slot, int rank) {
#pragma unroll 1
    for (int quad = rank; quad < kQuads; quad += p.block_positions) {
      const bool post = quad >= kQuads / 2;
      const Stage& stage = post ? p.job.post : group.part.stage;
      if (!stage.is_active()) continue;
      const int row = quad / (V / 4) % kCoefficientRows, lane = quad % (V / 4) * 4;
      const int channel = (post ? group.output_channel : group.channel) + lane;
      float values[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (lane + i < group.used)
          values[i] = stage.coefficient(row, sample, channel + i, ReadAs<T>());
      quads[quad][slot] = {values[0], values[1], values[2], values[3]};
    }
  }

  __device__ Vector<float, V> row(int post, int number, int slot) const {
    Vector<float, V> lanes;
#pragma unroll
    for (int i = 0; i < V; i += 4) {
      const float4 quad = quads[((post * kCoefficientRows + number) * V + i) / 4][slot];
      lanes[i] = quad.x, lanes[i + 1] = quad.y, lanes[i + 2] = quad.z, lanes[i + 3] = quad.w;
    }
    return lanes;
  }
};

template <class K>
__global__ __launch_bounds__(kThreads, K::kBlocksPerMultiprocessor) void fused_kernel(
    const __grid_constant__ FusedPlan p) {
  using T = typename K::T;
  constexpr int V = K::V, U = K::kUnroll;
  using Loaded = LoadedLanes<T, V, K::kVectorLoads>;
  constexpr int B = 2;  // positions that are computed at a time
  __shared__ SharedStages<T> stages;
  __shared__ Place places[kTablePositions];
  const FusedJob& job = p.job;

  unsigned slow = threadIdx.x, sample = p.reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int fast = p.fast.take(slow), tile = p.tiles.take(sample), chunk = p.chunks.take(sample);
  const int slot = p.positions_first ? slow : fast, rank = p.positions_first ? fast : slow;
  const Group group = Group::of(p, tile * p.block_groups + slot, V);
  const int begin = chunk * p.positions_per_chunk;
  const int end = begin + min(p.positions_per_chunk, p.positions - begin);

  const View& view = group.part.view;
  const T* source = static_cast<const T*>(view.data) + view.start(sample, group.channel);
  const bool has_residual = K::kResidual && job.residual.data;
  const bool has_intermediate = K::kMode != kStatistics && job.intermediate.data;
  const bool unpools = K::kMode == kUnpooling && group.is_x;
  const Activation activation = group.part.stage.activation;
  const bool is_scaled = group.part.stage.coefficients || group.part.stage.bias;
  const int stage_count = job.post.is_active() || (has_residual && job.residual_is_post) ? 2 : 1;
  auto start_of = [&](const View& tensor) {
    const int64_t start = K::kVectorLoads && K::kVectorStores
                              ? sample * tensor.sample_step + group.output_channel
                              : tensor.start(sample, group.output_channel);
    return static_cast<T*>(tensor.data) + start;
  };
  T* const y = start_of(job.y);
  LaneMoments<K::kMode == kStatistics ? V : 1> moments;

#pragma unroll 1
  for (int table = begin; table < end; table += p.positions_per_table) {
    const int count = min(p.positions_per_table, end - table);
    if (table > begin) __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x)
      places[i] = find_place<K::kMode == kUnpooling>(p, table + i);
    __syncthreads();
    if (table == begin) wait_for_earlier_kernels();

#pragma unroll 1
    for (int round = 0; round < count; round += U * p.block_positions) {
      Loaded loaded[U], residuals[K::kResidual ? U : 1];
      unsigned chosen[U][V / 4] = {};
      int first = round + rank;
      auto place_at = [&](int u) { return places[min(first + u * p.block_positions, count - 1)]; };
#pragma unroll
      for (int u = 0; u < U; ++u) {
        const Place place = place_at(u);
        const int offset = group.is_x ? place.x : place.unpadded_position() * view.step[2];
        loaded[u].load(source + offset, view.lane_step(), unpools ? 0 : group.used);
        if constexpr (K::kResidual) {
          if (has_residual)
            residuals[u].load(start_of(job.residual) + place.residual, job.residual.lane_step(),
                              min(job.residual.channels - group.output_channel, group.used));
        }
      }
      if constexpr (K::kMode == kUnpooling) {
        const uint8_t* first_code = job.codes + (source - static_cast<const T*>(view.data));
#pragma unroll 2
        for (int i = 0; i < (unpools ? p.windows : 0); ++i) {  // the last window wins
          Loaded values[U];
          LoadedLanes<uint8_t, V, K::kVectorLoads> codes[U];
          auto covers = [&](int u) { return place_at(u).windows >> (7 + p.windows - i) & 1; };
#pragma unroll
          for (int u = 0; u < U; ++u) {
            const int offset = place_at(u).x + p.window_offset[i],
                      lanes = covers(u) ? group.used : 0;
            values[u].load(source + offset, view.lane_step(), lanes);
            codes[u].load(first_code + offset, view.lane_step(), lanes);
          }
#pragma unroll
          for (int u = 0; u < U; ++u)
            if (covers(u))
              loaded[u].choose(values[u], codes[u], (place_at(u).windows + p.window_code[i]) & 255,
                               chosen[u]);
        }
      }
      if (table == begin &&
          round == 0) {  // after the first loads, so that all are in flight together
        stages.fill(p, group, sample, slot, rank);
        __syncthreads();
      }

      // These loops are not unrolled, so that the code for the activations exists once.
#pragma unroll 1
      for (int done = 0; done < U && first < count; done += B, first += B * p.block_positions) {
        float wide[B][V];
        auto for_each = [&](auto body) {
#pragma unroll
          for (int i = 0; i < V; ++i)
#pragma unroll
            for (int b = 0; b < B; ++b) body(wide[b][i], b, i);
        };
        auto exists = [&](int b) { return first + b * p.block_positions < count; };
        for_each([&](float& x, int b, int i) { x = loaded[b][i]; });
#pragma unroll 1
        for (int post = 0; post < stage_count; ++post) {
          if (post ? job.post.coefficients != nullptr : is_scaled) {
            const auto scale = stages.row(post, kScale, slot),
                       shift = stages.row(post, kShift, slot);
            for_each([&](float& x, int, int i) { x = fmaf(x, scale[i], shift[i]); });
          }
          if constexpr (K::kResidual) {
            if (has_residual && job.residual_is_post == post)
              for_each([&](float& x, int b, int i) { x += residuals[b][i]; });
          }
          with_activation(post ? job.post.activation : activation, [&](auto tag) {
            const auto slope = stages.row(post, kSlope, slot);
            for_each([&](float& x, int, int i) { x = activate<tag.kValue, V == 8>(x, slope[i]); });
          });
          if (group.used < V)
            for_each([&](float& x, int, int i) { x = i < group.used ? x : 0.0f; });
          if (post) break;
          if (unpools)
            for_each(
                [&](float& x, int b, int i) { x = chosen[b][i / 4] >> i % 4 * 8 & 1 ? x : 0.0f; });
#pragma unroll
          for (int b = 0; b < B; ++b) {
            if (const int position = place_at(b).position;
                has_intermediate && exists(b) && position >= 0)
              store_lanes<K::kVectorStores>(
                  start_of(job.intermediate) + position * job.intermediate.step[2],
                  job.intermediate.lane_step(), group.written, narrowed<T>(wide[b]));
          }
        }

#pragma unroll
        for (int b = 0; b < B; ++b) {
          if (!exists(b)) break;
          const int position = table + first + b * p.block_positions;
          if (K::kMode != kStatistics || job.y.data) {
            const Vector<T, V> result = narrowed<T>(wide[b]);
            store_lanes<K::kVectorStores>(y + position * job.y.step[2], job.y.lane_step(),
                                          group.written, result);
#pragma unroll
            for (int i = 0; i < V; ++i) wide[b][i] = float(result[i]);  // as the norm will read it
          }
          if constexpr (K::kMode == kStatistics)
            moments.add(wide[b], b == 0 && position == begin + rank);
        }
#pragma unroll
        for (int u = B; u < U; ++u) {
          loaded[u - B] = loaded[u];
          if constexpr (K::kResidual) residuals[u - B] = residuals[u];
        }
      }
    }
  }

  if constexpr (K::kMode == kStatistics) {
    moments.reduce(rank, p.block_positions, p.positions_first ? 1 : p.block_groups);
    float2* to = p.partials +
                 (int64_t{sample} * job.channels() + group.output_channel) * p.chunks.value + chunk;
#pragma unroll
    for (int i = 0; i < V; ++i)
      if (rank == 0 && i < group.used)
        to[i * p.chunks.value] = {moments.pivot[i], moments.squares[i]};
  }
}

template <class K>
void launch_variant(const FusedJob& job, const Device& device) {
  FusedPlan p(job, K::V, K::kUnroll);
  p.partials = partial_statistics(device);
  const int64_t blocks = int64_t{job.samples} * p.tiles.value * p.chunks.value;
  require(blocks <= INT_MAX, "the tensor is too large for one launch");
  launch_dependent<FusedPlan, fused_kernel<K>>(p, device, unsigned(blocks),
                                               p.block_groups * p.block_positions);
  if (K::kMode == kStatistics) merge_statistics(job, p.positions_per_chunk, 1, device);
}

template <class T, Mode kMode>
void launch_mode(const FusedJob& job, const Device& device) {
  const bool loads = loads_vectors(job, kLanes<T>), stores = stores_vectors(job, kLanes<T>);
  if constexpr (kMode == kCopy) {
    if (loads && stores && !job.residual.data)
      return launch_variant<Variant<T, kMode, true, true, false>>(job, device);
  }
  if (loads && stores) return launch_variant<Variant<T, kMode, true, true>>(job, device);
  if constexpr (kMode == kCopy) {
    if (loads) return launch_variant<Variant<T, kMode, true, false>>(job, device);
    if (!job.residual.data)
      return launch_variant<Variant<T, kMode, false, false, false>>(job, device);
  }
  launch_variant<Variant<T, kMode, false, false>>(job, device);
}

}  // namespace

void fused_pass(const FusedJob& job, const Device& device) {
  const bool needs_parts = job.resample == kLinear || job.extra_count;
  if (!needs_parts && (job.norm.result ? try_plain_statistics : try_small_fused_pass)(job, device))
    return;
  if (!job.norm.result && try_fused_planes(job, device)) return;
  if (needs_parts) return fused_pass_by_parts(job, device);
  with_stage_type(job.dtype, [&](auto type) {
    using T = decltype(type);
    if (job.norm.result) return launch_mode<T, kStatistics>(job, device);
    (job.resample == kUnpool ? launch_mode<T, kUnpooling> : launch_mode<T, kCopy>)(job, device);
  });
}

}  // namespace unpool::cuda
