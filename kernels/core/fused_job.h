// What the fused kernels are given. They compute, in one pass,
//
//   intermediate = concat(resample(stage(x)), stage(skip), stage(extra)...)
//   y            = pad(post(intermediate))
//
// and can reduce y to the coefficients of a norm as they go. Every step is optional.
// An unpool or a linear resize comes after the stage on x; the other moves commute with it.
#pragma once

#include <climits>

#include "core/border.h"
#include "core/linear.h"
#include "core/nearest.h"

namespace unpool {

// A tensor that is stored as [sample, channels / block, spatial..., block].
struct View {
  static constexpr int kChannelsLast = INT_MAX;  // as a block

  void* data;  // null for a tensor that is absent
  int channels, block;
  int64_t sample_step, block_step;
  Axes<int> step;

  static View dense(const void* data, int channels, const Axes<int>& size, int block) {
    const int lanes = block == kChannelsLast ? channels : block;
    return {const_cast<void*>(data),
            channels,
            block,
            int64_t{volume(size)} * channels,
            int64_t{volume(size)} * lanes,
            {{size[1] * size[2] * lanes, size[2] * lanes, lanes}}};
  }

  UNPOOL_SHARED int64_t start(int sample, int channel) const {
    const int64_t first = sample * sample_step;
    if (block == kChannelsLast) return first + channel;
    if (block == 1) return first + channel * block_step;
    return first + channel / block * block_step + channel % block;
  }

  UNPOOL_SHARED int64_t lane_step() const { return block == 1 ? block_step : 1; }

  UNPOOL_SHARED int offset(const Axes<int>& at) const {
    return at[0] * step[0] + at[1] * step[1] + at[2] * step[2];
  }
};

// One input of the concatenation: its first `channels` channels go to `first` and those after it.
struct Part {
  View view;
  Stage stage;
  int channels, first;
};

// A concatenation has x, the skip, and at most this many more parts.
constexpr int kMaxExtraParts = 6;

// The first four are numbered as in the attribute "resample".
enum Resample { kKeep, kNearest, kDepthToSpace, kLinear, kUnpool };

// The most windows of a fused unpool that may cover one position.
constexpr int kMaxCoveringWindows = 24;

struct Norm {
  void* result;    // float coefficients, [sample, row, channel]; null if there is no norm
  Stage affine;    // its coefficients are the norm's weight and bias, and the slope to pass on
  Stage included;  // a scale and shift on x that the result is to include, if it has any
  int groups;
  float epsilon;
  enum Kind {
    kNormalises,
    kMeans,  // The result is [sample, channel], in the job's type.
    kScales  // The coefficients multiply by the mean, and then apply `affine`.
  } kind;

  UNPOOL_SHARED void write(int sample, int channel, int channels, double mean,
                           double variance) const {
    auto no_bias = [](const void*, int) { return 0.0f; };
    auto given = [&](int row) { return affine.coefficient(row, sample, channel, no_bias); };
    auto before = [&](int row) { return included.coefficient(row, sample, channel, no_bias); };
    const float scale =
        float(kind == kScales ? given(kScale) * mean
                              : given(kScale) / sqrt((variance < 0 ? 0 : variance) + epsilon));
    float* to =
        static_cast<float*>(result) + int64_t{sample} * kCoefficientRows * channels + channel;
    to[kScale * channels] = scale * before(kScale);
    to[kShift * channels] =
        kind == kScales ? given(kShift) : float(given(kShift) + (before(kShift) - mean) * scale);
    to[kSlope * channels] = given(kSlope);
  }
};

struct FusedJob {
  int dtype, samples;
  Part x, skip;
  // The parts that follow those two. This is host memory, which keeps the kernels' arguments small.
  const Part* extras;
  int extra_count, extra_channels;
  // Has the size of `intermediate`. Channels that it lacks count as zeros.
  View residual;
  bool residual_is_post;  // or else it belongs to the stage of x
  Stage post;

  Resample resample;
  Axes<Nearest> nearest;
  Axes<Linear> linear;
  // Depth to space: position j is phase (j + crop) % block of input (j + crop) / block. The phases
  // are in row-major order, `phase_step` elements apart.
  Axes<int> block, crop;
  int64_t phase_step;
  // Unpool: the codes are laid out as x is.
  Windows windows;
  const uint8_t* codes;

  Axes<Border> border;
  // Channels past those of the parts are zeros, up to `output_channels`.
  View y, intermediate;
  int output_channels;
  Norm norm;

  UNPOOL_SHARED int channels() const { return x.channels + skip.channels + extra_channels; }
  Axes<int> output_size() const { return {{border[0].out, border[1].out, border[2].out}}; }

  Axes<int> unpadded_size() const {
    return {{border[0].last + 1, border[1].last + 1, border[2].last + 1}};
  }

  template <class Body>
  void for_each_part(Body body) const {
    body(x);
    if (skip.channels) body(skip);
    for (int i = 0; i < extra_count; ++i) body(extras[i]);
  }

  // Whether the intermediate tensor is not stored, and is x with at most a scale and a shift. The
  // coefficients of its norm can then take those in.
  bool is_affine_before_norm() const {
    return !intermediate.data && !skip.channels && x.stage.activation == kIdentity &&
           residual_is_post;
  }

  bool has_border() const {
    for (const Border& along : border.axis)
      if (along.pad || along.out != along.last + 1) return true;
    return false;
  }

  // Where nothing moves, makes the spatial axes one long row.
  void merge_rows() {
    if (resample != kKeep || has_border()) return;
    const int positions = volume(output_size());
    if (residual.channels && residual.sample_step != int64_t{positions} * residual.channels) return;
    border = {{{0, 0, 1}, {0, 0, 1}, {positions - 1, 0, positions}}};
    nearest = {};
  }

  // The Job's x with its stage, to its y. The caller sets `border`, and any resampling.
  static FusedJob staged_copy(const Job& job) {
    const int planes = job.planes_per_sample, channels = planes ? planes : job.inner;
    const int block = planes ? 1 : View::kChannelsLast;
    FusedJob fused{job.dtype, planes ? job.outer / planes : job.outer};
    fused.x = {View::dense(job.x, channels, job.in, block), job.stage, channels, 0};
    fused.y = View::dense(job.y, channels, job.out, block);
    fused.output_channels = channels;
    return fused;
  }
};

}  // namespace unpool
