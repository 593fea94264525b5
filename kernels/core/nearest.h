#pragma once

#include "core/window.h"

namespace unpool {

// The map of one axis (see core/remap.h), in the float32 arithmetic of PyTorch's CUDA kernel.
struct Nearest {
  static constexpr int kUsualCopies = 4;
  int last, out;  // the input's last position; the output's size
  float ratio, shift, inverse;
  int bits;  // if not negative, the formula comes to o >> bits

  UNPOOL_SHARED int source(int o) const {
    if (bits >= 0) return o >> bits < last ? o >> bits : last;
    float position = (float(o) + shift) * ratio;
    int i = int(position < float(kMaxElements) ? position : float(kMaxElements));
    return i < last ? i : last;
  }

  UNPOOL_SHARED Copies copies(int i) const { return Copies::in({first_at(i), first_at(i + 1)}); }

 private:
  // The first output whose source is at least i. The estimate is off by rounding only.
  UNPOOL_SHARED int first_at(int i) const {
    if (i == 0 || i > last) return i == 0 ? 0 : out;
    if (bits >= 0) return i << bits < out ? i << bits : out;
    float estimate = float(i) * inverse - shift + 0.999f;
    int o = estimate < float(out) ? int(estimate) : out;
    if (o > out) o = out;
    while (o > 0 && source(o - 1) >= i) --o;
    while (o < out && source(o) < i) ++o;
    return o;
  }
};

}  // namespace unpool
