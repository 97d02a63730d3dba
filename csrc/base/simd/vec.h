// SIMD vectors of floats for the instruction set being compiled, which the build names in the macro
// EMBSERVE_ISA. Each instruction set's header defines these names in its own namespace:
//
//   Vec, kLanes                a GCC vector type, on which + * < and ?: work, and its length
//   splat, fma, sum4           broadcast, multiply-add, and the totals of four vectors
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

#if !defined(EMBSERVE_ISA_AVX512)
// Emulates `vdpbf16ps`, adding in the same order. Only the real instruction treats subnormals as 0.
EMBSERVE_INLINE Vec dot_bf16(Vec a, Vec b, Vec sum) {
  typedef uint32_t Bits __attribute__((vector_size(sizeof(Vec))));
  sum = fma(Vec(Bits(a) & 0xffff0000), Vec(Bits(b) & 0xffff0000), sum);
  return fma(Vec(Bits(a) << 16), Vec(Bits(b) << 16), sum);
}
#endif

}  // namespace embserve::EMBSERVE_ISA
