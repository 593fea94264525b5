#include <algorithm>
#include <cmath>

#include "core/remap.h"
#include "ops/reflection.h"

namespace unpool {
namespace {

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

struct PaddedNearest {
  Reflection reflection;
  Nearest nearest;
  UNPOOL_SHARED int source(int o) const { return nearest.source(reflection.source(o)); }
};

struct Sampling {
  Axes<float> ratios;
  bool exact;

  explicit Sampling(const Attributes& attributes)
      : ratios(attributes.floats("ratios")), exact(attributes.flag("exact")) {}

  Nearest along(int axis, int in, int out) const {
    float ratio = ratios[axis] > 0 ? ratios[axis] : float(in) / float(out);
    // Nothing is rounded with a power of two, while float32 holds each position and its half.
    int exponent, bits = std::frexp(ratio, &exponent) == 0.5f ? 1 - exponent : -1;
    if (bits > 7 || std::max(in, out) >= 1 << 23) bits = -1;
    return {in - 1, out, ratio, exact ? 0.5f : 0.0f, 1 / ratio, bits};
  }
};

class NearestUpsample : public Operator {
 public:
  explicit NearestUpsample(const Attributes& attributes)
      : sampling_(attributes),
        pads_(attributes.pads(INT_MIN)),
        numerators_(attributes.per_axis("scales", 1, kOnes)),
        denominators_(attributes.per_axis("scale_divisors", 1, kOnes)),
        scaled_(attributes.has("scales")) {}

  std::optional<SizeRule> default_size(int axis) const override {
    if (!scaled_) return {};
    return SizeRule{numerators_[axis], 0, denominators_[axis]};
  }

  int64_t margin(int axis) const override { return pads_.total(axis); }

  void check(int axis, int in, int out) const override {
    require_not_empty(in, "input");
    int64_t upsampled = out - pads_.total(axis);
    require(upsampled > 0, "the output would have a spatial axis of size ", upsampled);
    Reflection::check(pads_, axis, upsampled);
  }

  void run(const Job& job, const Device& device) const override {
    Axes<PaddedNearest> maps;
    for (int axis = 0; axis < 3; ++axis) {
      int upsampled = int(job.out[axis] - pads_.total(axis));
      maps[axis] = {{upsampled - 1, pads_.begin[axis], job.out[axis]},
                    sampling_.along(axis, job.in[axis], upsampled)};
    }
    remap(job, maps, device);
  }

 private:
  Sampling sampling_;
  Pads pads_;
  Axes<int> numerators_, denominators_;
  bool scaled_;
};

class NearestUpsampleGrad : public Operator {
 public:
  explicit NearestUpsampleGrad(const Attributes& attributes) : sampling_(attributes) {}

  void check(int, int in, int out) const override {
    require_not_empty(in, "input");
    require_not_empty(out, "output");
  }

  void run(const Job& job, const Device& device) const override {
    Axes<Nearest> maps;
    for (int axis = 0; axis < 3; ++axis)
      maps[axis] = sampling_.along(axis, job.out[axis], job.in[axis]);
    remap_grad(job, maps, device);
  }

 private:
  Sampling sampling_;
};

constexpr unpool_attribute_info kRatios{
    "ratios", UNPOOL_FLOATS,
    "r per axis: 1 / scale factor. 0, the default, takes the size before upsampling over the size "
    "after."};
constexpr unpool_attribute_info kExact{"exact", UNPOOL_INT,
                                       "1 samples at j + 0.5, as `nearest-exact`. Default 0."};

}  // namespace

Definition nearest_upsample() {
  return {"NearestUpsample",
          "Output j copies input min(floor(j * r), in - 1), computed in float32.",
          {kX, kSize},
          {kY},
          {kOutputSize,
           {"scales", UNPOOL_INTS,
            "Where no size is given, it is floor(in * `scales` / `scale_divisors`)."},
           {"scale_divisors", UNPOOL_INTS, "Default 1."},
           kRatios,
           kExact,
           {"pads", UNPOOL_INTS, "A `ReflectionPad` of the result, in the same pass. Default 0."}},
          all_types(),
          create<NearestUpsample>};
}

Definition nearest_upsample_grad() {
  return {"NearestUpsampleGrad",
          "Adds each element of `dy` to the element that it was copied from. The size is that of "
          "the forward input.",
          {kDy, kSize},
          {kDx},
          {kOutputSize, kRatios, kExact},
          float_types(),
          create<NearestUpsampleGrad>};
}

}  // namespace unpool
