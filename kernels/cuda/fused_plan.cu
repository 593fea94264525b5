#include "core/kernels.h"
#include "cuda/fused_plan.cuh"

namespace unpool::cuda {
namespace {

bool has_vectors(const View& view, int lanes) {
  return !view.data ||
         (view.block == View::kChannelsLast && view.channels % lanes == 0 && is_aligned(view.data));
}

// Whether each part begins at a whole vector of the concatenation.
bool has_aligned_parts(const FusedJob& job, int lanes) {
  bool aligned = true;
  job.for_each_part([&](const Part& part) { aligned &= part.first % lanes == 0; });
  return aligned;
}

}  // namespace

bool loads_vectors(const FusedJob& job, int lanes) {
  bool vectors = has_vectors(job.residual, lanes);
  job.for_each_part([&](const Part& part) { vectors &= has_vectors(part.view, lanes); });
  return vectors && job.phase_step % lanes == 0 &&
         (!job.residual.data || has_aligned_parts(job, lanes)) && is_aligned(job.codes, lanes);
}

bool stores_vectors(const FusedJob& job, int lanes) {
  return has_vectors(job.y, lanes) && has_vectors(job.intermediate, lanes) &&
         has_aligned_parts(job, lanes);
}

FusedPlan::FusedPlan(const FusedJob& given, int lanes, int unroll) : job(given) {
  plan_geometry();
  x_part = job.x.first > 0;
  parts[x_part] = job.x, parts[!x_part] = job.skip;
  const int second = job.x.first + job.skip.first;
  first_part_groups = second ? ceil_div(second, lanes) : INT_MAX;
  const int groups = ceil_div(second, lanes) + ceil_div(job.output_channels - second, lanes);

  // Where a tensor is channels first, a warp runs along its rows.
  const bool planar_input = job.x.view.block == 1;
  const bool planar_output = job.y.data ? job.y.block == 1 : planar_input;
  positions_first = planar_input || planar_output;
  int most_groups = !positions_first ? kMaxGroups : planar_input && planar_output ? 2 : 4;
  // With 16 positions and two groups, a warp both loads and stores whole 32-byte sectors.
  if (planar_input && !planar_output) most_groups = 16;
  while (most_groups < kMaxGroups && kThreads / (2 * most_groups) >= positions) most_groups *= 2;
  // Narrow tiles leave fewer partial statistics to merge.
  if (job.norm.result && !positions_first) most_groups = 8;
  tiles = ceil_div(groups, most_groups);
  block_groups = ceil_div<int>(groups, tiles.value);
  block_positions = std::min(kThreads / block_groups, kTablePositions / unroll);
  if (positions_first && block_positions > 32) block_positions -= block_positions % 32;
  fast = positions_first ? block_positions : block_groups;

  // A block's set-up should serve several rounds of positions, as long as the GPU stays full.
  constexpr int kEnoughBlocks = 2000;
  const int round = block_positions * unroll;
  const int64_t columns = int64_t{job.samples} * tiles.value, rounds = ceil_div(positions, round);
  const int64_t rounds_per_block =
      job.norm.result ? ceil_div(rounds, std::max<int64_t>(kStatisticsBlocks / columns, 1))
                      : std::clamp<int64_t>(rounds * columns / kEnoughBlocks, 1, 8 / unroll);
  positions_per_chunk = int(std::min<int64_t>(rounds_per_block * round, positions));
  positions_per_table = kTablePositions / round * round;
  chunks = ceil_div(positions, positions_per_chunk);
  // What the kernel before wrote or read last is still in the cache. The statistics run backwards
  // over a convolution's output, so the pass that applies them runs forwards.
  reversed = !job.x.stage.sample_step && !job.post.sample_step;
}

void FusedPlan::plan_geometry() {
  const Axes<int> out = job.output_size();
  const bool unpools = job.resample == kUnpool, spreads = job.resample == kDepthToSpace;
  positions = volume(out);
  first_axis = 2;
  for (int axis = 2; axis >= 0; --axis) {
    const Window& window = job.windows[axis];
    if (out[axis] > 1 || job.border[axis].last > 0 || job.nearest[axis].last > 0 ||
        (unpools && (window.kernel > 1 || window.pad > 0)) || (spreads && job.block[axis] > 1))
      first_axis = axis;
    size[axis] = out[axis];
    stride[axis] = unpools ? window.stride : spreads ? job.block[axis] : 1;
    overlap[axis] = unpools ? ceil_div(window.kernel, window.stride) : 1;
  }
  windows = volume(overlap);
  for (int i = 0; i < windows && unpools; ++i) {
    const int rest = windows - 1 - i;
    const Axes<int> back{
        {rest / overlap[2] / overlap[1], rest / overlap[2] % overlap[1], rest % overlap[2]}};
    window_offset[i] = -job.x.view.offset(back);
    window_code[i] = 0;
    for (int axis = 0; axis < 3; ++axis)
      window_code[i] =
          window_code[i] * job.windows[axis].kernel + back[axis] * job.windows[axis].stride;
  }
}

}  // namespace unpool::cuda
