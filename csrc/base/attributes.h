#pragma once

// For helpers in headers that several instruction sets, or host and device, compile. They must
// leave no out-of-line copy: the linker could hand the AVX-512 one to baseline code.
#ifdef __CUDACC__
#define EMBSERVE_INLINE __host__ __device__ __forceinline__
#define EMBSERVE_UNROLL _Pragma("unroll")
#define EMBSERVE_NO_UNROLL _Pragma("unroll 1")
#else
#define EMBSERVE_INLINE [[gnu::always_inline]] inline
#define EMBSERVE_UNROLL _Pragma("GCC unroll 16")
#define EMBSERVE_NO_UNROLL
#endif
