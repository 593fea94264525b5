// The maps of one padded axis (see core/remap.h).
#pragma once

#include "core/window.h"

namespace unpool {

// Mirrors the axis about its end elements. A negative pad crops after reflecting.
struct Reflection {
  static constexpr int kUsualCopies = 1;
  int last, pad, out;  // the input's last position; the pad before it; the output's size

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

// Numbered as in the attribute "mode".
enum PadMode { kReflect, kReplicate, kCircular, kSymmetric };

// Pads the axis in any mode.
struct Border {
  static constexpr int kUsualCopies = 1;
  int last, pad, out;
  PadMode mode;

  UNPOOL_SHARED bool is_inside(int o) const { return unsigned(o - pad) <= unsigned(last); }

  UNPOOL_SHARED int source(int o) const {
    const int i = o - pad;
    if (mode == kCircular) return is_inside(o) ? i : wrapped(i, last + 1);
    const int repeated = mode == kSymmetric;  // the end element is mirrored too
    if (i < 0) return mode == kReplicate ? 0 : -i - repeated;
    if (i > last) return mode == kReplicate ? last : last - (i - last) + repeated;
    return i;
  }

  UNPOOL_SHARED Copies copies(int i) const {
    if (mode == kReflect) return Reflection{last, pad, out}.copies(i);
    const int same = pad + i, size = last + 1;
    if (mode == kReplicate) {
      const int begin = i == 0 || same < 0 ? 0 : same;
      const int end = i == last || same >= out ? out : same + 1;
      return Copies::in({begin, end > begin ? end : begin});
    }
    if (mode == kCircular) {
      const int first = same % size;
      return {(out - 1 - first) / size + 1, first, int(unsigned(first) + size), size};
    }
    const unsigned after = unsigned(same) + 2u * (last - i) + 1;
    const bool has_before = i < pad, has_after = after < unsigned(out);
    return {has_before + 1 + has_after, has_before ? pad - 1 - i : same,
            has_before ? same : int(after), int(after - same)};
  }

 private:
  UNPOOL_SHARED_CALL static int wrapped(int i, int size) {
    const int rest = i % size;
    return rest < 0 ? rest + size : rest;
  }
};

}  // namespace unpool
