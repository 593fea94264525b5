// A channels-last convolution with the work that follows it:
//
//   y = pad(post(stage(convolution(x, weights))))
#pragma once

#include <algorithm>
#include <cstring>

#include "core/attributes.h"
#include "core/border.h"

namespace unpool {

// All that decides which of cuDNN's engines is best. It holds only ints, to be compared as bytes.
struct Layer {
  int dtype, spatial_rank;
  int samples, in_channels, out_channels, groups;
  int stored_channels;  // of x, whose first `in_channels` are used
  Axes<int> in, out;    // `out` is without the border
  Axes<int> kernel, stride, dilation;
  Pads pads;
  int transposed;
  int has_bias, has_coefficients, has_residual;
  Activation activation;
  // A second stage needs coefficients for both. The residual then belongs to one of the two.
  int has_post, residual_is_post;
  Activation post_activation;
  Pads border;
  PadMode border_mode;
  int alignment;  // in bytes, of every tensor
  int tf32, timed, has_fixed_size;

  bool operator<(const Layer& other) const { return std::memcmp(this, &other, sizeof other) < 0; }

  bool has_stage() const { return has_bias || has_coefficients || has_residual || activation; }
  bool has_border() const { return border.total(0) || border.total(1) || border.total(2); }

  Border border_along(int axis) const {
    return {out[axis] - 1, border.begin[axis], int(out[axis] + border.total(axis)), border_mode};
  }
  Axes<Border> borders() const { return {{border_along(0), border_along(1), border_along(2)}}; }
  Axes<int> bordered() const {
    return {{border_along(0).out, border_along(1).out, border_along(2).out}};
  }

  int64_t bytes(const Axes<int>& size, int channels) const {
    return int64_t{samples} * volume(size) * channels * element_size(dtype);
  }

  bool may_use_tensor_cores() const { return groups == 1 && (tf32 || dtype == UNPOOL_FLOAT16); }

  // Whether cuDNN has engines for it that run on tensor cores and need next to no scratch memory.
  bool is_commonplace() const {
    auto is_one = [](const Axes<int>& n) { return n[0] == 1 && n[1] == 1 && n[2] == 1; };
    return may_use_tensor_cores() && is_one(stride) && is_one(dilation) && !transposed &&
           stored_channels == in_channels && in_channels % 8 == 0 && out_channels % 8 == 0;
  }

  // The scratch memory that an engine may use. For an unusual layer, the only fast engine can be
  // one that copies x and y, with whole vectors of channels.
  int64_t engine_workspace() const {
    const int64_t weights = int64_t{volume(kernel)} * (in_channels / groups + 8) * out_channels;
    const int64_t copies = bytes(in, in_channels + 8) + bytes(out, out_channels + 8) + 8 * weights;
    const int64_t mebibytes = ceil_div<int64_t>(copies, 1 << 20) + 16;
    return (is_commonplace() ? std::min<int64_t>(mebibytes, 256) : mebibytes) << 20;
  }
  // The result without its border may have to be stored too.
  int64_t workspace() const {
    return engine_workspace() + (has_border() ? bytes(out, out_channels) : 0);
  }
};

static_assert(std::has_unique_object_representations_v<Layer>);

// A channels-last tensor whose border is to be written from its interior. It is stored as blocks of
// positions, [sample, block..., position in the block..., channel].
struct BorderJob {
  void* y;
  int samples, position_bytes;
  Axes<Border> border;
  Axes<int> block;
};

// Absent operands are null.
struct ConvolutionOperands {
  void *x, *weights, *bias, *coefficients, *residual, *post_coefficients, *y;
};

}  // namespace unpool
