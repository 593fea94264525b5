// A stage (see core/stage.h) on a stretch of floats, in which a few channels take turns.
#pragma once

#include "cpu/vector/convert.h"

namespace unpool::cpu {
namespace {

class RowStage {
 public:
  // Repeats the coefficients of `lanes` channels, from `channel` on, to at least `count` elements.
  void prepare(const Stage& stage, int dtype, int sample, int channel, int lanes, int count) {
    const Key key{&stage, sample, channel, lanes};
    if (key == key_ && count <= count_) return;
    key_ = key, count_ = std::max(count, lanes), activation_ = stage.activation;
    auto read_bias = [dtype](const void* bias, int i) {
      float value;
      widen(dtype, static_cast<const char*>(bias) + size_t(i) * element_size(dtype), 1, &value);
      return value;
    };
    for (int row = 0; row < kCoefficientRows; ++row) {
      float* values = rows_[row].room_for(count_);
      for (int i = 0; i < lanes; ++i)
        values[i] = stage.coefficient(row, sample, channel + i, read_bias);
      for (int done = lanes; done < count_; done *= 2)
        std::copy_n(values, std::min(done, count_ - done), values + done);
    }
  }

  // `residual` may be null.
  void apply(float* __restrict values, const float* __restrict residual, int count) {
    const float *scale = rows_[kScale].data(), *shift = rows_[kShift].data();
    const float* slope = rows_[kSlope].data();
    for (int i = 0; i < count; ++i) values[i] = values[i] * scale[i] + shift[i];
    if (residual)
      for (int i = 0; i < count; ++i) values[i] += residual[i];
    if (activation_ == kRelu || activation_ == kLeakyRelu) {
      // The compiler makes no vector code of a conditional product. There is room past the end.
      for (int i = 0; i < count; i += kLanes<float>) {
        const Vector<float> x = load(values + i), zero{};
        store(values + i, x < zero ? (activation_ == kRelu ? zero : x * load(slope + i)) : x);
      }
      return;
    }
    with_activation(activation_, [&](auto tag) {
      for (int i = 0; i < count; ++i) values[i] = activate<tag.kValue>(values[i], slope[i]);
    });
  }

 private:
  using Key = std::tuple<const Stage*, int, int, int>;
  Key key_{};
  int count_ = 0;
  Activation activation_ = kIdentity;
  Scratch<float> rows_[kCoefficientRows];
};

}  // namespace
}  // namespace unpool::cpu
