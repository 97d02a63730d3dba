// The version of the vector operations in vec.h that runs on any processor.
#pragma once

#include "base/bits.h"

namespace embserve::portable {

using Vec = float __attribute__((vector_size(16)));
constexpr int kLanes = 4;

EMBSERVE_INLINE Vec splat(float value) { return Vec{value, value, value, value}; }
EMBSERVE_INLINE Vec fma(Vec a, Vec b, Vec sum) { return a * b + sum; }
EMBSERVE_INLINE Vec at_least(Vec x, Vec bound) { return bound > x ? bound : x; }
EMBSERVE_INLINE Vec at_most(Vec x, Vec bound) { return bound < x ? bound : x; }

EMBSERVE_INLINE Vec sqrt(Vec x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

template <class Combine>
EMBSERVE_INLINE void reduce4(Vec a, Vec b, Vec c, Vec d, Combine combine, float* results) {
  const Vec vectors[] = {a, b, c, d};
  for (Vec v : vectors) *results++ = combine(combine(v[0], v[1]), combine(v[2], v[3]));
}

EMBSERVE_INLINE void interleave(Vec a, Vec b, Vec& low, Vec& high) {
  low = Vec{a[0], b[0], a[1], b[1]};
  high = Vec{a[2], b[2], a[3], b[3]};
}

EMBSERVE_INLINE Vec load_fp16(const uint8_t* address) {
  Vec v{};
  for (int i = 0; i < kLanes; ++i) v[i] = fp16_to_float(read_unaligned<uint16_t>(address + 2 * i));
  return v;
}

EMBSERVE_INLINE Vec load_bf16(const uint8_t* address) {
  Vec v{};
  for (int i = 0; i < kLanes; ++i) v[i] = bf16_to_float(read_unaligned<uint16_t>(address + 2 * i));
  return v;
}

template <int kBits>
EMBSERVE_INLINE Vec load_codes(const uint8_t* address) {
  uint32_t word = 0;
  memcpy(&word, address, kLanes * kBits / 8);
  Vec v{};
  for (int i = 0; i < kLanes; ++i)
    v[i] = static_cast<float>(word >> i * kBits & ((1 << kBits) - 1));
  return v;
}

EMBSERVE_INLINE Vec load_bytes(const void* address, int count) {
  Vec v{};
  memcpy(&v, address, count);
  return v;
}

EMBSERVE_INLINE void store_first(float* address, Vec value, int count) {
  memcpy(address, &value, count * sizeof(float));
}

}  // namespace embserve::portable
