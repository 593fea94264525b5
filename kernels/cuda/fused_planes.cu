// The fused pass where every tensor is channels first.
//
// As in remap.cuh, a thread writes one aligned 16-byte vector of a plane, whatever the row length.
// It works out its sources once, and then serves the same vector of several planes. All its lanes
// are in one channel, so a stage's coefficients are scalars.
#include <utility>

#include "cuda/dependent_launch.cuh"
#include "cuda/fused_lanes.cuh"
#include "cuda/fused_places.cuh"

namespace unpool::cuda {
namespace {

constexpr int kPlanesAhead = 2;

// How one part of the concatenation is shared out.
struct PartOfPlanes {
  Part part;
  bool is_x;
  // Batch b of a sample serves the channels b, b + batches, ..., whose planes are aligned alike.
  Divisor batches;
  unsigned first_block, threads;
  int64_t x_step, residual_step, y_step;  // from one plane of a batch to the next
};

struct PlanesParams {
  FusedPlan plan;
  PartOfPlanes parts[2 + kMaxExtraParts];
  int part_count;
  Divisor vectors;  // of one plane
  unsigned element_bytes;
};

template <class T, bool kResidual>
__global__ __launch_bounds__(kThreads, kResidual ? 3 : 4) void fused_planes_kernel(
    const __grid_constant__ PlanesParams p) {
  constexpr int V = kLanes<T>, U = kResidual && V == 8 ? 1 : 2;  // planes in flight
  const FusedJob& job = p.plan.job;
  const unsigned block = p.plan.reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  int number = p.part_count - 1;
  while (block < p.parts[number].first_block) --number;
  const PartOfPlanes& own = p.parts[number];
  const Part& part = own.part;
  unsigned sample = (block - own.first_block) * kThreads + threadIdx.x;
  if (sample >= own.threads) return;
  const int vector = p.vectors.take(sample), batch = own.batches.take(sample);
  auto plane = [&](const View& view, int channel) {
    return static_cast<T*>(view.data) + sample * view.sample_step + channel * view.block_step;
  };
  const int first = vector * V - uintptr_t(plane(job.y, part.first + batch)) / sizeof(T) % V;
  const int positions = p.plan.positions;
  if (first >= positions) return;

  const int step = own.batches.value;
  unsigned sources[V] = {}, residual_sources[V] = {};
  const T* x = computed_once(plane(part.view, batch));
  const T* residual = plane(job.residual, part.first + batch);
  T* y = computed_once(plane(job.y, part.first + batch) + first);
  const int residual_channels =
      kResidual ? min(job.residual.channels - part.first, part.channels) : 0;
  auto offset_by = [&](const T* start, unsigned offset) {
    return cuda::offset_by(start, offset, p.element_bytes);
  };
  // Loads of single elements keep too few bytes under way, so later planes are asked for early.
  auto fetch = [&](int channel, int ahead) {
    channel += ahead * step;
    if (channel < part.channels) prefetch(offset_by(x + ahead * own.x_step, sources[0]));
    if (kResidual && channel < residual_channels)
      prefetch(offset_by(residual + ahead * own.residual_step, residual_sources[0]));
  };
  // A vector lies in at most two rows. Lanes outside the plane load what a neighbour does.
  unsigned row = max(first, 0);
  const int width = p.plan.size[2].value, first_column = p.plan.size[2].take(row) + min(first, 0);
  const unsigned last_row = p.plan.size[2].divide(positions - 1);
  const Place upper = find_place<false, 0, 1>(p.plan, row);
  const Place lower = find_place<false, 0, 1>(p.plan, min(row + 1, last_row));
  auto source_of = [&](const Place& place) {
    return own.is_x ? place.x : place.unpadded_position();
  };
#pragma unroll
  for (int i = 0; i < V; ++i) {
    const bool wraps = first_column + i >= width;
    const Place column = find_place<false, 2, 2>(p.plan, max(first_column + i, 0) - wraps * width);
    sources[i] = (wraps ? source_of(lower) : source_of(upper)) + source_of(column);
    residual_sources[i] = (wraps ? lower.residual : upper.residual) + column.residual;
    if (i == 0) fetch(batch, 0), fetch(batch, 1);
  }
  const int stage_count = job.post.is_active() || (kResidual && job.residual_is_post) ? 2 : 1;
  wait_for_earlier_kernels();

#pragma unroll 1
  for (int round = batch; round < part.channels; round += U * step) {
    T loaded[U][V], residuals[U][V];
    auto exists = [&](int u) { return u == 0 || round + u * step < part.channels; };
#pragma unroll
    for (int u = 0; u < U; ++u) {
      const T* from = exists(u) ? x + u * own.x_step : x;
      const bool has_residual = kResidual && round + u * step < residual_channels;
#pragma unroll
      for (int i = 0; i < V; ++i) {
        loaded[u][i] = __ldg(offset_by(from, sources[i]));
        residuals[u][i] =
            has_residual ? __ldg(offset_by(residual + u * own.residual_step, residual_sources[i]))
                         : T(0.0f);
      }
    }
#pragma unroll
    for (int u = 0; u < U; ++u) fetch(round, kPlanesAhead + u);
    x += U * own.x_step, residual += U * own.residual_step;

    float wide[U][V];
    auto for_each = [&](auto body) {
#pragma unroll
      for (int u = 0; u < U; ++u)
#pragma unroll
        for (int i = 0; i < V; ++i) body(wide[u][i], u, i);
    };
    float rows[U][kCoefficientRows];
    auto load_coefficients = [&](const Stage& stage, int first_channel) {
      auto load = [&](const Stage& known) {
#pragma unroll
        for (int u = 0; u < U; ++u)
#pragma unroll
          for (int row = 0; row < kCoefficientRows; ++row)
            rows[u][row] = known.coefficient(
                row, sample, first_channel + round + exists(u) * u * step, ReadAs<T>());
      };
      // Each branch leaves out the other's instructions.
      stage.coefficients ? load(stage) : load({nullptr, stage.bias});
    };
    load_coefficients(part.stage, 0);
    for_each([&](float& x, int u, int i) { x = float(loaded[u][i]); });
    // This loop is not unrolled, so that the code for the activations exists once.
#pragma unroll 1
    for (int post = 0; post < stage_count; ++post) {
      if (post) load_coefficients(job.post, part.first);
      for_each([&](float& x, int u, int) { x = fmaf(x, rows[u][kScale], rows[u][kShift]); });
      if (kResidual && job.residual_is_post == post)
        for_each([&](float& x, int u, int i) { x += float(residuals[u][i]); });
      with_activation(post ? job.post.activation : part.stage.activation, [&](auto tag) {
        for_each(
            [&](float& x, int u, int) { x = activate<tag.kValue, V == 8>(x, rows[u][kSlope]); });
      });
    }

#pragma unroll
    for (int u = 0; u < U; ++u, y += own.y_step) {
      if (!exists(u)) break;
      const Vector<T, V> result = narrowed<T>(wide[u]);
      if (first >= 0 && first <= positions - V) {
        store_vector(y, result);
        continue;
      }
#pragma unroll
      for (int i = 0; i < V; ++i)
        if (unsigned(first + i) < unsigned(positions)) y[i] = result[i];
    }
  }
}

template <class T>
void launch_planes(const FusedJob& job, const Device& device) {
  constexpr int V = kLanes<T>, kMostPlanesPerThread = 8;
  PlanesParams p{FusedPlan(job, V, 1)};
  const int period = V / std::gcd(p.plan.positions, V);
  const bool is_whole = period == 1 && is_aligned(job.y.data);
  const int vectors = ceil_div(p.plan.positions + (is_whole ? 0 : V - 1), V);
  const int64_t all_vectors = int64_t{job.samples} * job.channels() * vectors;
  const int repeats =
      int(std::clamp<int64_t>(all_vectors / kResidentThreads, 2, kMostPlanesPerThread));
  p.vectors = vectors, p.element_bytes = sizeof(T);
  unsigned blocks = 0;
  job.for_each_part([&](const Part& part) {
    if (&part == &job.x && job.resample == kLinear) return;
    const int batches = std::min(ceil_div(part.channels, repeats * period) * period, part.channels);
    const int64_t threads = int64_t{job.samples} * batches * vectors;
    require(threads <= INT_MAX, "the tensor is too large for one launch");
    p.parts[p.part_count++] = {
        part,
        &part == &job.x,
        batches,
        std::exchange(blocks, blocks + ceil_div<unsigned>(threads, kThreads)),
        unsigned(threads),
        batches * part.view.block_step,
        batches * job.residual.block_step,
        batches * job.y.block_step};
  });
  if (job.residual.data)
    return launch_dependent<PlanesParams, fused_planes_kernel<T, true>>(p, device, blocks,
                                                                        kThreads);
  launch_dependent<PlanesParams, fused_planes_kernel<T, false>>(p, device, blocks, kThreads);
}

}  // namespace

bool try_fused_planes(const FusedJob& job, const Device& device) {
  constexpr int kLeastPositions = 16;  // Smaller planes have hardly a whole vector.
  constexpr int kLeastWidth = 8;       // A vector must fit in two rows.
  if (job.y.block != 1 || job.resample == kUnpool || job.intermediate.data ||
      job.output_channels > job.channels())
    return false;
  const bool resizes = job.resample == kLinear, has_other_parts = !resizes || job.skip.channels;
  if (resizes && (job.residual.data || job.has_border())) return false;
  if (has_other_parts && (job.x.view.block != 1 || volume(job.output_size()) < kLeastPositions ||
                          job.border[2].out < kLeastWidth))
    return false;
  if (resizes) resize_planes(job, device);
  if (!has_other_parts) return true;
  with_stage_type(job.dtype, [&](auto type) { launch_planes<decltype(type)>(job, device); });
  return true;
}

}  // namespace unpool::cuda
