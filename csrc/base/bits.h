// Small helpers for kernels: unaligned reads, integer rounding, and fp16 and bf16 decoding.
#pragma once

#include <cstdint>
#include <cstring>

#include "base/attributes.h"

namespace embserve {

template <class T>
EMBSERVE_INLINE T read_unaligned(const void* address) {
  T value;
  memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
EMBSERVE_INLINE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
EMBSERVE_INLINE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
EMBSERVE_INLINE constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
EMBSERVE_INLINE constexpr T greatest(T a, T b) {
  return a < b ? b : a;
}

EMBSERVE_INLINE float float_from_bits(uint32_t bits) { return read_unaligned<float>(&bits); }

EMBSERVE_INLINE float bf16_to_float(uint16_t bits) { return float_from_bits(uint32_t{bits} << 16); }

EMBSERVE_INLINE float fp16_to_float(uint16_t bits) {
  const uint32_t exponent = bits >> 10 & 0x1f;
  const uint32_t fraction = bits & 0x3ff;
  const uint32_t rebiased = exponent == 0x1f ? 0xff : exponent + 112;
  const float magnitude = exponent == 0 ? static_cast<float>(fraction) * 0x1p-24f
                                        : float_from_bits(rebiased << 23 | fraction << 13);
  return bits & 0x8000 ? -magnitude : magnitude;
}

}  // namespace embserve
