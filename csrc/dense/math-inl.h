// Activation functions on vectors. Each is within a few units in the last place, and keeps a NaN.
#pragma once

#include "base/simd/vec.h"

namespace embserve::EMBSERVE_ISA {
namespace {

typedef uint32_t Bits __attribute__((vector_size(sizeof(Vec))));

// Evaluates a polynomial whose coefficients start with the constant term.
template <class... Rest>
EMBSERVE_INLINE Vec polynomial(Vec x, float lowest, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(lowest);
  } else {
    return fma(polynomial(x, rest...), x, splat(lowest));
  }
}

EMBSERVE_INLINE Vec relu(Vec x) { return at_least(x, Vec{}); }
EMBSERVE_INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7fffffff); }

EMBSERVE_INLINE Vec clamp(Vec x, float lowest, float highest) {
  return at_most(at_least(x, splat(lowest)), splat(highest));
}

// Computes 2^n * e^r, for a whole n and a small r. Results below 3e-38 become exactly 0, because
// subnormal numbers would slow down whatever reads them.
EMBSERVE_INLINE Vec exp(Vec x) {
  constexpr float kLowest = -86.5f;
  // Adding this number rounds to a whole one, and leaves the exponent of 2^(n-1) in the low bits.
  constexpr float kRounder = 0x1.8p23f + 126;
  const Vec bounded = clamp(x, kLowest, 89.f);
  const Vec shifted = fma(bounded, splat(1.44269504f), splat(kRounder));
  const Vec n = shifted - kRounder;
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), bounded));
  const Vec doubled = polynomial(r, 2.f, 2.f, 0.999984632f, 0.333342292f, 0.0837802968f,
                                 0.0166250437f);  // A minimax fit of 2 e^r.
  return x < kLowest ? Vec{} : doubled * Vec(Bits(shifted) << 23);
}

EMBSERVE_INLINE Vec expm1(Vec x) {
  const Vec series =
      x * polynomial(x, 1.f, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
  return abs(x) < 0.4f ? series : exp(x) - 1;
}

EMBSERVE_INLINE Vec sigmoid(Vec x) { return 1 / (1 + exp(-x)); }

EMBSERVE_INLINE Vec tanh(Vec x) {
  const Vec grown = expm1(2 * clamp(x, -10, 10));
  return grown / (grown + 2);
}

// The ratio of polynomials is a minimax fit of erf(x) / x. Beyond the bound, erf rounds to 1.
EMBSERVE_INLINE Vec erf(Vec x) {
  const Vec bounded = clamp(x, -4, 4), square = bounded * bounded;
  const Vec above = polynomial(square, 1.12837915f, 0.190407059f, 0.0527488063f, 0.00376564372f,
                               0.000284883554f, 2.05008565e-06f);
  const Vec below = polynomial(square, 1.f, 0.502076604f, 0.114109361f, 0.01496927f, 0.00116254242f,
                               3.80917416e-05f);
  return clamp(bounded * above / below, -1, 1);
}

}  // namespace
}  // namespace embserve::EMBSERVE_ISA
