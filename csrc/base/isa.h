// Which builds of the CPU kernels this processor can run.
#pragma once

#include <vector>

namespace embserve {

enum class Isa { kPortable, kAvx2, kAvx512, kNeon };

const char* name_of(Isa isa);

// From the slowest to the fastest.
std::vector<Isa> supported_isas();

// The fastest, or the one that EMBSERVE_ISA names. Throws if this processor lacks that one.
Isa default_isa();

// Whether that build multiplies bf16 in hardware on this processor.
bool has_bf16_instructions(Isa isa);

}  // namespace embserve

// Declares a name in the namespace of every build, and picks one of them at run time.
#if defined(__x86_64__)
#define EMBSERVE_DECLARE_PER_ISA(...) \
  namespace portable {                \
  __VA_ARGS__;                        \
  }                                   \
  namespace avx2 {                    \
  __VA_ARGS__;                        \
  }                                   \
  namespace avx512 {                  \
  __VA_ARGS__;                        \
  }
#define EMBSERVE_FOR_ISA(isa, name) \
  ((isa) == Isa::kAvx512 ? avx512::name : (isa) == Isa::kAvx2 ? avx2::name : portable::name)
#elif defined(__aarch64__)
#define EMBSERVE_DECLARE_PER_ISA(...) \
  namespace portable {                \
  __VA_ARGS__;                        \
  }                                   \
  namespace neon {                    \
  __VA_ARGS__;                        \
  }
#define EMBSERVE_FOR_ISA(isa, name) ((isa) == Isa::kNeon ? neon::name : portable::name)
#else
#define EMBSERVE_DECLARE_PER_ISA(...) \
  namespace portable {                \
  __VA_ARGS__;                        \
  }
#define EMBSERVE_FOR_ISA(isa, name) (portable::name)
#endif
