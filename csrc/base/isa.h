// The CPU kernels are built once for each instruction set (ISA). This file picks a build to run.
#pragma once

#include <vector>

namespace embserve {

enum class Isa { kPortable, kAvx2, kAvx512, kNeon };

const char* name_of(Isa isa);

// Returns the instruction sets that this processor supports, from the slowest to the fastest.
std::vector<Isa> supported_isas();

// Returns the fastest supported set, or the one that the environment variable EMBSERVE_ISA names.
// Throws if this processor doesn't support the named set.
Isa default_isa();

// Returns whether the kernels for `isa` multiply bf16 in hardware on this processor.
bool has_bf16_instructions(Isa isa);

// Returns whether this processor adds a dot product of bytes to `isa`: VNNI, or Arm's `sdot`.
bool has_int8_dot_product(Isa isa);

}  // namespace embserve

// Repeats a declaration in every instruction set's namespace. Only compiled sets define it.
#define EMBSERVE_DECLARE_PER_ISA(...) \
  namespace portable {                \
  __VA_ARGS__;                        \
  }                                   \
  namespace avx2 {                    \
  __VA_ARGS__;                        \
  }                                   \
  namespace avx512 {                  \
  __VA_ARGS__;                        \
  }                                   \
  namespace neon {                    \
  __VA_ARGS__;                        \
  }

// Picks the definition of `name` that was built for `isa`, at run time.
#if defined(__x86_64__)
#define EMBSERVE_FOR_ISA(isa, name) \
  ((isa) == Isa::kAvx512 ? avx512::name : (isa) == Isa::kAvx2 ? avx2::name : portable::name)
#elif defined(__aarch64__)
#define EMBSERVE_FOR_ISA(isa, name) ((isa) == Isa::kNeon ? neon::name : portable::name)
#else
#define EMBSERVE_FOR_ISA(isa, name) (portable::name)
#endif
