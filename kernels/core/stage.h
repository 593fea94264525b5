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
enum Activation {
  kIdentity,
  kRelu,
  kLeakyRelu,
  kElu,
  kSilu,
  kTanh,
  kSigmoid,
  kCappedRelu,
  kHardSigmoid,
  kHardSwish,
  kGelu
};
constexpr Activation kLastActivation = kGelu;
// The rows of a coefficients tensor. The slope is LeakyReLU's, PReLU's or a hard sigmoid's,
// ELU's alpha, or the cap.
enum CoefficientRow { kScale, kShift, kSlope, kCoefficientRows };

struct Stage {
  const float* coefficients;  // [sample, row, channel], or null
  const void* bias;           // or else a shift per channel in the tensor's own type, or null
  int row_step, sample_step;  // `sample_step` is 0 if all samples share the coefficients
  Activation activation;

  UNPOOL_SHARED bool is_active() const { return coefficients || bias || activation != kIdentity; }

  // Adding -0 keeps the sign of every zero.
  UNPOOL_SHARED static float neutral(int row) { return row == kShift ? -0.0f : 1.0f; }

  // `read_bias(pointer, channel)` gives a bias as a float.
  template <class ReadBias>
  UNPOOL_SHARED float coefficient(int row, int sample, int channel, ReadBias read_bias) const {
    if (coefficients) return coefficients[int64_t{sample} * sample_step + row * row_step + channel];
    return row == kShift && bias ? read_bias(bias, channel) : neutral(row);
  }
};

// The normal distribution's tail beyond x is exp(-x * x / 2) times this polynomial in
// 1 / (1 + kRate * x), to within 8e-8. It is formula 26.2.17 of Abramowitz and Stegun.
struct NormalTail {
  static constexpr float kRate = 0.2316419f;
  static constexpr int kDegree = 5;

  UNPOOL_SHARED static constexpr float factor(int power) {
    constexpr double kFactors[] = {0.319381530, -0.356563782, 1.781477937, -1.821255978,
                                   1.330274429};
    return float(kFactors[power - 1] * 0.3989422804);
  }
};

// With kFast, the GPU's approximate exponential is used, whose error is far below a step of
// float16. NaN passes through every activation, as in PyTorch.
template <Activation kActivation, bool kFast = false>
UNPOOL_SHARED float activate(float x, float slope) {
  if constexpr (kActivation == kRelu) return x < 0 ? 0.0f : x;
  if constexpr (kActivation == kLeakyRelu) return x < 0 ? x * slope : x;
  if constexpr (kActivation == kCappedRelu) return x < 0 ? 0.0f : x > slope ? slope : x;
  if constexpr (kActivation == kHardSigmoid) return activate<kCappedRelu>(x * slope + 0.5f, 1);
  if constexpr (kActivation == kHardSwish) return x * activate<kHardSigmoid>(x, slope);
#ifdef __CUDA_ARCH__
  if constexpr (kFast) {
    if constexpr (kActivation == kElu) return x < 0 ? slope * (__expf(x) - 1) : x;
    if constexpr (kActivation == kSilu) return __fdividef(x, 1 + __expf(-x));
    if constexpr (kActivation == kSigmoid) return __fdividef(1, 1 + __expf(-x));
    if constexpr (kActivation == kGelu) {
      const float t = __fdividef(1, 1 + NormalTail::kRate * fabsf(x));
      float tail = 0;
      for (int power = NormalTail::kDegree; power > 0; --power)
        tail = (tail + NormalTail::factor(power)) * t;
      tail *= __expf(-0.5f * x * x);
      return x * (x < 0 ? tail : 1 - tail);
    }
    if constexpr (kActivation == kTanh)
      return fabsf(x) < 0x1p-7f ? x : 1 - __fdividef(2, 1 + __expf(2 * x));
  }
#endif
  if constexpr (kActivation == kElu) return x < 0 ? slope * expm1f(x) : x;
  if constexpr (kActivation == kSilu) return x / (1 + expf(-x));
  if constexpr (kActivation == kSigmoid) return 1 / (1 + expf(-x));
  if constexpr (kActivation == kTanh) return tanhf(x);
  if constexpr (kActivation == kGelu) return 0.5f * x * (1 + erff(x * 0.70710678f));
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
    case kHardSigmoid: return body(ActivationTag<kHardSigmoid>());
    case kHardSwish: return body(ActivationTag<kHardSwish>());
    case kGelu: return body(ActivationTag<kGelu>());
  }
}

}  // namespace unpool
