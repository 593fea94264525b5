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
class Pad : public Operator {
 public:
  explicit Pad(const Attributes& attributes) : padding_(attributes) {
    require(attributes.has("pads"), "attribute 'pads' is required");
  }

  std::optional<SizeRule> default_size(int axis) const override {
    return SizeRule{1, padding_.pads.total(axis) * (kGrad ? -1 : 1)};
  }

  void check(int axis, int in, int out) const override { padding_.check(axis, kGrad ? out : in); }

  void run(const Job& job, const Device& device) const override {
    Axes<Border> borders;
    Axes<Reflection> reflections;  // the most common mode has kernels of its own
    for (int axis = 0; axis < 3; ++axis) {
      const Border& border = borders[axis] = padding_.along(axis, (kGrad ? job.out : job.in)[axis]);
      reflections[axis] = {border.last, border.pad, border.out};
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
    padding_.mode == kReflect ? launch(reflections) : launch(borders);
  }

 private:
  Padding padding_;
};

constexpr unpool_attribute_info kPads{
    "pads", UNPOOL_INTS,
    "All beginnings, then all ends. Each is less than its axis; a negative one crops. Required."};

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

}  // namespace unpool
