#pragma once

#include "core/operator.h"
#include "core/window.h"

namespace unpool {

// The map of one reflection-padded axis (see core/remap.h). A negative pad crops after reflecting.
struct Reflection {
  static constexpr int kUsualCopies = 1;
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

  UNPOOL_SHARED Copies copies(int i) const {
    // A position that is cropped away wraps past `out`. The end elements are not mirrored.
    unsigned before = unsigned(pad) - i, same = unsigned(pad) + i, after = same + 2u * (last - i);
    bool has_before = i > 0 && i <= pad && before < unsigned(out), has_same = same < unsigned(out);
    bool has_after = i < last && after < unsigned(out);
    return {has_before + has_same + has_after,
            int(has_before ? before
                : has_same ? same
                           : after),
            int(has_before && has_same ? same : after), int(after - same)};
  }
};

}  // namespace unpool
