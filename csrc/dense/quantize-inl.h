// Quantizes a layer's inputs to the codes that kernel_int8.h describes.
#pragma once

#include "dense/kernel_int8.h"
#include "dense/math-inl.h"

namespace embserve::EMBSERVE_ISA {
namespace {

typedef int32_t Ints __attribute__((vector_size(sizeof(Vec))));

// Codes are packed four vectors at a time, and ranges are reduced four rows at a time.
constexpr int kAtOnce = 4;

struct Segments {
  const Segment *first, *end;
};

// Stores the lowest byte of each lane, all of which are from 0 to 127.
EMBSERVE_INLINE void store_codes(uint8_t* address, Ints a, Ints b, Ints c, Ints d) {
#if defined(EMBSERVE_ISA_AVX512)
  const __m512i mixed = _mm512_packus_epi16(_mm512_packs_epi32(__m512i(a), __m512i(b)),
                                            _mm512_packs_epi32(__m512i(c), __m512i(d)));
  const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  const __m512i codes = _mm512_permutexvar_epi32(__m512i(order), mixed);
#elif defined(EMBSERVE_ISA_AVX2)
  const __m256i mixed = _mm256_packus_epi16(_mm256_packs_epi32(__m256i(a), __m256i(b)),
                                            _mm256_packs_epi32(__m256i(c), __m256i(d)));
  const __m256i codes = _mm256_permutevar8x32_epi32(mixed, __m256i(Ints{0, 4, 1, 5, 2, 6, 3, 7}));
#elif defined(EMBSERVE_ISA_NEON)
  const int8x16_t codes = vuzp1q_s8(int8x16_t(vuzp1q_s16(int16x8_t(a), int16x8_t(b))),
                                    int8x16_t(vuzp1q_s16(int16x8_t(c), int16x8_t(d))));
#else
  const Ints all[] = {a, b, c, d};
  uint8_t codes[kAtOnce * kLanes];
  for (int i = 0; i < kAtOnce * kLanes; ++i) codes[i] = all[i / kLanes][i % kLanes];
#endif
  memcpy(address, &codes, sizeof codes);
}

// Calls `visit(at, a, b, c, d)` with four vectors of a row at a time, and `at` counts the inputs
// before them. Zeros fill the vectors past a segment's end.
template <class Visit>
EMBSERVE_INLINE void for_each_quad(Segments all, int64_t row, Visit visit) {
  int64_t before = 0;
  for (const Segment* own = all.first; own != all.end; ++own) {
    const float* const in = own->in.data + row * own->in.stride;
    const int64_t count = own->count;
    int64_t at = 0;
    for (; at + kAtOnce * kLanes <= count; at += kAtOnce * kLanes) {
      const auto whole = [&](int i) { return load(in + at + i * kLanes); };
      visit(before + at, whole(0), whole(1), whole(2), whole(3));
    }
    if (at < count) {
      const auto part = [&](int i) __attribute__((always_inline)) {
        const int64_t from = at + i * kLanes;
        return from < count ? load_some(in + from, count - from) : Vec{};
      };
      visit(before + at, part(0), part(1), part(2), part(3));
    }
    before += count;
  }
}

// Finds how far each lane reaches above and below 0. A NaN counts as an infinity.
EMBSERVE_INLINE void find_reach(Segments all, int64_t row, Vec& above, Vec& below) {
  // As signed integers, the bits of the highest float are the greatest. As unsigned integers, those
  // of the lowest float are. Unlike a maximum of floats, neither loses a NaN.
  const auto larger = [](auto x, auto y) { return x > y ? x : y; };
  Ints high{};
  Bits low = Bits{} + 0x80000000;
  for_each_quad(all, row, [&](int64_t, Vec a, Vec b, Vec c, Vec d) {
    high = larger(high, larger(larger(Ints(a), Ints(b)), larger(Ints(c), Ints(d))));
    low = larger(low, larger(larger(Bits(a), Bits(b)), larger(Bits(c), Bits(d))));
  });
  const auto without_nan = [](Ints bits) { return Vec(bits < 0x7f800000 ? bits : 0x7f800000); };
  above = without_nan(high);
  below = without_nan(Ints(low & 0x7fffffff));
}

// Keeps four significant bits, except where that would make a finite number infinite.
EMBSERVE_INLINE float rounded_up(float reach) {
  const uint32_t bits = read_unaligned<uint32_t>(&reach), rounded = (bits + 0xfffff) & 0xfff00000;
  return float_from_bits(rounded < 0x7f800000 ? rounded : bits);
}

// The range includes 0, which has a code of its own, so that the zeros of a ReLU stay exact.
EMBSERVE_INLINE RowScale scale_for(float above, float below) {
  constexpr float kLeastScale = 0x1p-126f;               // Its inverse must be finite.
  const float half_range = above * 0.5f + below * 0.5f;  // The whole range could overflow.
  if (half_range == __builtin_inff()) return {above, below, __builtin_nanf(""), 0};
  // The least scale would give a row of padding subnormal products, which are slow.
  if (half_range == 0) return {above, below, 0, 0};
  const float scale = greatest(half_range * (2.f / kLargestInputCode), kLeastScale);
  return {above, below, scale, static_cast<int32_t>(below / scale + 0.5f)};
}

EMBSERVE_INLINE void write_codes(Segments all, int64_t row, RowScale own, uint8_t* codes) {
  const Vec inverse = splat(1 / own.scale), most = splat(kLargestInputCode - own.zero);
  const Vec offset = splat(own.zero + 0.5f);
  // A rounded zero can push the highest input past the last code. The limit also replaces the NaN
  // that a scale of 0 or NaN gives, with which the codes don't matter.
  const auto code = [&](Vec x) {
    const Vec steps = x * inverse;
    return __builtin_convertvector((steps < most ? steps : most) + offset, Ints);
  };
  for_each_quad(all, row, [&](int64_t at, Vec a, Vec b, Vec c, Vec d) {
    store_codes(codes + at, code(a), code(b), code(c), code(d));
  });
}

void quantize_rows(const Segment* segments, int64_t segment_count, const CodedRows& given) {
  const CodedRows rows = given;  // The compiler can't tell that the codes don't overwrite `given`.
  const Segments all{segments, segments + segment_count};
  for (int64_t first = 0; first < rows.count; first += kAtOnce) {
    const int64_t count = least<int64_t>(rows.count - first, kAtOnce);
    Vec reach[2][kAtOnce] = {};
    for (int i = 0; i < count; ++i) find_reach(all, first + i, reach[0][i], reach[1][i]);
    float furthest[2][kAtOnce];
    for (int side = 0; side < 2; ++side) {
      const auto& [a, b, c, d] = reach[side];
      reduce4(a, b, c, d, [](auto x, auto y) { return x > y ? x : y; }, furthest[side]);
    }
    for (int i = 0; i < count; ++i) {
      RowScale& own = rows.scales[first + i];
      own = scale_for(rounded_up(greatest(own.above, furthest[0][i])),
                      rounded_up(greatest(own.below, furthest[1][i])));
    }
    for (int64_t row = first; row < first + count; ++row) {
      write_codes(all, row, rows.scales[row], rows.codes + row * rows.stride);
    }
  }
}

}  // namespace
}  // namespace embserve::EMBSERVE_ISA
