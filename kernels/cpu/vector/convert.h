// Narrow types are compared and added as float, and int32 as double. The way there and back keeps
// every bit, also of a NaN.
#pragma once

#include "cpu/vector/lanes.h"

namespace unpool::cpu {
namespace {

// These are written without branches, so that loops over them become vector code.

inline float as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t as_bits(float value) { return __builtin_bit_cast(uint32_t, value); }
inline uint32_t choose(bool first, uint32_t a, uint32_t b) {
  return b ^ ((a ^ b) & -uint32_t(first));
}

inline float from_half(uint16_t half) {
  int32_t shifted = (half & 0x7fff) << 13;
  uint32_t normal = shifted + choose(shifted >= 31 << 23, 224 << 23, 112 << 23);
  uint32_t subnormal = as_bits(float(shifted) * 0x1p-37f);
  return as_float(choose(shifted < 1 << 23, subnormal, normal) | uint32_t(half & 0x8000) << 16);
}

inline uint16_t to_half(float value) {
  int32_t size = as_bits(value) & 0x7fffffff;
  uint32_t half = (uint32_t(size) - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // Adding 0.5 rounds to a multiple of 2^-24, the step between subnormals.
  half = choose(size < 113 << 23, as_bits(as_float(size) + 0.5f) - as_bits(0.5f), half);
  half = choose(size >= 143 << 23, 0x7c00, half);
  half = choose(size > 255 << 23, size >> 13 & 0x7fff, half);
  return half | (as_bits(value) >> 16 & 0x8000);
}

inline float from_bfloat(uint16_t bits) { return as_float(uint32_t{bits} << 16); }

inline uint16_t to_bfloat(float value) {
  uint32_t bits = as_bits(value);
  return choose(value != value, bits, bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class From, class To>
To cast(From value) {
  return To(value);
}

template <class From, class To, To (*kConvert)(From) = cast<From, To>>
void convert(const void* from, size_t count, void* to) {
  const From* __restrict source = static_cast<const From*>(from);
  To* __restrict target = static_cast<To*>(to);
  for (size_t i = 0; i < count; ++i) target[i] = kConvert(source[i]);
}

template <class Wide>
void widen(int dtype, const void* from, size_t count, Wide* to) {
  if constexpr (sizeof(Wide) == 8) {
    if (dtype == UNPOOL_INT32) return convert<int32_t, Wide>(from, count, to);
  } else {
    switch (dtype) {
      case UNPOOL_FLOAT16: return convert<uint16_t, float, from_half>(from, count, to);
      case UNPOOL_BFLOAT16: return convert<uint16_t, float, from_bfloat>(from, count, to);
      case UNPOOL_UINT8: return convert<uint8_t, float>(from, count, to);
      case UNPOOL_INT8: return convert<int8_t, float>(from, count, to);
      case UNPOOL_INT16: return convert<int16_t, float>(from, count, to);
    }
  }
  convert<Wide, Wide>(from, count, to);
}

template <class Wide>
void narrow(int dtype, const Wide* from, size_t count, void* to) {
  if constexpr (sizeof(Wide) == 8) {
    if (dtype == UNPOOL_INT32) return convert<Wide, int32_t>(from, count, to);
  } else {
    switch (dtype) {
      case UNPOOL_FLOAT16: return convert<float, uint16_t, to_half>(from, count, to);
      case UNPOOL_BFLOAT16: return convert<float, uint16_t, to_bfloat>(from, count, to);
      case UNPOOL_UINT8: return convert<float, uint8_t>(from, count, to);
      case UNPOOL_INT8: return convert<float, int8_t>(from, count, to);
      case UNPOOL_INT16: return convert<float, int16_t>(from, count, to);
    }
  }
  convert<Wide, Wide>(from, count, to);
}

}  // namespace
}  // namespace unpool::cpu
