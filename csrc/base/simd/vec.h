// A thin vector of floats for the instruction set being compiled, which the build names in
// EMBSERVE_ISA. Each back end gives, in the namespace of that name:
//
//   Vec, kLanes                      a GCC vector type, so + * < and ?: work on it
//   splat, fma, sum4                 sum4 writes the totals of four vectors
//   dot_bf16                         fma for lanes that hold two bf16 each, adding both products
//   load_fp16, load_bf16             kLanes elements, widened
//   load_codes<bits>                 kLanes unsigned codes, the first in the low bits
//   load_bytes, store_first          less than a whole vector, touching nothing past the count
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

// Not a memcpy: that may alias anything, and would force reloads in the loops around it.
EMBSERVE_INLINE void store(float* address, Vec value) {
  typedef float Unaligned __attribute__((vector_size(sizeof(Vec)), aligned(1)));
  *reinterpret_cast<Unaligned*>(address) = value;
}

#if !defined(EMBSERVE_ISA_AVX512)
// What `vdpbf16ps` computes, in its order, except that it takes subnormal numbers for zero.
EMBSERVE_INLINE Vec dot_bf16(Vec a, Vec b, Vec sum) {
  typedef uint32_t Bits __attribute__((vector_size(sizeof(Vec))));
  sum = fma(Vec(Bits(a) & 0xffff0000), Vec(Bits(b) & 0xffff0000), sum);
  return fma(Vec(Bits(a) << 16), Vec(Bits(b) << 16), sum);
}
#endif

}  // namespace embserve::EMBSERVE_ISA
