// Measures a core's peak speed, with independent fp32 multiply-adds that never touch memory.
// Compiled once for each instruction set, as the kernels are.
#include "base/simd/vec.h"

// Returns the number of floating-point operations that it did.
extern "C" [[gnu::visibility("default")]] int64_t multiply_add(int64_t steps) {
  using namespace embserve::EMBSERVE_ISA;
  // There are enough sums to hide the multiply-add's latency, and few enough to stay in registers.
#if defined(EMBSERVE_ISA_AVX512) || defined(EMBSERVE_ISA_NEON)
  constexpr int kSums = 16;
#else
  constexpr int kSums = 12;
#endif
  volatile float opaque = 0.5f;
  const Vec factor = splat(opaque), term = splat(opaque);
  Vec sums[kSums];
  for (Vec& sum : sums) sum = splat(opaque);
  for (int64_t step = 0; step < steps; ++step) {
    EMBSERVE_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i] = fma(sums[i], factor, term);
  }
  EMBSERVE_UNROLL
  for (int i = 0; i < kSums; ++i) {
    float totals[4];
    sum4(sums[i], sums[i], sums[i], sums[i], totals);
    opaque = totals[0];
  }
  return 2 * steps * kSums * kLanes;
}
