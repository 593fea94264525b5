// Turns indices and codes into positions within a plane, and refuses the bad ones.
//
// reader.row(d, h) serves one row of windows. It is called with the slot of an entry and the number
// of its window in that row, and is small enough to live in registers.
#pragma once

#include <vector>

#include "core/error.h"
#include "cpu/rows.h"

namespace unpool::cpu {

inline bool holds(Span span, int at) { return at >= span.begin && at < span.end; }

[[noreturn]] __attribute__((noinline)) inline void refuse_in_window(const char* kind, int value) {
  fail(kind, " ", value, " is out of range for its window");
}

// Any index within the plane.
class AnyIndex {
 public:
  AnyIndex(const Job& job, int plane)
      : indices_(static_cast<const int64_t*>(job.indices)), plane_(plane) {}
  AnyIndex(const Job& job, const Windows&) : AnyIndex(job, volume(job.out)) {}

  AnyIndex row(int, int) const { return *this; }

  int operator()(size_t slot, int = 0) const {
    int64_t index = indices_[slot];
    if (uint64_t(index) >= uint64_t(plane_)) refuse(index, plane_);
    return int(index);
  }

 private:
  [[noreturn]] __attribute__((noinline)) static void refuse(int64_t index, int plane) {
    fail("index ", index, " is out of range for a plane of ", plane, " elements");
  }

  const int64_t* indices_;
  int plane_;
};

// An index within the extent of its window.
class WindowIndex {
 public:
  WindowIndex(const Job& job, const Windows& windows) : any_(job, windows), size_(job.out) {
    for (int axis = 0; axis < 3; ++axis) {
      const Window& window = windows[axis];
      extents_[axis].resize(window.count);
      for (int j = 0; j < window.count; ++j)
        extents_[axis][j] = {window.dilation > 1 ? window.origin(j) : window.taps(j).begin,
                             window.taps(j).end};
      inverses_[axis] = (uint64_t{1} << 63) / size_[axis] + 1;
    }
  }

  auto row(int d, int h) const {
    return [any = any_, size = size_, inverses = inverses_, ds = extents_[0][d],
            hs = extents_[1][h], ws = extents_[2].data()](size_t slot, int w) {
      int index = any(slot), row = divide(index, inverses[2]), layer = divide(row, inverses[1]);
      if (!holds(ds, layer) || !holds(hs, row - layer * size[1]) ||
          !holds(ws[w], index - row * size[2]))
        refuse_in_window("index", index);
      return index;
    };
  }

 private:
  // Exact for operands of 31 bits.
  static int divide(int n, uint64_t inverse) {
    return int((unsigned __int128)inverse * (2 * uint64_t(n)) >> 64);
  }

  AnyIndex any_;
  Axes<int> size_;
  Axes<uint64_t> inverses_;
  Axes<std::vector<Span>> extents_;
};

// A code that names a tap inside the plane.
class Code {
 public:
  Code(const Job& job, const Windows& windows)
      : codes_(static_cast<const uint8_t*>(job.indices)), windows_(windows) {
    const auto& [deep, high, wide] = windows.axis;
    for (int axis = 0; axis < 3; ++axis) whole_[axis] = whole_windows(windows[axis]);
    for (int d = 0; d < deep.kernel; ++d) {
      for (int h = 0; h < high.kernel; ++h) {
        for (int w = 0; w < wide.kernel; ++w, ++count_) {
          taps_[count_] = {{d * deep.dilation, h * high.dilation, w * wide.dilation}};
          offsets_[count_] = offset(taps_[count_]);
        }
      }
    }
  }

  auto row(int d, int h) const {
    Span whole = holds(whole_[0], d) && holds(whole_[1], h) ? whole_[2] : Span{0, 0};
    unsigned origin =
        offset({{windows_[0].origin(d), windows_[1].origin(h), windows_[2].origin(0)}});
    return [=, codes = codes_, count = count_, stride = windows_[2].stride](size_t slot, int w) {
      int code = codes[slot];
      if (__builtin_expect(code >= count || !holds(whole, w), 0)) check(code, d, h, w);
      return int(origin + w * stride + offsets_[code]);
    };
  }

 private:
  // Wraps around outside the plane.
  unsigned offset(Axes<int> at) const {
    return (unsigned(at[0]) * windows_[1].size + at[1]) * windows_[2].size + at[2];
  }

  __attribute__((noinline)) void check(int code, int d, int h, int w) const {
    auto inside = [&](int axis, int j) {
      return holds({0, windows_[axis].size}, windows_[axis].origin(j) + taps_[code][axis]);
    };
    if (code >= count_ || !inside(0, d) || !inside(1, h) || !inside(2, w))
      refuse_in_window("code", code);
  }

  const uint8_t* codes_;
  Windows windows_;
  Axes<Span> whole_;
  int count_ = 0;
  Axes<int> taps_[256];
  unsigned offsets_[256];
};

}  // namespace unpool::cpu
