// Linear interpolation along one axis, in the float32 arithmetic of PyTorch's kernels.
#pragma once

#include "core/job.h"

namespace unpool {

// Numbered as in the attribute "coordinates", and named as in ONNX's Resize.
enum Coordinates { kHalfPixel, kPytorchHalfPixel, kAlignCorners, kAsymmetric };

// An output is (1 - weight) * x[first] + weight * x[second].
struct LinearTaps {
  int first, second;
  float weight;

  // Where both taps are one element they share its weight, as 0 times infinity would be NaN.
  UNPOOL_SHARED float shared_weight() const { return second > first ? weight : 0.5f; }
};

struct Linear {
  int last;  // the input's last position
  float ratio, shift;

  // A `ratio` of 0 stands for that of the two sizes.
  static Linear between(int in, int out, float ratio, Coordinates coordinates) {
    if (out == 1 && (coordinates == kPytorchHalfPixel || coordinates == kAlignCorners))
      return {in - 1, 0, 0};
    if (coordinates == kAlignCorners) return {in - 1, float(in - 1) / float(out - 1), 0};
    return {in - 1, ratio > 0 ? ratio : float(in) / float(out),
            coordinates == kAsymmetric ? 0 : 0.5f};
  }

  // Whether each output is one input, so that the axis needs no second tap.
  UNPOOL_SHARED bool is_copy() const { return ratio == 1 || last == 0; }

  UNPOOL_SHARED LinearTaps taps(int o) const {
    if (is_copy()) return {o < last ? o : last, o < last ? o : last, 0};
    const float position = fmaxf(fmaf(ratio, float(o) + shift, -shift), 0);
    const int first = int(fminf(position, float(kMaxElements)));
    if (first >= last) return {last, last, 0};
    return {first, first + 1, position - float(first)};
  }
};

}  // namespace unpool
