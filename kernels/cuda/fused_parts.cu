// The fused pass for a linear resize, and for a concatenation of more than two tensors.
//
// Where channels can be loaded as vectors, a block keeps to one tile of one part's channels, so all
// its threads do the same work. A thread loads up to four vectors at a time: the taps of one
// resized position, or else four positions. Any other job is done element by element.
#include <utility>

#include "cuda/dependent_launch.cuh"
#include "cuda/fused_lanes.cuh"
#include "cuda/fused_places.cuh"
#include "cuda/stage.cuh"

namespace unpool::cuda {
namespace {

constexpr int kTileThreads = 128, kMostTileGroups = 16, kMostPositions = 256, kLoads = 4;

struct TiledPart {
  Part part;
  int written;  // its channels, with any zeros that are appended to them
  int first_tile, tile_groups;
  int ranks;     // the threads of one group of channels
  Divisor fast;  // whichever of those two counts comes first in the block
  bool is_x, resizes;
};

struct PartsParams {
  FusedPlan plan;
  TiledPart parts[2 + kMaxExtraParts];  // in the order of their channels
  int part_count, positions_per_chunk;
  int layers;  // of taps: 2 if the depth is resized, and else 1
  Divisor tiles, chunks;
};

// The elements of x that make one resized position: a square of four, in one or two layers.
struct alignas(16) Taps {
  float weights[4];
  unsigned first, column_step, row_step, layer_step;

  __device__ unsigned offset(int layer, int corner) const {
    return first + layer * layer_step + corner / 2 * row_step + corner % 2 * column_step;
  }
};

struct ResizedPlace {
  Place place;
  Taps taps;
  float layer_weight;  // that of the second layer
};

__device__ ResizedPlace find_taps(const FusedPlan& p, unsigned output_position, bool resizes) {
  unsigned first = 0;
  Axes<unsigned> step{};
  Axes<float> weight{{0.5f, 0.5f, 0.5f}};
  const Place place = find_place<false>(p, output_position, [&](int axis, int at) {
    if (!resizes) return;
    const LinearTaps along = p.job.linear[axis].taps(at);
    first += along.first * p.job.x.view.step[axis];
    step[axis] = (along.second - along.first) * p.job.x.view.step[axis];
    weight[axis] = along.shared_weight();
  });
  const float top = 1 - weight[1], left = 1 - weight[2];
  return {place,
          {{top * left, top * weight[2], weight[1] * left, weight[1] * weight[2]},
           first,
           step[2],
           step[1],
           step[0]},
          weight[0]};
}

// A stage on one channel, whose coefficients are read as they are needed. Being a call, it is there
// only once in the kernel.
__device__ __noinline__ float stage_element(const Stage& stage, int sample, int channel, float x,
                                            float residual) {
  StageLanes<float, 1> lanes;
  lanes.load_lane(0, stage, sample, channel);
  float wide[1] = {x};
  lanes.apply(wide, stage.activation, [&](int) { return residual; });
  return wide[0];
}

template <class T, bool kVectorStores>
__global__ __launch_bounds__(kTileThreads, sizeof(T) == 4 ? 5 : 4) void vector_parts_kernel(
    const __grid_constant__ PartsParams p) {
  constexpr int V = kLanes<T>;
  using Loaded = LoadedLanes<T, V, true>;
  __shared__ ResizedPlace places[kMostPositions];
  const FusedJob& job = p.plan.job;

  unsigned sample = p.plan.reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int tile = p.tiles.take(sample), begin = p.chunks.take(sample) * p.positions_per_chunk;
  int number = p.part_count - 1;
  while (tile < p.parts[number].first_tile) --number;
  const TiledPart& tiled = p.parts[number];
  const Part& part = tiled.part;
  const int count = min(p.positions_per_chunk, p.plan.positions - begin), ranks = tiled.ranks;
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += kTileThreads) {
    ResizedPlace found = find_taps(p.plan, begin + i, tiled.resizes);
    if (!tiled.is_x) found.place.x = found.place.unpadded_position() * part.view.step[2];
    places[i] = found;
  }

  unsigned slow = threadIdx.x;
  const int fast = tiled.fast.take(slow);
  const int slot = p.plan.positions_first ? slow : fast,
            rank = p.plan.positions_first ? fast : slow;
  const int channel = ((tile - tiled.first_tile) * tiled.tile_groups + slot) * V;
  const int output_channel = part.first + channel;
  const int used = min(part.channels - channel, V), written = min(tiled.written - channel, V);
  auto start_of = [&](const View& view) {
    return static_cast<T*>(view.data) + view.start(sample, output_channel);
  };
  // The appended zeros load the part's first channels, to no effect.
  const T* const source = computed_once(static_cast<const T*>(part.view.data) +
                                        sample * part.view.sample_step + (used > 0 ? channel : 0));
  auto load = [&](Loaded& to, unsigned offset) { to.load(source + offset, 1, V); };
  T* const y = computed_once(start_of(job.y) + begin * job.y.step[2]);
  __syncthreads();
  wait_for_earlier_kernels();
  if (slot >= tiled.tile_groups || rank >= ranks || written <= 0) return;

  const bool is_staged = part.stage.is_active();
  const Activation activation = part.stage.activation;
  StageLanes<T, V> stage{};
  if (is_staged) stage.load(part.stage, sample, channel, used);
  const bool has_post = job.post.is_active() || job.residual.data;
  const bool has_more = has_post || job.intermediate.data || used < V;

  auto finish = [&](int i, float (&wide)[V]) {
    if (has_more) {
      auto clear_unused = [&] {
#pragma unroll
        for (int k = 0; k < V; ++k) wide[k] = k < used ? wide[k] : 0.0f;
      };
      clear_unused();
      const Place place = places[i].place;
      if (job.intermediate.data && place.position >= 0)
        store_lanes<kVectorStores>(
            start_of(job.intermediate) + place.position * job.intermediate.step[2], 1, written,
            narrowed<T>(wide));
      if (has_post) {
        Loaded residual;
        if (job.residual.data)
          residual.load(start_of(job.residual) + place.residual, 1,
                        min(job.residual.channels - output_channel, used));
        StageLanes<T, V> post{};
        post.load(job.post, sample, output_channel, used);
        post.apply(wide, job.post.activation,
                   [&](int k) { return job.residual.data ? residual[k] : -0.0f; });
        clear_unused();
      }
    }
    store_lanes<kVectorStores>(y + unsigned(i * job.y.step[2]), job.y.lane_step(), written,
                               narrowed<T>(wide));
  };

  Loaded loaded[kLoads];
  if (tiled.resizes) {
    // Channels last, a thread takes a run of neighbouring positions, which share most of their
    // taps.
    const int run = p.plan.positions_first ? 1 : ceil_div(count, ranks);
    const int step = p.plan.positions_first ? ranks : 1;
    const int end = p.plan.positions_first ? count : min(count, (rank + 1) * run);
#pragma unroll 1
    for (int i = rank * run + step; i < end; i += step) {
      prefetch(source + places[i].taps.offset(0, 1));
      prefetch(source + places[i].taps.offset(0, 3));
    }
    float left[2][V], right[2][V];  // the two columns of taps, after the stage
    unsigned left_at = ~0u, right_at = ~0u;
    auto widen = [&](float (&column)[2][V], int corner) {
#pragma unroll
      for (int k = 0; k < 2 * V; ++k) column[k / V][k % V] = loaded[corner + k / V * 2][k % V];
      if (is_staged) stage.apply_to_each(column, activation);
    };
#pragma unroll 1
    for (int i = rank * run; i < end; i += step) {
      float sum[V];
#pragma unroll
      for (int k = 0; k < V; ++k) sum[k] = -0.0f;
#pragma unroll 1
      for (int layer = 0; layer < p.layers; ++layer) {
        Taps taps = places[i].taps;
        if (const unsigned at = taps.offset(layer, 0); at != left_at) {
          load(loaded[1], taps.offset(layer, 1)), load(loaded[3], taps.offset(layer, 3));
          if (at == right_at) {
#pragma unroll
            for (int k = 0; k < 2 * V; ++k) left[k / V][k % V] = right[k / V][k % V];
          } else {
            load(loaded[0], at), load(loaded[2], taps.offset(layer, 2));
            widen(left, 0);
          }
          widen(right, 1);
          left_at = at, right_at = taps.offset(layer, 1);
        }
        if (p.layers > 1) {
          const float weight = layer ? places[i].layer_weight : 1 - places[i].layer_weight;
#pragma unroll
          for (int u = 0; u < kLoads; ++u) taps.weights[u] *= weight;
        }
#pragma unroll
        for (int k = 0; k < kLoads * V; ++k)
          sum[k % V] =
              fmaf(taps.weights[k / V], (k / V % 2 ? right : left)[k / V / 2][k % V], sum[k % V]);
      }
      finish(i, sum);
    }
    return;
  }
  // With its many registers, the float16 kernel has too few threads to keep memory busy.
  if constexpr (sizeof(T) == 2) {
#pragma unroll 1
    for (int i = rank + kLoads * ranks; i < count; i += ranks)
      prefetch(source + unsigned(places[i].place.x));
  }
#pragma unroll 1
  for (int i = rank; i < count;) {
#pragma unroll
    for (int u = 0; u < kLoads; ++u) load(loaded[u], places[min(i + u * ranks, count - 1)].place.x);
    // This loop is not unrolled, so that there is less code for the activations.
#pragma unroll 1
    for (int u = 0; u < kLoads && i < count; ++u, i += ranks) {
      float wide[1][V];
#pragma unroll
      for (int k = 0; k < V; ++k) wide[0][k] = loaded[0][k];
      if (is_staged) stage.apply_to_each(wide, activation);
      finish(i, wide[0]);
#pragma unroll
      for (int next = 1; next < kLoads; ++next) loaded[next - 1] = loaded[next];
    }
  }
}

// A thread to each position and group of output channels, which may span several parts.
template <class T>
__global__ __launch_bounds__(kThreads) void element_parts_kernel(
    const __grid_constant__ PartsParams p) {
  constexpr int V = kLanes<T>;
  const FusedJob& job = p.plan.job;
  unsigned sample = blockIdx.x;
  unsigned position = p.chunks.take(sample) * kThreads + threadIdx.x;
  const int group = p.plan.positions_first ? p.tiles.take(sample) : p.tiles.take(position);
  const bool exists = position < p.plan.positions;
  const ResizedPlace found = find_taps(p.plan, exists ? position : 0, job.resample == kLinear);
  const Place& place = found.place;
  const Taps& taps = found.taps;
  wait_for_earlier_kernels();
  if (!exists) return;

  auto element = [&](const View& view, int channel, int offset) {
    return static_cast<T*>(view.data) + view.start(sample, channel) + offset;
  };
  const int end = min((group + 1) * V, job.output_channels);
  int channel = group * V;
  T* y = element(job.y, channel, position * job.y.step[2]);
  auto finish = [&](float value, bool is_used) {
    if (job.intermediate.data && place.position >= 0)
      *element(job.intermediate, channel, place.position * job.intermediate.step[2]) = T(value);
    if (is_used && (job.post.is_active() || job.residual.data))
      value = stage_element(job.post, sample, channel, value,
                            channel < job.residual.channels
                                ? float(*element(job.residual, channel, place.residual))
                                : -0.0f);
    *y = T(value), y += job.y.lane_step();
  };
#pragma unroll 1
  for (int number = 0; number < p.part_count; ++number) {
    const TiledPart& tiled = p.parts[number];
    const Part& part = tiled.part;
    const int stop = min(end, part.first + part.channels);
    if (channel >= stop) continue;
    const bool is_staged = part.stage.is_active();
    const T* x = element(part.view, channel - part.first,
                         tiled.resizes ? 0
                         : tiled.is_x  ? place.x
                                       : place.unpadded_position() * part.view.step[2]);
    auto staged = [&](T value) {
      return is_staged
                 ? stage_element(part.stage, sample, channel - part.first, float(value), -0.0f)
                 : float(value);
    };
#pragma unroll 1
    for (; channel < stop; ++channel, x += part.view.lane_step()) {
      float value = tiled.resizes ? -0.0f : staged(__ldg(x));
#pragma unroll 1
      for (int layer = 0; layer < (tiled.resizes ? p.layers : 0); ++layer) {
        T corners[kLoads];
#pragma unroll
        for (int u = 0; u < kLoads; ++u) corners[u] = __ldg(x + taps.offset(layer, u));
        float sum = -0.0f;
#pragma unroll
        for (int u = 0; u < kLoads; ++u) sum = fmaf(taps.weights[u], staged(corners[u]), sum);
        value += p.layers == 1 ? sum : sum * (layer ? found.layer_weight : 1 - found.layer_weight);
      }
      finish(value, true);
    }
  }
#pragma unroll 1
  for (; channel < end; ++channel) finish(0, false);
}

PartsParams params_for(const FusedJob& job, int lanes) {
  PartsParams p{FusedPlan(job, lanes, 1)};
  job.for_each_part([&](const Part& part) {
    TiledPart& tiled = p.parts[p.part_count++] = {part};
    const bool is_last = part.first + part.channels == job.channels();
    tiled.written = is_last ? job.output_channels - part.first : part.channels;
    tiled.is_x = &part == &job.x;
    tiled.resizes = tiled.is_x && job.resample == kLinear;
  });
  if (job.x.first > 0) std::swap(p.parts[0], p.parts[1]);
  p.layers = job.linear[0].is_copy() ? 1 : 2;
  return p;
}

unsigned checked_blocks(int64_t blocks) {
  require(blocks <= INT_MAX, "the tensor is too large for one launch");
  return unsigned(blocks);
}

template <class T, bool kVectorStores>
void launch_vectors(PartsParams p, const Device& device) {
  const int most_groups = p.plan.positions_first ? kTileThreads / 32 : kMostTileGroups;
  int tiles = 0, least_ranks = kTileThreads;
  for (int i = 0; i < p.part_count; ++i) {
    TiledPart& tiled = p.parts[i];
    const int groups = ceil_div(tiled.written, kLanes<T>),
              own_tiles = ceil_div(groups, most_groups);
    tiled.first_tile = std::exchange(tiles, tiles + own_tiles);
    tiled.tile_groups = ceil_div(groups, own_tiles);
    tiled.ranks = kTileThreads / tiled.tile_groups;
    if (p.plan.positions_first) tiled.ranks -= tiled.ranks % 32;
    tiled.fast = p.plan.positions_first ? tiled.ranks : tiled.tile_groups;
    least_ranks = std::min(least_ranks, tiled.ranks);
  }
  // A block's set-up should serve several positions for each thread, as long as the GPU stays full.
  constexpr int kEnoughBlocks = 600;
  const int64_t columns = int64_t{p.plan.job.samples} * tiles;
  const int64_t rounds =
      ceil_div<int64_t>(columns * ceil_div(p.plan.positions, least_ranks), kEnoughBlocks);
  p.positions_per_chunk =
      int(std::min<int64_t>(rounds, kMostPositions / least_ranks)) * least_ranks;
  p.tiles = tiles, p.chunks = ceil_div(p.plan.positions, p.positions_per_chunk);
  launch_dependent<PartsParams, vector_parts_kernel<T, kVectorStores>>(
      p, device, checked_blocks(columns * p.chunks.value), kTileThreads);
}

// Channels first, a block has one group of channels. Otherwise neighbours have neighbouring groups.
template <class T>
void launch_elements(PartsParams p, const Device& device) {
  const int groups = ceil_div(p.plan.job.output_channels, kLanes<T>);
  const int outer = p.plan.positions_first ? groups : 1;
  p.tiles = groups, p.chunks = ceil_div(p.plan.positions * (groups / outer), kThreads);
  launch_dependent<PartsParams, element_parts_kernel<T>>(
      p, device, checked_blocks(int64_t{p.plan.job.samples} * outer * p.chunks.value), kThreads);
}

}  // namespace

void fused_pass_by_parts(const FusedJob& job, const Device& device) {
  with_stage_type(job.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int V = kLanes<T>;
    const PartsParams p = params_for(job, V);
    // A mask or a depth map would leave most lanes of a vector idle.
    if (!loads_vectors(job, V) || job.output_channels <= 2) return launch_elements<T>(p, device);
    (stores_vectors(job, V) ? launch_vectors<T, true> : launch_vectors<T, false>)(p, device);
  });
}

}  // namespace unpool::cuda
