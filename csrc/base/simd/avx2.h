// The AVX2 version of the vector operations that vec.h describes.
#pragma once

#include <immintrin.h>

#include "base/bits.h"

namespace embserve::avx2 {

using Vec = float __attribute__((vector_size(32)));
constexpr int kLanes = 8;

EMBSERVE_INLINE Vec splat(float value) { return _mm256_set1_ps(value); }
EMBSERVE_INLINE Vec fma(Vec a, Vec b, Vec sum) { return _mm256_fmadd_ps(a, b, sum); }
EMBSERVE_INLINE Vec at_least(Vec x, Vec bound) { return _mm256_max_ps(bound, x); }
EMBSERVE_INLINE Vec at_most(Vec x, Vec bound) { return _mm256_min_ps(bound, x); }
EMBSERVE_INLINE Vec sqrt(Vec x) { return _mm256_sqrt_ps(x); }

template <class Combine>
EMBSERVE_INLINE void reduce4(Vec a, Vec b, Vec c, Vec d, Combine combine, float* results) {
  const Vec ab = combine(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
  const Vec cd = combine(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
  const Vec halves = combine(_mm256_shuffle_ps(ab, cd, 0x44), _mm256_shuffle_ps(ab, cd, 0xee));
  _mm_storeu_ps(results, combine(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1)));
}

EMBSERVE_INLINE void interleave(Vec a, Vec b, Vec& low, Vec& high) {
  const Vec first = _mm256_unpacklo_ps(a, b), second = _mm256_unpackhi_ps(a, b);
  low = _mm256_permute2f128_ps(first, second, 0x20);
  high = _mm256_permute2f128_ps(first, second, 0x31);
}

EMBSERVE_INLINE Vec load_fp16(const uint8_t* address) {
  return _mm256_cvtph_ps(read_unaligned<__m128i>(address));
}

EMBSERVE_INLINE Vec load_bf16(const uint8_t* address) {
  const __m256i wide = _mm256_cvtepu16_epi32(read_unaligned<__m128i>(address));
  return _mm256_castsi256_ps(_mm256_slli_epi32(wide, 16));
}

template <int kBits>
EMBSERVE_INLINE Vec load_codes(const uint8_t* address) {
  if constexpr (kBits == 8) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(address)));
  } else {
    const __m256i word = kBits == 4 ? _mm256_set1_epi32(read_unaligned<int32_t>(address))
                                    : _mm256_set1_epi16(read_unaligned<int16_t>(address));
    const __m256i shifts = _mm256_setr_epi32(0, kBits, 2 * kBits, 3 * kBits, 4 * kBits, 5 * kBits,
                                             6 * kBits, 7 * kBits);
    return _mm256_cvtepi32_ps(_mm256_srlv_epi32(word, shifts) &
                              _mm256_set1_epi32((1 << kBits) - 1));
  }
}

EMBSERVE_INLINE Vec load_bytes(const void* address, int count) {
  if (count % 4 == 0) {
    const __m256i lanes = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
    return _mm256_maskload_ps(static_cast<const float*>(address),
                              _mm256_cmpgt_epi32(_mm256_set1_epi32(count), lanes));
  }
  Vec v{};
  memcpy(&v, address, count);
  return v;
}

// Avoids a masked store, which is microcoded on AMD Zen and slower than these branches.
EMBSERVE_INLINE void store_first(float* address, Vec value, int count) {
  __m128 part = _mm256_castps256_ps128(value);
  if (count & 4) {
    _mm_storeu_ps(address, part);
    part = _mm256_extractf128_ps(value, 1);
    address += 4;
  }
  if (count & 2) {
    _mm_storeu_si64(address, _mm_castps_si128(part));
    part = _mm_movehl_ps(part, part);
    address += 2;
  }
  if (count & 1) _mm_store_ss(address, part);
}

}  // namespace embserve::avx2
