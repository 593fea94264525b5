// The maps of one padded axis (see core/remap.h).
#pragma once

#include "core/window.h"

namespace unpool {

// Mirrors the axis about its end elements, with pads that are shorter than the axis. A negative pad
// crops after reflecting.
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

// Where one element was copied to: first, first + gap, first + period, first + period + gap, ...
struct PeriodicCopies {
  int count;
  unsigned first, gap, period;

  UNPOOL_SHARED static PeriodicCopies every(unsigned step, int first, int count) {
    return {count, unsigned(first), step, 2 * step};
  }
  UNPOOL_SHARED int operator[](int k) const { return first + (k >> 1) * period + (k & 1) * gap; }
};

// Pads the axis in any mode, with pads of any length.
struct Border {
  static constexpr int kUsualCopies = 1;
  int last, pad, out;
  PadMode mode;

  UNPOOL_SHARED bool is_inside(int o) const { return unsigned(o - pad) <= unsigned(last); }

  UNPOOL_SHARED int source(int o) const {
    const int i = o - pad;
    if (mode == kCircular) return is_inside(o) ? i : wrapped(i, last + 1);
    const int repeated = mode == kSymmetric;  // the end element is mirrored too
    if (is_inside(o)) return i;
    if (mode == kReplicate) return i < 0 ? 0 : last;
    const int mirrored = i < 0 ? -i - repeated : last - (i - last) + repeated;
    return unsigned(mirrored) <= unsigned(last) ? mirrored : mirrored_again(i, last, repeated);
  }

  UNPOOL_SHARED PeriodicCopies copies(int i) const {
    const int same = pad + i, size = last + 1;
    if (mode == kReplicate || last == 0) {
      const int begin = i == 0 || same < 0 ? 0 : same;
      const int end = i == last || same >= out ? out : same + 1;
      return PeriodicCopies::every(1, begin, end > begin ? end - begin : 0);
    }
    if (mode == kCircular) {
      const int first = same % size;
      return PeriodicCopies::every(size, first, (out - 1 - first) / size + 1);
    }
    return mirror_copies(i, last, pad, out, mode == kSymmetric);
  }

 private:
  UNPOOL_SHARED_CALL static int wrapped(int i, int size) {
    const int rest = i % size;
    return rest < 0 ? rest + size : rest;
  }

  // Past the first mirror image, the axis and its image take turns.
  UNPOOL_SHARED_CALL static int mirrored_again(int i, int last, int repeated) {
    const int period = 2 * (last + repeated), phase = last ? wrapped(i, period) : 0;
    return phase <= last ? phase : period - phase - repeated;
  }

  UNPOOL_SHARED_CALL static PeriodicCopies mirror_copies(int i, int last, int pad, int out,
                                                         int repeated) {
    const unsigned period = 2u * (last + repeated);
    auto first_at = [=](int64_t o) {
      const unsigned rest = unsigned(o < 0 ? -o : o) % period;
      return o < 0 && rest ? period - rest : rest;
    };
    auto count = [=](unsigned first) {
      return first < unsigned(out) ? int((out - 1 - first) / period) + 1 : 0;
    };
    const unsigned same = first_at(int64_t{pad} + i);
    const unsigned image = first_at(int64_t{pad} - i - repeated);
    if (same == image) return PeriodicCopies::every(period, same, count(same));
    const unsigned first = same < image ? same : image, second = same < image ? image : same;
    return {count(same) + count(image), first, second - first, period};
  }
};

}  // namespace unpool
