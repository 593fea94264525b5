#pragma once

#include "core/operator.h"
#include "core/window.h"

namespace unpool {

// The map of one reflection-padded axis (see core/remap.h). A negative pad crops after reflecting.
struct Reflection {
  static constexpr int kParts = 3;
  int last, pad, out;  // the input's last position; the pad before it; the output's size

  static void check(const Pads& pads, int axis, int64_t size) {
    require(size > 0, "the unpadded tensor would have a spatial axis of size ", size);
    for (int pad : {pads.begin[axis], pads.end[axis]}) {
      require(pad < size, "a pad of ", pad, " needs an axis longer than ", size);
      require(size + std::abs(int64_t{pad}) <= INT_MAX, "a pad of ", pad, " on an axis of size ",
              size, " is past the limit of ", INT_MAX);
    }
  }

  UNPOOL_SHARED int source(int o) const {
    int i = o < pad ? pad - o : o - pad;
    return i <= last ? i : last - (i - last);
  }

  UNPOOL_SHARED Span targets(int i, int part) const {
    int64_t o = int64_t{pad} + (part == 0 ? -i : part == 1 ? i : 2 * int64_t{last} - i);
    bool is_edge = (part == 0 && i == 0) || (part == 2 && i == last);  // not mirrored
    return is_edge || o < 0 || o >= out ? Span{0, 0} : Span{int(o), int(o) + 1};
  }
};

}  // namespace unpool
