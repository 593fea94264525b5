#include "core/remap.h"
#include "ops/reflection.h"

namespace unpool {

template <>
constexpr bool cpu::kUnitSteps<Reflection> = true;

namespace {

template <bool kGrad>
class ReflectionPad : public Operator {
 public:
  explicit ReflectionPad(const Attributes& attributes) : pads_(attributes.pads(INT_MIN)) {
    require(attributes.has("pads"), "attribute 'pads' is required");
  }

  std::optional<SizeRule> default_size(int axis) const override {
    return SizeRule{1, kGrad ? -pads_.total(axis) : pads_.total(axis)};
  }

  void check(int axis, int in, int out) const override {
    Reflection::check(pads_, axis, kGrad ? out : in);
  }

  void run(const Job& job, const Device& device) const override {
    const Axes<int>&plain = kGrad ? job.out : job.in, &padded = kGrad ? job.in : job.out;
    Axes<Reflection> maps;
    for (int axis = 0; axis < 3; ++axis)
      maps[axis] = {plain[axis] - 1, pads_.begin[axis], padded[axis]};
    kGrad ? remap_grad(job, maps, device) : remap(job, maps, device);
  }

 private:
  Pads pads_;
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
          create<ReflectionPad<false>>};
}

Definition reflection_pad_grad() {
  return {"ReflectionPadGrad",
          "Adds each element of `dy` to the element that it was copied from.",
          {kDy},
          {kDx},
          {kPads},
          float_types(),
          create<ReflectionPad<true>>};
}

}  // namespace unpool
