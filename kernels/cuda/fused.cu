// The fused pass (see core/fused_job.h).
//
// A thread keeps to one group of V channels, and takes several output positions at a time. A block
// has up to 32 groups, whose coefficients it holds in shared memory. Channels-last inputs are
// loaded as vectors. In any other layout neighbouring threads take neighbouring positions, and load
// their channels one by one.
#include "core/kernels.h"
#include "cuda/statistics.cuh"

namespace unpool::cuda {
namespace {

constexpr int kMaxGroups = 32;

enum Mode { kCopy, kStatistics, kUnpooling };

struct FusedParams {
  FusedJob job;
  Part parts[2];  // in the order of their channels
  int x_part, first_part_groups, groups;
  // A block is `block_groups` x `block_positions` threads; `fast` is whichever comes first.
  int block_groups, block_positions;
  bool positions_first, reversed;
  Divisor fast, tiles, chunks;
  int positions, positions_per_chunk, first_axis;
  Axes<Divisor> size, stride;  // of the output; and of the windows, or the depth-to-space blocks
  Axes<int> overlap;           // the most windows that cover one position
  float2* partials;
};

// The channels of one thread.
struct Group {
  const Part& part;
  bool is_x;
  int channel, output_channel;
  int used, written;  // lanes: those that the part has, and those with the appended zeros

  __device__ static Group of(const FusedParams& p, int number, int lanes) {
    const int index = number >= p.first_part_groups;
    const Part& part = p.parts[index];
    const int channel = (number - index * p.first_part_groups) * lanes,
              output = part.first + channel;
    const int used = min(part.channels - channel, lanes);
    const bool is_last = part.first + part.channels == p.job.channels();
    return {part,    index == p.x_part,
            channel, output,
            used,    is_last ? min(p.job.output_channels - output, lanes) : used};
  }
};

template <bool kVectors, int V, class T>
__device__ Vector<T, V> load_lanes(const T* from, int64_t lane_step, int count) {
  Vector<T, V> lanes{};
  if constexpr (kVectors) {
    if (count > 0) lanes = load_vector<V>(from);
  } else {
#pragma unroll
    for (int i = 0; i < V; ++i)
      if (i < count) lanes[i] = __ldg(from + i * lane_step);
  }
  return lanes;
}

template <class T, int V>
__device__ void store_lanes(T* to, int64_t lane_step, const Group& group, Vector<T, V> lanes) {
  if (group.used == V && lane_step == 1 && is_aligned(to)) return store_vector(to, lanes);
#pragma unroll
  for (int i = 0; i < V; ++i)
    if (i >= group.used) lanes[i] = T(0.0f);
  if (lane_step == 1 && group.written == V && is_aligned(to)) return store_vector(to, lanes);
  if (lane_step == 1 && group.written == V / 2 && is_aligned(to, 8)) {
    Vector<T, V / 2> half;
    memcpy(static_cast<void*>(&half), &lanes, sizeof half);
    return store_vector(to, half);
  }
#pragma unroll
  for (int i = 0; i < V; ++i)
    if (i < group.written) to[i * lane_step] = lanes[i];
}

// An output position, and the position before padding that it copies.
struct Place {
  Axes<int> at{};
  bool is_inside = true;

  __device__ Place(const FusedParams& p, unsigned position) {
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      if (axis < p.first_axis) break;
      const Border& border = p.job.border[axis];
      const int o = axis == p.first_axis ? position : p.size[axis].take(position);
      at[axis] = o - border.pad;
      if (!border.is_inside(o)) at[axis] = border.source(o), is_inside = false;
    }
  }

  __device__ int64_t offset_in_x(const FusedParams& p) const {
    const FusedJob& job = p.job;
    Axes<int> source{};
    int phase = 0;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      if (axis < p.first_axis) continue;
      if (job.resample == kNearest) {
        source[axis] = job.nearest[axis].source(at[axis]);
      } else {
        unsigned uncropped = at[axis] + job.crop[axis];
        phase = phase * job.block[axis] + p.stride[axis].take(uncropped);
        source[axis] = uncropped;
      }
    }
    return job.x.view.offset(source) + phase * job.phase_step;
  }

  // The window `back` before the last that starts at or before this place: its offset in x, or -1
  // if it does not cover the place, and the code that names the place.
  __device__ int2 window(const FusedParams& p, const Axes<int>& back) const {
    Axes<int> number{};
    int code = 0;
    bool covers = true;
#pragma unroll
    for (int axis = 0; axis < 3; ++axis) {
      if (axis < p.first_axis) continue;
      const Window& w = p.job.windows[axis];
      unsigned last = at[axis] + w.pad;
      const int tap = p.stride[axis].take(last) + back[axis] * w.stride;
      number[axis] = last - back[axis];
      covers &= unsigned(number[axis]) < w.count && tap < w.kernel;
      code = code * w.kernel + tap;
    }
    return {covers ? p.job.x.view.offset(number) : -1, code};
  }
};

// Takes the lanes of `values` whose code is `code`, and sets their bytes in `chosen`.
template <class T, int V>
__device__ void choose(Vector<T, V>& result, Vector<unsigned, V / 4>& chosen,
                       const Vector<T, V>& values, const Vector<uint8_t, V>& codes, int code) {
  unsigned bytes[V / 4], old[4], fresh[4];
  memcpy(bytes, &codes, V), memcpy(old, &result, 16), memcpy(fresh, &values, 16);
#pragma unroll
  for (int i = 0; i < V / 4; ++i) chosen[i] |= bytes[i] = __vcmpeq4(bytes[i], code * 0x01010101u);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned mask = V == 4 ? __byte_perm(bytes[0], 0, 0x1111 * i)
                                 : __byte_perm(bytes[i * V / 16], 0, i % 2 ? 0x3322 : 0x1100);
    old[i] = (fresh[i] & mask) | (old[i] & ~mask);
  }
  memcpy(static_cast<void*>(&result), old, 16);
}

template <class T, bool kVectors, Mode kMode>
__global__ __launch_bounds__(kThreads, kMode == kStatistics ? 2 : 3) void fused_kernel(
    const __grid_constant__ FusedParams p) {
  constexpr int V = kLanes<T>;
  constexpr int U = kMode == kUnpooling || (!kVectors && V == 8) ? 2 : 4;  // positions at a time
  constexpr int kQuads = 2 * kCoefficientRows * V / 4;
  __shared__ float4 coefficients[kQuads][kMaxGroups];  // [stage, row, lane / 4][group]
  const FusedJob& job = p.job;

  unsigned slow = threadIdx.x, sample = p.reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const int fast = p.fast.take(slow), tile = p.tiles.take(sample), chunk = p.chunks.take(sample);
  const int slot = p.positions_first ? slow : fast, rank = p.positions_first ? fast : slow;
  const Group group = Group::of(p, tile * p.block_groups + slot, V);
  const int begin = chunk * p.positions_per_chunk;
  const int end = begin + min(p.positions_per_chunk, p.positions - begin);

  const View& view = group.part.view;
  const int64_t start = view.start(sample, group.channel);
  const T* source = static_cast<const T*>(view.data) + start;
  const T* residual =
      static_cast<const T*>(job.residual.data) + job.residual.start(sample, group.output_channel);
  T* y = static_cast<T*>(job.y.data) + job.y.start(sample, group.output_channel);
  const int residual_lanes = min(job.residual.channels - group.output_channel, group.used);
  const bool moves = group.is_x && job.resample != kKeep;
  LaneMoments<kMode == kStatistics ? V : 1> moments;
  wait_for_earlier_kernels();

#pragma unroll 1
  for (int first = begin; first < end; first += U * p.block_positions) {
    Vector<T, V> loaded[U], residuals[U];
    Vector<unsigned, V / 4> chosen[U];
    int kept[U];  // the offset in `intermediate`, or -1
    auto position = [&](int u) { return first + rank + u * p.block_positions; };
#pragma unroll
    for (int u = 0; u < U; ++u) {
      const Place place(p, min(position(u), end - 1));
      if (kMode != kUnpooling || !moves)
        loaded[u] =
            load_lanes<kVectors, V>(source + (moves ? place.offset_in_x(p) : view.offset(place.at)),
                                    view.lane_step(), group.used);
      if (job.residual.data)
        residuals[u] = load_lanes<kVectors, V>(residual + job.residual.offset(place.at),
                                               job.residual.lane_step(), residual_lanes);
      if (kMode != kStatistics && job.intermediate.data)
        kept[u] = place.is_inside && position(u) < end ? job.intermediate.offset(place.at) : -1;
    }
    if constexpr (kMode == kUnpooling) {
      if (moves) {
        const Place places[U] = {{p, unsigned(min(position(0), end - 1))},
                                 {p, unsigned(min(position(1), end - 1))}};
#pragma unroll
        for (int u = 0; u < U; ++u) loaded[u] = {}, chosen[u] = {};
        Axes<int> back;  // windows are taken in row-major order, so that the last one wins
        for (back[0] = p.overlap[0] - 1; back[0] >= 0; --back[0])
          for (back[1] = p.overlap[1] - 1; back[1] >= 0; --back[1])
#pragma unroll 1
            for (back[2] = p.overlap[2] - 1; back[2] >= 0; --back[2]) {
              int2 windows[U];
              Vector<T, V> values[U];
              Vector<uint8_t, V> codes[U];
#pragma unroll
              for (int u = 0; u < U; ++u) {
                windows[u] = places[u].window(p, back);
                const int count = windows[u].x < 0 ? 0 : group.used;
                values[u] = load_lanes<kVectors, V>(source + windows[u].x, view.lane_step(), count);
                codes[u] = load_lanes<kVectors, V>(job.codes + start + windows[u].x,
                                                   view.lane_step(), count);
              }
#pragma unroll
              for (int u = 0; u < U; ++u)
                if (windows[u].x >= 0)
                  choose(loaded[u], chosen[u], values[u], codes[u], windows[u].y);
            }
      }
    }

    if (first == begin) {  // after the first loads, so that both kinds are in flight together
      float values[kQuads / 2];
      auto each = [&](auto body) {
#pragma unroll
        for (int k = 0; k < kQuads / 2; ++k)
          if (const int i = rank + k * p.block_positions; i < 4 * kQuads) body(i, values[k]);
      };
      each([&](int i, float& value) {
        const int lane = i % V, row = i / V % kCoefficientRows;
        const bool post = i >= V * kCoefficientRows;
        value = lane >= group.used
                    ? 0
                    : (post ? job.post : group.part.stage)
                          .coefficient(row, sample,
                                       (post ? group.output_channel : group.channel) + lane,
                                       ReadAs<T>());
      });
      each([&](int i, float value) { (&coefficients[i / 4][slot].x)[i % 4] = value; });
      __syncthreads();
    }

    float wide[U][V];
#pragma unroll
    for (int u = 0; u < U; ++u)
#pragma unroll
      for (int i = 0; i < V; ++i) wide[u][i] = float(loaded[u][i]);
    auto for_each = [&](auto body) {
#pragma unroll
      for (int i = 0; i < V; ++i)
#pragma unroll
        for (int u = 0; u < U; ++u) body(wide[u][i], u, i);
    };
    auto run_stage = [&](const Stage& stage, bool post) {
      auto row = [&](int number) {
        Vector<float, V> lanes;
#pragma unroll
        for (int i = 0; i < V; i += 4)
          memcpy(&lanes[i], &coefficients[((post * kCoefficientRows + number) * V + i) / 4][slot],
                 16);
        return lanes;
      };
      if (stage.coefficients || stage.bias) {
        const auto scale = row(kScale), shift = row(kShift);
        for_each([&](float& x, int, int i) { x = fmaf(x, scale[i], shift[i]); });
      }
      if (job.residual.data && job.residual_is_post == post)
        for_each([&](float& x, int u, int i) { x += float(residuals[u][i]); });
      with_activation(stage.activation, [&](auto tag) {
        const auto slope = row(kSlope);
        for_each([&](float& x, int, int i) { x = activate<tag.kValue, V == 8>(x, slope[i]); });
      });
    };

    // The loop is not unrolled, so that the code for the activations exists once.
#pragma unroll 1
    for (int post = 0; post < 2; ++post) {
      run_stage(post ? job.post : group.part.stage, post);
      if (post) break;
      if (kMode == kUnpooling && moves)
        for_each([&](float& x, int u, int i) { x = chosen[u][i / 4] >> i % 4 * 8 & 1 ? x : 0.0f; });
      if (kMode == kStatistics || !job.intermediate.data) continue;
      T* to = static_cast<T*>(job.intermediate.data) +
              job.intermediate.start(sample, group.output_channel);
#pragma unroll
      for (int u = 0; u < U; ++u)
        if (kept[u] >= 0)
          store_lanes(to + kept[u], job.intermediate.lane_step(), group, narrowed<T>(wide[u]));
    }

#pragma unroll
    for (int u = 0; u < U; ++u) {
      if (position(u) >= end) break;
      if (kMode != kStatistics || job.y.data) {
        const Vector<T, V> result = narrowed<T>(wide[u]);
        store_lanes(y + position(u) * job.y.step[2], job.y.lane_step(), group, result);
#pragma unroll
        for (int i = 0; i < V; ++i) wide[u][i] = float(result[i]);  // as the norm will read it
      }
      if constexpr (kMode == kStatistics) moments.add(wide[u], u == 0 && first == begin);
    }
  }

  if constexpr (kMode == kStatistics) {
    moments.reduce(rank, p.block_positions, p.positions_first ? 1 : p.block_groups);
    float2* to = p.partials +
                 (int64_t{sample} * job.channels() + group.output_channel) * p.chunks.value + chunk;
#pragma unroll
    for (int i = 0; i < V; ++i)
      if (rank == 0 && i < group.used)
        to[i * p.chunks.value] = {moments.pivot[i], moments.squares[i]};
  }
}

bool loads_vectors(const FusedJob& job, int lanes) {
  auto fits = [lanes](const View& view) {
    return !view.data || (view.block == View::kChannelsLast && view.channels % lanes == 0 &&
                          is_aligned(view.data));
  };
  const int second_part = job.x.first + job.skip.first;
  return fits(job.x.view) && fits(job.skip.view) && fits(job.residual) &&
         job.phase_step % lanes == 0 && (!job.residual.data || second_part % lanes == 0) &&
         is_aligned(job.codes, lanes);
}

FusedParams plan(const FusedJob& job, int lanes) {
  FusedParams p{job};
  p.x_part = job.x.first > 0;
  p.parts[p.x_part] = job.x, p.parts[!p.x_part] = job.skip;
  const int second_part = job.skip.channels ? p.parts[1].first : 0;
  p.first_part_groups = job.skip.channels ? ceil_div(second_part, lanes) : INT_MAX;
  p.groups = ceil_div(second_part, lanes) + ceil_div(job.output_channels - second_part, lanes);

  const Axes<int> out = job.output_size();
  p.positions = volume(out);
  p.first_axis = 2;
  for (int axis = 2; axis >= 0; --axis) {
    const Window& window = job.windows[axis];
    const bool unpools = job.resample == kUnpool, spreads = job.resample == kDepthToSpace;
    // The kernel skips leading axes on which all tensors have one element.
    if (out[axis] > 1 || job.border[axis].last > 0 || job.nearest[axis].last > 0 ||
        (unpools && (window.kernel > 1 || window.pad > 0)) || (spreads && job.block[axis] > 1))
      p.first_axis = axis;
    p.size[axis] = out[axis];
    p.stride[axis] = unpools ? window.stride : spreads ? job.block[axis] : 1;
    p.overlap[axis] = unpools ? ceil_div(window.kernel, window.stride) : 1;
  }

  // Where a tensor is channels first, a warp runs along its rows.
  const bool planar_input = job.x.view.block == 1,
             planar_output = job.y.data ? job.y.block == 1 : planar_input;
  p.positions_first = planar_input || planar_output;
  int most_groups = !p.positions_first ? kMaxGroups : planar_input && planar_output ? 1 : 4;
  while (most_groups < kMaxGroups && kThreads / (2 * most_groups) >= p.positions) most_groups *= 2;
  // A small job has few positions to share among its blocks, so it shares out its channels too.
  const int64_t vectors_in_all = int64_t{job.samples} * p.positions * p.groups;
  if (job.norm.coefficients && vectors_in_all < 2 * kResidentThreads)
    most_groups = std::min(most_groups, 8);
  const int tiles = ceil_div(p.groups, most_groups);
  p.block_groups = ceil_div(p.groups, tiles);
  p.block_positions = kThreads / p.block_groups;
  if (p.positions_first && p.block_positions > 32) p.block_positions -= p.block_positions % 32;
  p.fast = p.positions_first ? p.block_positions : p.block_groups;
  p.tiles = tiles;

  // A block's set-up should serve several rounds of positions, as long as the GPU stays full.
  const int round = p.block_positions * 4;
  const int64_t columns = int64_t{job.samples} * tiles, rounds = ceil_div(p.positions, round);
  const int64_t rounds_per_block =
      job.norm.coefficients ? ceil_div(rounds, std::max<int64_t>(kStatisticsBlocks / columns, 1))
                            : std::clamp<int64_t>(rounds * columns / 1584, 1, 4);
  p.positions_per_chunk = int(std::min<int64_t>(rounds_per_block * round, p.positions));
  p.chunks = ceil_div(p.positions, p.positions_per_chunk);
  // What the kernel before wrote or read last is still in the cache. The statistics run backwards
  // over a convolution's output, so the pass that applies them runs forwards.
  p.reversed = !job.x.stage.sample_step && !job.post.sample_step;
  return p;
}

template <class T, Mode kMode>
void launch_fused(const FusedJob& job, const Device& device) {
  const bool vectors = loads_vectors(job, kLanes<T>);
  FusedParams p = plan(job, kLanes<T>);
  p.partials = reinterpret_cast<float2*>((uintptr_t(device.workspace) + 7) / 8 * 8);
  const int64_t blocks = int64_t{job.samples} * p.tiles.value * p.chunks.value;
  require(blocks <= INT_MAX, "the tensor is too large for one launch");
  (vectors ? launch_dependent<FusedParams, fused_kernel<T, true, kMode>>
           : launch_dependent<FusedParams, fused_kernel<T, false, kMode>>)(p, device,
                                                                           unsigned(blocks),
                                                                           p.block_groups *
                                                                               p.block_positions);
  if (kMode != kStatistics) return;

  const MergeParams merge{
      job.norm,    p.partials,           p.chunks, job.norm.groups, job.channels(),
      p.positions, p.positions_per_chunk};
  const int64_t partials = int64_t{job.channels()} / job.norm.groups * p.chunks.value;
  const int64_t groups = int64_t{job.samples} * job.norm.groups;
  require(groups <= INT_MAX, "the tensor is too large for one launch");
  launch_dependent<MergeParams, merge_moments_kernel>(
      merge, device, unsigned(groups),
      unsigned(32 * std::min<int64_t>(ceil_div<int64_t>(partials, 128), 32)));
}

}  // namespace

void fused_pass(const FusedJob& job, const Device& device) {
  with_stage_type(job.dtype, [&](auto type) {
    using T = decltype(type);
    if (job.norm.coefficients) return launch_fused<T, kStatistics>(job, device);
    (job.resample == kUnpool ? launch_fused<T, kUnpooling> : launch_fused<T, kCopy>)(job, device);
  });
}

}  // namespace unpool::cuda
