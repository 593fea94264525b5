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
  int64_t to = 0, from = 0, step = 1;
  for (int axis = 2; axis >= 0; --axis) {
    const Border& border = shells.border[axis];
    int at = shells.size[shell][axis].take(rest);
    if (axis < shell) at += border.pad;
    if (axis == shell && at >= border.pad) at += border.last + 1;
    to += at * step;
    from += (border.source(at) + border.pad) * step;
    step *= border.out;
  }
  Word* y = static_cast<Word*>(shells.y) + sample * step * shells.words.value + word;
  y[to * shells.words.value] = y[from * shells.words.value];
}

template <class Word>
void fill(const Layer& layer, void* y, const Device& device) {
  Shells shells{y};
  unsigned positions = 0;
  for (int shell = 0; shell < 3; ++shell) {
    shells.border[shell] = layer.border_along(shell);
    shells.count[shell] = 1;
    for (int axis = 0; axis < 3; ++axis) {
      const int size = (axis == shell ? 0 : layer.out[axis]) +
                       (axis < shell ? 0 : int(layer.border.total(axis)));
      shells.size[shell][axis] = std::max(size, 1);
      shells.count[shell] *= size;
    }
    positions += shells.count[shell];
  }
  shells.words = layer.out_channels * element_size(layer.dtype) / sizeof(Word);
  shells.positions = positions;
  const int per_sample = int(positions * shells.words.value), most = int(kMaxElements / per_sample);
  const int64_t sample_bytes = layer.bytes(layer.bordered(), layer.out_channels) / layer.samples;
  for (int64_t first = 0; first < layer.samples; first += most) {
    shells.y = static_cast<char*>(y) + first * sample_bytes;
    shells.total = unsigned(std::min<int64_t>(most, layer.samples - first)) * per_sample;
    launch_dependent<Shells, border_kernel<Word>>(
        shells, device, ceil_div<unsigned>(shells.total, kThreads), kThreads);
  }
}

}  // namespace

void fill_border(const Layer& layer, void* y, const Device& device) {
  const bool has_vectors =
      layer.out_channels * element_size(layer.dtype) % 16 == 0 && is_aligned(y);
  has_vectors ? fill<uint4>(layer, y, device) : fill<uint16_t>(layer, y, device);
}

}  // namespace unpool::cuda
