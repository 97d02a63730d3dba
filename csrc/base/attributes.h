#pragma once

// Compiler attributes for code that is built for several instruction sets, or for both CPU and GPU.
// Such functions must always be inlined: if one had an out-of-line copy, the linker could pick the
// AVX-512 copy for code that must run on any CPU.
#ifdef __CUDACC__
#define EMBSERVE_INLINE __host__ __device__ __forceinline__
#define EMBSERVE_UNROLL _Pragma("unroll")
#define EMBSERVE_NO_UNROLL _Pragma("unroll 1")
#else
#define EMBSERVE_INLINE [[gnu::always_inline]] inline
#define EMBSERVE_UNROLL _Pragma("GCC unroll 16")
#define EMBSERVE_NO_UNROLL
#endif
