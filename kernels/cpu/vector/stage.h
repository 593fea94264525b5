// A stage (see core/stage.h) on a stretch of floats, in which a few channels take turns.
#pragma once

#include "cpu/vector/activations.h"
#include "cpu/vector/convert.h"

namespace unpool::cpu {
namespace {

class RowStage {
  static constexpr int kWidth = kLanes<float>;

 public:
  // Repeats the coefficients of `lanes` channels, from `channel` on, until they fill whole vectors.
  void prepare(const Stage& stage, int dtype, int sample, int channel, int lanes) {
    const Key key{&stage, sample, channel, lanes};
    if (std::exchange(key_, key) == key) return;
    activation_ = stage.activation;
    for (period_ = lanes; period_ % kWidth;) period_ *= 2;
    auto read_bias = [dtype](const void* bias, int i) {
      float value;
      widen(dtype, static_cast<const char*>(bias) + size_t(i) * element_size(dtype), 1, &value);
      return value;
    };
    for (int row = 0; row < kCoefficientRows; ++row) {
      float* values = rows_[row].room_for(period_);
      for (int i = 0; i < lanes; ++i)
        values[i] = stage.coefficient(row, sample, channel + i, read_bias);
      for (size_t i = lanes; i < period_; ++i) values[i] = values[i - lanes];
    }
  }

  // `residual` may be null, and `to` may be `from`. Nothing past `count` elements is touched.
  void apply(const float* from, const float* residual, float* to, size_t count) {
    auto run = [&](auto tag) {
      residual ? apply<tag.kValue, true>(from, residual, to, count)
               : apply<tag.kValue, false>(from, from, to, count);
    };
    activation_ == kIdentity ? run(ActivationTag<kIdentity>()) : with_activation(activation_, run);
  }

 private:
  template <Activation kActivation, bool kResidual>
  __attribute__((noinline)) void apply(const float* from, const float* residual, float* to,
                                       size_t count) {
    const float *scale = rows_[kScale].data(), *shift = rows_[kShift].data();
    const float* slope = rows_[kSlope].data();
    const size_t period = period_;
    auto result = [&](const float* x, const float* added, size_t k) __attribute__((always_inline)) {
      Floats value = load(x) * load(scale + k) + load(shift + k);
      if (kResidual) value += load(added);
      return activate_lanes<kActivation>(value, load(slope + k));
    };
    size_t i = 0, k = 0;
    for (; i + kWidth <= count; i += kWidth, k = k + kWidth == period ? 0 : k + kWidth)
      store(to + i, result(from + i, residual + i, k));
    if (i == count) return;
    float last[kWidth] = {}, added[kWidth] = {};
    std::copy(from + i, from + count, last);
    if (kResidual) std::copy(residual + i, residual + count, added);
    store(last, result(last, added, k));
    std::copy_n(last, count - i, to + i);
  }

  using Key = std::tuple<const Stage*, int, int, int>;
  Key key_{};
  size_t period_ = 0;
  Activation activation_ = kIdentity;
  Scratch<float> rows_[kCoefficientRows];
};

}  // namespace
}  // namespace unpool::cpu
