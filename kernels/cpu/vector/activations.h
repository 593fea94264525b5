// The activations of core/stage.h on a vector of floats. NaN passes through each of them.
#pragma once

#include "cpu/vector/lanes.h"

namespace unpool::cpu {
namespace {

using Floats = Vector<float>;
using FloatBits = Vector<uint32_t>;
constexpr uint32_t kSignBit = 0x80000000;

// e^x as power * (1 + rest), for x <= 0. Below the normal floats it is 0.
struct Exponential {
  Floats power, rest;

  explicit Exponential(Floats x) {
    constexpr float kLeast = -88.0f, kLog2E = 1.44269504f;
    // ln 2 in two parts. The first is short, so that its multiples are exact.
    constexpr float kLn2High = 0x1.63p-1f, kLn2Low = -2.12194440e-4f;
    // Adding this rounds to a whole number, and leaves a float's exponent field in the low bits.
    constexpr float kRounder = 0x1.8p23f + 127;
    x = x < kLeast ? splat(kLeast) : x;
    const Floats rounded = x * kLog2E + kRounder, n = rounded - kRounder;
    const Floats r = x - n * kLn2High - n * kLn2Low, r2 = r * r;
    // Taylor's series to the 7th power, which is within 6e-9 for |r| <= ln(2) / 2.
    const Floats high = (1.0f / 24 + r * (1.0f / 120)) + r2 * (1.0f / 720 + r * (1.0f / 5040));
    rest = r + r2 * ((0.5f + r * (1.0f / 6)) + r2 * high);
    power = Floats(FloatBits(rounded) << 23);
  }

  Floats value() const { return power * rest + power; }
  Floats less_one() const { return power * rest + (power - 1); }
};

template <Activation kActivation>
__attribute__((always_inline)) inline Floats activate_lanes(Floats x, Floats slope) {
  const Floats zero{}, negative = Floats(FloatBits(x) | kSignBit);
  if constexpr (kActivation == kRelu) return x < zero ? zero : x;
  if constexpr (kActivation == kLeakyRelu) return x < zero ? x * slope : x;
  if constexpr (kActivation == kCappedRelu) return x < zero ? zero : x > slope ? slope : x;
  if constexpr (kActivation == kHardSigmoid)
    return activate_lanes<kCappedRelu>(x * slope + 0.5f, splat(1.0f));
  if constexpr (kActivation == kHardSwish) return x * activate_lanes<kHardSigmoid>(x, slope);
  if constexpr (kActivation == kGelu) {
    const Floats t = 1 / (1 - NormalTail::kRate * negative);
    Floats tail{};
    for (int power = NormalTail::kDegree; power > 0; --power)
      tail = (tail + NormalTail::factor(power)) * t;
    tail *= Exponential(-0.5f * x * x).value();
    return x * (x < zero ? tail : 1 - tail);
  }
  if constexpr (kActivation == kElu) return x < zero ? slope * Exponential(negative).less_one() : x;
  if constexpr (kActivation == kSilu || kActivation == kSigmoid) {
    const Floats e = Exponential(negative).value(), gate = (x < zero ? e : splat(1.0f)) / (1 + e);
    return kActivation == kSilu ? x * gate : gate;
  }
  if constexpr (kActivation == kTanh) {
    const Floats m = Exponential(2 * negative).less_one();
    return Floats((FloatBits(m / (2 + m)) & ~kSignBit) | (FloatBits(x) & kSignBit));
  }
  return x;
}

}  // namespace
}  // namespace unpool::cpu
