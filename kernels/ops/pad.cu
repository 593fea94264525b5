#include "core/kernels.h"
#include "core/remap.h"
#include "ops/padding.h"

namespace unpool {

template <>
constexpr bool cpu::kUnitSteps<Reflection> = true;
template <>
constexpr bool cpu::kUnitSteps<Border> = true;

namespace {

template <bool kGrad>
void run_pad(const Padding& padding, const Job& job, const Device& device) {
  Axes<Border> borders;
  Axes<Reflection> reflections;  // the most common case has kernels of its own
  bool reflects_once = true;
  for (int axis = 0; axis < 3; ++axis) {
    const int size = (kGrad ? job.out : job.in)[axis];
    const Border& border = borders[axis] = padding.along(axis, size);
    reflections[axis] = {border.last, border.pad, border.out};
    reflects_once &= padding.reflects_once(axis, size);
  }
  if (job.stage.is_active()) {
    FusedJob fused = FusedJob::staged_copy(job);
    fused.border = borders;
    UNPOOL_LAUNCH(device, fused_pass, fused)
    return;
  }
  auto launch = [&](const auto& maps) {
    kGrad ? remap_grad(job, maps, device) : remap(job, maps, device);
  };
  reflects_once ? launch(reflections) : launch(borders);
}

template <bool kGrad>
class Pad : public Operator {
 public:
  explicit Pad(const Attributes& attributes) : padding_(attributes) {
    require(attributes.has("pads"), "attribute 'pads' is required");
  }

  std::optional<SizeRule> default_size(int axis) const override {
    return SizeRule{1, padding_.pads.total(axis) * (kGrad ? -1 : 1)};
  }

  int slabs_read(int, int, int) const override { return kGrad ? 0 : 1; }

  void check(int axis, int in, int out) const override { padding_.check(axis, kGrad ? out : in); }

  void run(const Job& job, const Device& device) const override {
    run_pad<kGrad>(padding_, job, device);
  }

 private:
  Padding padding_;
};

// TensorRT shows a running plugin only shapes, so the pads must follow from the two sizes.
template <bool kGrad>
class PadToSize : public Operator {
 public:
  explicit PadToSize(const Attributes& attributes)
      : padding_(attributes),
        align_(attributes.per_axis("align", kStart, Axes<int>{})),
        margins_(attributes.per_axis("margins", INT_MIN, Axes<int>{})) {
    for (int axis = 0; axis < 3; ++axis) {
      if (axis < 3 - attributes.spatial_rank()) align_[axis] = kStart, margins_[axis] = 0;
      require(align_[axis] <= kEnd, "attribute 'align' must be at most 3, not ", align_[axis]);
    }
  }

  int slabs_read(int, int, int) const override { return kGrad ? 0 : 1; }

  void check(int axis, int in, int out) const override {
    Padding padding = padding_;
    set_pads(padding, axis, in, out);
    padding.check(axis, kGrad ? out : in);
  }

  void run(const Job& job, const Device& device) const override {
    Padding padding = padding_;
    for (int axis = 0; axis < 3; ++axis) set_pads(padding, axis, job.in[axis], job.out[axis]);
    run_pad<kGrad>(padding, job, device);
  }

 private:
  enum Align { kStart, kCenterLow, kCenterHigh, kEnd };

  void set_pads(Padding& padding, int axis, int64_t in, int64_t out) const {
    const int64_t total = kGrad ? in - out : out - in, margin = margins_[axis];
    const int64_t choices[] = {margin, total >> 1, total - (total >> 1), total - margin};
    const int64_t begin = choices[align_[axis]];
    const bool may_crop = padding.mode == kReflect || padding.mode == kReplicate;
    for (int64_t pad : {begin, total - begin}) {
      require(std::abs(pad) <= INT_MAX, "a pad of ", pad, " is past the limit of ", INT_MAX);
      require(pad >= 0 || may_crop, "a pad of ", pad, " would crop, which needs mode 0 or 1");
    }
    padding.pads.begin[axis] = int(begin);
    padding.pads.end[axis] = int(total - begin);
  }

  Padding padding_;
  Axes<int> align_, margins_;
};

constexpr unpool_attribute_info kAlign{
    "align", UNPOOL_INTS,
    "Where the unpadded axis lies: 0 (default) at the start, 1 in the middle with the larger pad "
    "after it, 2 in the middle with the larger pad before it, or 3 at the end."};
constexpr unpool_attribute_info kMargins{
    "margins", UNPOOL_INTS,
    "The fixed pad before an axis with `align` 0, or after one with `align` 3. Default 0."};
constexpr unpool_attribute_info kPads{
    "pads", UNPOOL_INTS, "All beginnings, then all ends. A negative one crops. Required."};

}  // namespace

Definition reflection_pad() {
  return {"ReflectionPad",
          "Mirrors each axis about its first and last element.",
          {kX},
          {kY},
          {kPads},
          all_types(),
          create<Pad<false>>};
}

Definition reflection_pad_grad() {
  return {"ReflectionPadGrad",
          "Adds each element of `dy` to the element that it was copied from.",
          {kDy},
          {kDx},
          {kPads},
          float_types(),
          create<Pad<true>>};
}

Definition border_pad() {
  return {"BorderPad",
          "Pads each axis with copies of its own elements.",
          {kX},
          {kY},
          {kBorderPads, kPadMode},
          all_types(),
          create<Pad<false>>};
}

Definition border_pad_grad() {
  return {"BorderPadGrad",
          "Adds each element of `dy` to the element that it was copied from.",
          {kDy},
          {kDx},
          {kBorderPads, kPadMode},
          float_types(),
          create<Pad<true>>};
}

Definition pad_to_size() {
  return {"PadToSize",
          "`BorderPad` with pads that are known only at run time: they bring `x` to a given size.",
          {kX, kSize},
          {kY},
          {kOutputSize, kPadMode, kAlign, kMargins},
          all_types(),
          create<PadToSize<false>>};
}

Definition pad_to_size_grad() {
  return {"PadToSizeGrad",
          "Adds each element of `dy` to the element that it was copied from. The size is that of "
          "the forward input.",
          {kDy, kSize},
          {kDx},
          {kOutputSize, kPadMode, kAlign, kMargins},
          float_types(),
          create<PadToSize<true>>};
}

}  // namespace unpool
