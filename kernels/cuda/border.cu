// Pads a channels-last tensor in place: its interior is there already, and the border is written.
#include "core/kernels.h"
#include "cuda/dependent_launch.cuh"

namespace unpool::cuda {
namespace {

// The border is cut into three shells, so that each position is in one. Shell k holds those that
// are outside along axis k, and inside along the axes before it.
struct Shells {
  void* y;
  Axes<Border> border;
  Axes<Axes<Divisor>> size;  // of each shell
  Axes<unsigned> count;
  Axes<Divisor> block;
  Axes<int> block_step, inner_step;  // in positions: between blocks, and within one
  int64_t sample_step;
  Divisor words, positions;  // of one position, and of the border of one sample
  unsigned total;
};

template <class Word>
__global__ void __launch_bounds__(kThreads) border_kernel(const Shells shells) {
  wait_for_earlier_kernels();
  unsigned sample = blockIdx.x * kThreads + threadIdx.x;
  if (sample >= shells.total) return;
  const int word = shells.words.take(sample);
  unsigned rest = shells.positions.take(sample);
  int shell = 0;
  while (rest >= shells.count[shell]) rest -= shells.count[shell++];
  int64_t to = 0, from = 0;
  for (int axis = 2; axis >= 0; --axis) {
    const Border& border = shells.border[axis];
    int at = shells.size[shell][axis].take(rest);
    if (axis < shell) at += border.pad;
    if (axis == shell && at >= border.pad) at += border.last + 1;
    auto offset = [&](unsigned position) {
      const int inner = shells.block[axis].take(position);
      return position * shells.block_step[axis] + inner * shells.inner_step[axis];
    };
    to += offset(at);
    from += offset(border.source(at) + border.pad);
  }
  Word* y = static_cast<Word*>(shells.y) + sample * shells.sample_step * shells.words.value + word;
  y[to * shells.words.value] = y[from * shells.words.value];
}

template <class Word>
void fill(const BorderJob& job, const Device& device) {
  Shells shells{job.y, job.border};
  unsigned positions = 0;
  for (int shell = 0; shell < 3; ++shell) {
    shells.count[shell] = 1;
    for (int axis = 0; axis < 3; ++axis) {
      const int all = job.border[axis].out, inside = job.border[axis].last + 1;
      const int size = axis < shell ? inside : axis == shell ? all - inside : all;
      shells.size[shell][axis] = std::max(size, 1);
      shells.count[shell] *= size;
    }
    positions += shells.count[shell];
  }
  if (positions == 0) return;
  int block_step = volume(job.block), inner_step = 1;
  for (int axis = 2; axis >= 0; --axis) {
    shells.block[axis] = job.block[axis];
    shells.block_step[axis] = block_step, shells.inner_step[axis] = inner_step;
    block_step *= job.border[axis].out / job.block[axis], inner_step *= job.block[axis];
  }
  shells.sample_step = block_step;
  shells.words = job.position_bytes / sizeof(Word);
  shells.positions = positions;
  const int per_sample = int(positions * shells.words.value), most = int(kMaxElements / per_sample);
  for (int64_t first = 0; first < job.samples; first += most) {
    shells.y = static_cast<char*>(job.y) + first * shells.sample_step * job.position_bytes;
    shells.total = unsigned(std::min<int64_t>(most, job.samples - first)) * per_sample;
    launch_dependent<Shells, border_kernel<Word>>(
        shells, device, ceil_div<unsigned>(shells.total, kThreads), kThreads);
  }
}

}  // namespace

void fill_border(const BorderJob& job, const Device& device) {
  if (job.position_bytes % 16 == 0 && is_aligned(job.y)) return fill<uint4>(job, device);
  job.position_bytes % 4 == 0 && is_aligned(job.y, 4) ? fill<uint32_t>(job, device)
                                                      : fill<uint16_t>(job, device);
}

}  // namespace unpool::cuda
