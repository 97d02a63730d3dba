// A thin vector of floats for the instruction set being compiled, which the build names in
// EMBSERVE_ISA. Each back end gives, in the namespace of that name:
//
//   Vec, kLanes                      a GCC vector type, so + * < and ?: work on it
//   splat, fma, sum4                 sum4 writes the totals of four vectors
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

}  // namespace embserve::EMBSERVE_ISA
