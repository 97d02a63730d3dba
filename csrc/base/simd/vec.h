// SIMD vectors of floats for the instruction set being compiled, which the build names in the macro
// EMBSERVE_ISA. Each instruction set's header defines these names in its own namespace:
//
//   Vec, kLanes                a GCC vector type, on which + * < and ?: work, and its length
//   splat, fma, sqrt           broadcast, multiply-add and square root
//   at_least, at_most          limit a vector by a bound that is not NaN, and keep any NaN
//   reduce4                    combines the lanes of each of four vectors, and stores four numbers
//   interleave                 alternates the lanes of two vectors, into a low and a high half
//   dot_bf16                   like fma, but each lane holds two bf16, and both products are added
//   load_fp16, load_bf16       load kLanes elements, and convert them to fp32
//   load_codes<bits>           loads kLanes unsigned codes, the first from the low bits
//   load_bytes, store_first    load or store part of a vector, touching no memory past the count
//
// No address needs alignment.
#pragma once

#if defined(EMBSERVE_ISA_AVX512)
#include "base/simd/avx512.h"
#elif defined(EMBSERVE_ISA_AVX2)
#include "base/simd/avx2.h"
#elif defined(EMBSERVE_ISA_NEON)
#include "base/simd/neon.h"
#else
#include "base/simd/portable.h"
#endif

namespace embserve::EMBSERVE_ISA {

EMBSERVE_INLINE Vec load(const void* address) { return read_unaligned<Vec>(address); }

// Avoids memcpy, which may alias anything and so would force reloads in the surrounding loops.
EMBSERVE_INLINE void store(float* address, Vec value) {
  typedef float Unaligned __attribute__((vector_size(sizeof(Vec)), aligned(1)));
  *reinterpret_cast<Unaligned*>(address) = value;
}

EMBSERVE_INLINE void sum4(Vec a, Vec b, Vec c, Vec d, float* totals) {
  reduce4(a, b, c, d, [](auto x, auto y) { return x + y; }, totals);
}

// These two handle `count` floats, or a whole vector if `count` is larger. Other lanes load as 0.
EMBSERVE_INLINE Vec load_some(const float* address, int64_t count) {
  return count >= kLanes ? load(address) : load_bytes(address, static_cast<int>(count) * 4);
}

EMBSERVE_INLINE void store_some(float* address, Vec value, int64_t count) {
  count >= kLanes ? store(address, value) : store_first(address, value, static_cast<int>(count));
}

#if !defined(EMBSERVE_ISA_AVX512)
// Emulates `vdpbf16ps`, adding in the same order. Only the real instruction treats subnormals as 0.
EMBSERVE_INLINE Vec dot_bf16(Vec a, Vec b, Vec sum) {
  typedef uint32_t Bits __attribute__((vector_size(sizeof(Vec))));
  sum = fma(Vec(Bits(a) & 0xffff0000), Vec(Bits(b) & 0xffff0000), sum);
  return fma(Vec(Bits(a) << 16), Vec(Bits(b) << 16), sum);
}
#endif

}  // namespace embserve::EMBSERVE_ISA
