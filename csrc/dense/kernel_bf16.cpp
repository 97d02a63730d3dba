// The bf16 linear kernel, compiled once for each instruction set. Only this file is compiled with
// AVX-512's BF16 extension, so that the other kernels still run on processors that lack it.
#include "dense/linear-inl.h"

namespace embserve::EMBSERVE_ISA {
namespace {

struct Bf16Pairs {
  EMBSERVE_INLINE static Vec multiply_add(Vec a, Vec b, Vec sum) { return dot_bf16(a, b, sum); }
};

}  // namespace

void linear_bf16(const LinearCall& call) { linear<Bf16Pairs>(call); }

}  // namespace embserve::EMBSERVE_ISA
