// Walks each plane backwards, so that the first to reach an element of x is the one that keeps it.
#include <vector>

#include "core/kernels.h"
#include "cpu/indices.h"
#include "cpu/rows.h"

namespace unpool::cpu {
namespace {

constexpr int kChannelsAtOnce = 16;  // one bit each in `taken`

template <class Word>
void gather_planes(const Job& job, int outer, Span channels, std::vector<uint16_t>& taken) {
  size_t in = volume(job.in), out = volume(job.out), inner = job.inner;
  const Word* x = static_cast<const Word*>(job.x) + outer * in * inner;
  Word* y = static_cast<Word*>(job.y) + outer * out * inner;
  AnyIndex indices(job, in);
  IndexLayout layout(job, job.out);
  taken.assign(in, 0);
  for (int o = out; o--;) {
    for (int c = channels.begin; c < channels.end; ++c) {
      int index = indices(layout.at(outer, o, c)), bit = c - channels.begin;
      Word keep = Word(taken[index] >> bit & 1) - 1;
      y[o * inner + c] = x[index * inner + c] & keep;
      taken[index] |= 1 << bit;
    }
  }
}

}  // namespace

void gather_last(const Job& job, const Device& device) {
  int groups = ceil_div(job.inner, kChannelsAtOnce);
  parallel_ranges(device, job.outer * groups, bytes_moved(job), [&](int begin, int end) {
    std::vector<uint16_t> taken;
    for (int item = begin; item < end; ++item) {
      int first = item % groups * kChannelsAtOnce;
      Span channels{first, std::min(first + kChannelsAtOnce, job.inner)};
      with_word(job.dtype, [&](auto word) {
        gather_planes<decltype(word)>(job, item / groups, channels, taken);
      });
    }
  });
}

}  // namespace unpool::cpu
