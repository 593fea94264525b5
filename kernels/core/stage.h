// A stage is the work on each element that rides along in a kernel:
//
//   activation(x * scale + shift + residual)
//
// It is computed in float32. A bias, a batch norm and the second half of an instance or group norm
// are all a scale and a shift.
#pragma once

#include <cmath>

#include "core/host_device.h"

namespace unpool {

// Numbered as in the operators' attributes.
enum Activation { kIdentity, kRelu, kLeakyRelu, kElu, kSilu, kTanh, kSigmoid, kCappedRelu };
// The rows of a coefficients tensor. The slope is LeakyReLU's or PReLU's, ELU's alpha, or the cap.
enum CoefficientRow { kScale, kShift, kSlope, kCoefficientRows };

struct Stage {
  const float* coefficients;  // [sample, row, channel], or null
  const void* bias;           // or else a shift per channel in the tensor's own type, or null
  int row_step, sample_step;  // `sample_step` is 0 if all samples share the coefficients
  Activation activation;

  UNPOOL_SHARED bool is_active() const { return coefficients || bias || activation != kIdentity; }

  // `read_bias(pointer, channel)` gives a bias as a float.
  template <class ReadBias>
  UNPOOL_SHARED float coefficient(int row, int sample, int channel, ReadBias read_bias) const {
    if (coefficients) return coefficients[int64_t{sample} * sample_step + row * row_step + channel];
    if (row != kShift) return 1.0f;
    return bias ? read_bias(bias, channel) : -0.0f;  // adding -0 keeps the sign of every zero
  }
};

// With kFast, the GPU's approximate exponential is used, whose error is far below a step of
// float16. NaN passes through every activation, as in PyTorch.
template <Activation kActivation, bool kFast = false>
UNPOOL_SHARED float activate(float x, float slope) {
  if constexpr (kActivation == kRelu) return x < 0 ? 0.0f : x;
  if constexpr (kActivation == kLeakyRelu) return x < 0 ? x * slope : x;
  if constexpr (kActivation == kCappedRelu) return x < 0 ? 0.0f : x > slope ? slope : x;
#ifdef __CUDA_ARCH__
  if constexpr (kFast) {
    if constexpr (kActivation == kElu) return x < 0 ? slope * (__expf(x) - 1) : x;
    if constexpr (kActivation == kSilu) return __fdividef(x, 1 + __expf(-x));
    if constexpr (kActivation == kSigmoid) return __fdividef(1, 1 + __expf(-x));
    if constexpr (kActivation == kTanh)
      return fabsf(x) < 0x1p-7f ? x : 1 - __fdividef(2, 1 + __expf(2 * x));
  }
#endif
  if constexpr (kActivation == kElu) return x < 0 ? slope * expm1f(x) : x;
  if constexpr (kActivation == kSilu) return x / (1 + expf(-x));
  if constexpr (kActivation == kSigmoid) return 1 / (1 + expf(-x));
  if constexpr (kActivation == kTanh) return tanhf(x);
  return x;
}

template <Activation kActivation>
struct ActivationTag {
  static constexpr Activation kValue = kActivation;
};

// Calls body(ActivationTag), so that the choice is made outside the loop over the elements.
template <class Body>
UNPOOL_SHARED void with_activation(Activation activation, Body body) {
  switch (activation) {
    case kIdentity: return;
    case kRelu: return body(ActivationTag<kRelu>());
    case kLeakyRelu: return body(ActivationTag<kLeakyRelu>());
    case kElu: return body(ActivationTag<kElu>());
    case kSilu: return body(ActivationTag<kSilu>());
    case kTanh: return body(ActivationTag<kTanh>());
    case kSigmoid: return body(ActivationTag<kSigmoid>());
    case kCappedRelu: return body(ActivationTag<kCappedRelu>());
  }
}

}  // namespace unpool
