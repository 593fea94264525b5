// The attributes of padding, which the plain and the fused operators share.
#pragma once

#include "core/border.h"
#include "core/operator.h"

namespace unpool {

struct Padding {
  PadMode mode;
  Pads pads;

  explicit Padding(const Attributes& attributes)
      : mode(PadMode(attributes.integer("mode", kReflect, kSymmetric))),
        pads(attributes.pads(mode == kReflect || mode == kReplicate ? INT_MIN : 0)) {}

  // Refuses an unpadded axis of a size that cannot take its pads.
  void check(int axis, int64_t size) const {
    require(size > 0, "the unpadded tensor would have a spatial axis of size ", size);
    for (int pad : {pads.begin[axis], pads.end[axis]}) {
      require(size + std::abs(int64_t{pad}) <= INT_MAX, "a pad of ", pad, " on an axis of size ",
              size, " is past the limit of ", INT_MAX);
    }
  }

  // Whether `Reflection` can map an axis of this size.
  bool reflects_once(int axis, int64_t size) const {
    return mode == kReflect && pads.begin[axis] < size && pads.end[axis] < size;
  }

  Border along(int axis, int size) const {
    return {size - 1, pads.begin[axis], int(size + pads.total(axis)), mode};
  }
};

constexpr unpool_attribute_info kBorderPads{
    "pads", UNPOOL_INTS, "All beginnings, then all ends. With modes 0 and 1 a negative one crops."};
constexpr unpool_attribute_info kPadMode{
    "mode", UNPOOL_INT,
    "0 (default) reflect, 1 replicate, 2 circular, or 3 symmetric, which mirrors the end elements "
    "too."};

}  // namespace unpool
