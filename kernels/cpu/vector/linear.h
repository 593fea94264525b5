// The linear resize of a fused job, for a few channels that lie side by side.
#pragma once

#include "cpu/vector/stage.h"

namespace unpool::cpu {
namespace {

// Makes a tile of one output row. It blends up to four rows of x, and then neighbouring positions.
class LinearRow {
 public:
  void plan(const FusedJob& job, Span positions, int lanes) {
    lanes_ = lanes, sources_ = {INT_MAX, 0}, taps_.clear();
    for (int o = positions.begin; o < positions.end; ++o) {
      const LinearTaps& taps = taps_.emplace_back(job.linear[2].taps(job.border[2].source(o)));
      sources_ = {std::min(sources_.begin, taps.first), std::max(sources_.end, taps.second + 1)};
    }
  }

  // `at` is the row's place before the pad. `stage` is applied to x first, unless it is null.
  void resize(const FusedJob& job, int sample, int channel, const Axes<int>& at, RowStage* stage,
              float* to) {
    const View& view = job.x.view;
    const size_t count = size_t(sources_.end - sources_.begin) * lanes_;
    float *const row = row_.room_for(count), *const blend = blend_.room_for(count);
    std::fill_n(blend, count, -0.0f);
    const LinearTaps depth = job.linear[0].taps(at[0]), height = job.linear[1].taps(at[1]);
    for (int d = depth.first; d <= depth.second; ++d) {
      for (int h = height.first; h <= height.second; ++h) {
        read(job, view.start(sample, channel) + view.offset({{d, h, sources_.begin}}), row);
        if (stage) stage->apply(row, nullptr, row, count);
        const float weight = weight_of(depth, d) * weight_of(height, h);
        for (size_t i = 0; i < count; ++i) blend[i] += weight * row[i];
      }
    }
    for (const auto& [first, second, weight] : taps_) {
      const float *a = blend + (first - sources_.begin) * lanes_, *b = a + lanes_;
      for (int lane = 0; lane < lanes_; ++lane)
        *to++ = first == second ? a[lane] : (1 - weight) * a[lane] + weight * b[lane];
    }
  }

 private:
  static float weight_of(const LinearTaps& taps, int i) {
    return i == taps.first ? 1 - taps.weight : taps.weight;
  }

  void read(const FusedJob& job, int64_t start, float* to) const {
    const int item = element_size(job.dtype), step = job.x.view.step[2];
    const int positions = sources_.end - sources_.begin;
    const char* from = static_cast<const char*>(job.x.view.data) + start * item;
    if (step == lanes_) return widen(job.dtype, from, size_t(positions) * lanes_, to);
    for (int i = 0; i < positions; ++i)
      widen(job.dtype, from + int64_t{i} * step * item, lanes_, to + i * lanes_);
  }

  int lanes_ = 0;
  Span sources_{};
  std::vector<LinearTaps> taps_;
  Scratch<float> row_, blend_;
};

}  // namespace
}  // namespace unpool::cpu
