// Compiled once for each instruction set. For AVX-512, this file alone gets the BF16 extension,
// which the compiler would otherwise be free to use on processors that lack it.
#include "dense/linear-inl.h"

namespace embserve::EMBSERVE_ISA {
namespace {

struct Bf16Pairs {
  EMBSERVE_INLINE static Vec multiply_add(Vec a, Vec b, Vec sum) { return dot_bf16(a, b, sum); }
};

}  // namespace

void linear_bf16(const LinearCall& call) { linear<Bf16Pairs>(call); }

}  // namespace embserve::EMBSERVE_ISA
