// The attributes of nearest upsampling, which the plain and the fused operators share.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/nearest.h"
#include "core/operator.h"

namespace unpool {

struct Sampling {
  Axes<float> ratios;
  bool exact, has_scales;
  Axes<int> numerators, denominators;

  explicit Sampling(const Attributes& attributes)
      : ratios(attributes.floats("ratios")),
        exact(attributes.flag("exact")),
        has_scales(attributes.has("scales")),
        numerators(attributes.per_axis("scales", 1, kOnes)),
        denominators(attributes.per_axis("scale_divisors", 1, kOnes)) {}

  std::optional<SizeRule> scaled_size(int axis) const {
    if (!has_scales) return {};
    return SizeRule{numerators[axis], 0, denominators[axis]};
  }

  Nearest along(int axis, int in, int out) const {
    float ratio = ratios[axis] > 0 ? ratios[axis] : float(in) / float(out);
    // Nothing is rounded with a power of two, while float32 holds each position and its half.
    int exponent, bits = std::frexp(ratio, &exponent) == 0.5f ? 1 - exponent : -1;
    if (bits > 7 || std::max(in, out) >= 1 << 23) bits = -1;
    return {in - 1, out, ratio, exact ? 0.5f : 0.0f, 1 / ratio, bits};
  }
};

constexpr unpool_attribute_info kScales{
    "scales", UNPOOL_INTS,
    "Where no size is given, it is floor(in * `scales` / `scale_divisors`)."};
constexpr unpool_attribute_info kScaleDivisors{"scale_divisors", UNPOOL_INTS, "Default 1."};
constexpr unpool_attribute_info kRatios{
    "ratios", UNPOOL_FLOATS,
    "r per axis: 1 / scale factor. 0, the default, takes the size before upsampling over the size "
    "after."};
constexpr unpool_attribute_info kExact{"exact", UNPOOL_INT,
                                       "1 samples at j + 0.5, as `nearest-exact`. Default 0."};

}  // namespace unpool
