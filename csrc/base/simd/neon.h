// The ARM NEON version of the vector operations that vec.h describes.
#pragma once

#include <arm_neon.h>

#include "base/bits.h"

namespace embserve::neon {

using Vec = float32x4_t;
constexpr int kLanes = 4;

EMBSERVE_INLINE Vec splat(float value) { return vdupq_n_f32(value); }
EMBSERVE_INLINE Vec fma(Vec a, Vec b, Vec sum) { return vfmaq_f32(sum, a, b); }
EMBSERVE_INLINE Vec at_least(Vec x, Vec bound) { return vmaxq_f32(bound, x); }
EMBSERVE_INLINE Vec at_most(Vec x, Vec bound) { return vminq_f32(bound, x); }
EMBSERVE_INLINE Vec sqrt(Vec x) { return vsqrtq_f32(x); }

template <class Combine>
EMBSERVE_INLINE void reduce4(Vec a, Vec b, Vec c, Vec d, Combine combine, float* results) {
  const Vec ab = combine(vuzp1q_f32(a, b), vuzp2q_f32(a, b));
  const Vec cd = combine(vuzp1q_f32(c, d), vuzp2q_f32(c, d));
  vst1q_f32(results, combine(vuzp1q_f32(ab, cd), vuzp2q_f32(ab, cd)));
}

EMBSERVE_INLINE void interleave(Vec a, Vec b, Vec& low, Vec& high) {
  low = vzip1q_f32(a, b);
  high = vzip2q_f32(a, b);
}

EMBSERVE_INLINE Vec load_fp16(const uint8_t* address) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(address)));
}

EMBSERVE_INLINE Vec load_bf16(const uint8_t* address) {
  return vreinterpretq_f32_u32(vshll_n_u16(vreinterpret_u16_u8(vld1_u8(address)), 16));
}

template <int kBits>
EMBSERVE_INLINE Vec load_codes(const uint8_t* address) {
  uint32_t word = 0;
  memcpy(&word, address, kLanes * kBits / 8);
  const int32x4_t right_shifts = {0, -kBits, -2 * kBits, -3 * kBits};
  const uint32x4_t shifted = vshlq_u32(vdupq_n_u32(word), right_shifts);
  return vcvtq_f32_u32(vandq_u32(shifted, vdupq_n_u32((1 << kBits) - 1)));
}

EMBSERVE_INLINE Vec load_bytes(const void* address, int count) {
  Vec v{};
  memcpy(&v, address, count);
  return v;
}

EMBSERVE_INLINE void store_first(float* address, Vec value, int count) {
  memcpy(address, &value, count * sizeof(float));
}

}  // namespace embserve::neon
