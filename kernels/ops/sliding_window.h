// The window attributes that pooling and unpooling share.
#pragma once

#include <algorithm>

#include "core/operator.h"
#include "core/window.h"

namespace unpool {

struct SlidingWindow {
  Axes<int> kernel, stride, dilation;
  Pads pads;

  explicit SlidingWindow(const Attributes& attributes, const char* pads_name = "pads")
      : kernel(attributes.per_axis("kernel_shape", 1)),
        stride(attributes.per_axis("strides", 1, kernel)),
        dilation(attributes.per_axis("dilations", 1, kOnes)),
        pads(attributes.pads(0, pads_name)) {
    for (int axis = 0; axis < 3; ++axis) check_limit(axis, 0);
  }

  int64_t reach(int axis) const { return int64_t{kernel[axis] - 1} * dilation[axis] + 1; }

  static void check_codes(const Axes<int>& kernel) {
    require(double(kernel[0]) * kernel[1] * kernel[2] <= 256,
            "a code cannot number the taps of a window that has more than 256");
  }

  // Keeps all window arithmetic within 32 bits.
  void check_limit(int axis, int64_t size) const {
    require(size + pads.total(axis) + reach(axis) + stride[axis] + dilation[axis] <= INT_MAX,
            "an axis with its pads, window and stride is past the limit of ", INT_MAX);
  }

  Window along(int axis, int size, int count) const {
    return {size, count, kernel[axis], stride[axis], pads.begin[axis], dilation[axis]};
  }

  Windows over(const Axes<int>& size, const Axes<int>& count) const {
    return {
        {along(0, size[0], count[0]), along(1, size[1], count[1]), along(2, size[2], count[2])}};
  }

  // Their descriptions, followed by `more`.
  static std::vector<unpool_attribute_info> attributes(std::vector<unpool_attribute_info> more) {
    more.insert(more.begin(),
                {{"kernel_shape", UNPOOL_INTS, "The window's taps per axis."},
                 {"strides", UNPOOL_INTS, "The step between windows. Default `kernel_shape`."},
                 {"pads", UNPOOL_INTS, "Padding: all beginnings, then all ends. Default 0."},
                 {"dilations", UNPOOL_INTS, "The step between taps. Default 1."}});
    return more;
  }
};

constexpr unpool_attribute_info kReturnIndices{"return_indices", UNPOOL_INT,
                                               "1 adds the output `indices`. Default 0."};

constexpr unpool_attribute_info kCompact{"compact", UNPOOL_INT,
                                         "1 makes `indices` hold codes. A node that reads them "
                                         "needs the pool's window and input size. Default 0."};

}  // namespace unpool
