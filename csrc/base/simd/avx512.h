// The AVX-512 version of the vector operations that vec.h describes.
#pragma once

#include <immintrin.h>

#include "base/bits.h"

namespace embserve::avx512 {

using Vec = float __attribute__((vector_size(64)));
constexpr int kLanes = 16;

EMBSERVE_INLINE Vec splat(float value) { return _mm512_set1_ps(value); }
EMBSERVE_INLINE Vec fma(Vec a, Vec b, Vec sum) { return _mm512_fmadd_ps(a, b, sum); }
EMBSERVE_INLINE Vec at_least(Vec x, Vec bound) { return _mm512_max_ps(bound, x); }
EMBSERVE_INLINE Vec at_most(Vec x, Vec bound) { return _mm512_min_ps(bound, x); }
EMBSERVE_INLINE Vec sqrt(Vec x) { return _mm512_sqrt_ps(x); }

#ifdef __AVX512BF16__
EMBSERVE_INLINE Vec dot_bf16(Vec a, Vec b, Vec sum) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
#endif

template <class Combine>
EMBSERVE_INLINE void reduce4(Vec a, Vec b, Vec c, Vec d, Combine combine, float* results) {
  const Vec ab = combine(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
  const Vec cd = combine(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
  const Vec quarters = combine(_mm512_shuffle_ps(ab, cd, 0x44), _mm512_shuffle_ps(ab, cd, 0xee));
  const __m256 halves =
      combine(_mm512_castps512_ps256(quarters), _mm512_extractf32x8_ps(quarters, 1));
  _mm_storeu_ps(results, combine(_mm256_castps256_ps128(halves), _mm256_extractf128_ps(halves, 1)));
}

EMBSERVE_INLINE void interleave(Vec a, Vec b, Vec& low, Vec& high) {
  const __m512i picks = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  low = _mm512_permutex2var_ps(a, picks, b);
  high = _mm512_permutex2var_ps(a, _mm512_add_epi32(picks, _mm512_set1_epi32(8)), b);
}

EMBSERVE_INLINE Vec load_fp16(const uint8_t* address) {
  return _mm512_cvtph_ps(read_unaligned<__m256i>(address));
}

EMBSERVE_INLINE Vec load_bf16(const uint8_t* address) {
  const __m512i wide = _mm512_cvtepu16_epi32(read_unaligned<__m256i>(address));
  return _mm512_castsi512_ps(_mm512_slli_epi32(wide, 16));
}

// For 4-bit and 2-bit codes, one permutation both masks the code and converts it to a float,
// because the instruction reads only the low four bits of each index.
template <int kBits>
EMBSERVE_INLINE Vec load_codes(const uint8_t* address) {
  if constexpr (kBits == 8) {
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(read_unaligned<__m128i>(address)));
  } else if constexpr (kBits == 4) {
    const __m512i words = _mm512_mask_set1_epi32(_mm512_set1_epi32(read_unaligned<int>(address)),
                                                 0xff00, read_unaligned<int>(address + 4));
    const __m512i shifts = _mm512_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28,  //
                                             0, 4, 8, 12, 16, 20, 24, 28);
    return _mm512_permutexvar_ps(_mm512_srlv_epi32(words, shifts),
                                 Vec{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
  } else {
    const __m512i word = _mm512_set1_epi32(read_unaligned<int>(address));
    const __m512i shifts = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14,  //
                                             16, 18, 20, 22, 24, 26, 28, 30);
    return _mm512_permutexvar_ps(_mm512_srlv_epi32(word, shifts),
                                 Vec{0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3});
  }
}

EMBSERVE_INLINE Vec load_bytes(const void* address, int count) {
  return _mm512_castsi512_ps(_mm512_maskz_loadu_epi8((uint64_t{1} << count) - 1, address));
}

EMBSERVE_INLINE void store_first(float* address, Vec value, int count) {
  _mm512_mask_storeu_ps(address, static_cast<__mmask16>((1 << count) - 1), value);
}

}  // namespace embserve::avx512
