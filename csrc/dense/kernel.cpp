// The dense kernels that kernel.h describes. This file is compiled once for each instruction set.
#include "dense/kernel.h"

#include "base/simd/vec.h"
#include "dense/linear-inl.h"

namespace embserve::EMBSERVE_ISA {
namespace {

struct Fp32 {
  EMBSERVE_INLINE static Vec multiply_add(Vec a, Vec b, Vec sum) { return fma(a, b, sum); }
};

// Rounds to the nearest bf16, with ties to even.
void round_to_bf16(const float* __restrict in, int64_t count, void* __restrict out) {
  for (int64_t i = 0; i < count; ++i) {
    const auto bits = read_unaligned<uint32_t>(in + i);
    const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    const uint16_t rounded = (is_nan ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    memcpy(static_cast<uint16_t*>(out) + i, &rounded, sizeof rounded);
  }
}

// Calls `visit(at, fetch)` for each vector of a row, where `fetch(row)` loads that row's vector.
template <class Visit>
EMBSERVE_INLINE void for_each_vector(int64_t count, Visit visit) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    visit(at, [at](const float* row) { return load(row + at); });
  }
  if (const int bytes = static_cast<int>((count - at) * sizeof(float))) {
    visit(at, [at, bytes](const float* row) { return load_bytes(row + at, bytes); });
  }
}

void gram(const float* const* vectors, const float* const* upcoming, int first, int count, int dim,
          float* gram, int stride) {
  int fetched = first;
  for (int i = first; i < count; i += kGramRows) {
    for (int j = 0; j < least(i + kGramRows, count); j += kGramColumns) {
      Vec sums[kGramRows][kGramColumns] = {};
      const float* wanted = upcoming[least(fetched++, count - 1)];
      for_each_vector(dim, [&](int64_t at, auto fetch) __attribute__((always_inline)) {
        __builtin_prefetch(wanted + at);
        const Vec left[] = {fetch(vectors[i]), fetch(vectors[i + 1]), fetch(vectors[i + 2])};
        EMBSERVE_UNROLL
        for (int c = 0; c < kGramColumns; ++c) {
          const Vec right = fetch(vectors[j + c]);
          EMBSERVE_UNROLL
          for (int r = 0; r < kGramRows; ++r) sums[r][c] = fma(left[r], right, sums[r][c]);
        }
      });
      EMBSERVE_UNROLL
      for (int r = 0; r < kGramRows; ++r) {
        sum4(sums[r][0], sums[r][1], sums[r][2], sums[r][3], gram + (i + r) * stride + j);
      }
    }
  }
}

void elementwise(Arithmetic arithmetic, const Operand* operands, int64_t count, float* out) {
  const auto map = [&](auto formula) {
    for_each_vector(count, [&](int64_t at, auto fetch) {
      store(out + at, formula([&](int i) {
              return operands[i].repeated ? splat(*operands[i].data) : fetch(operands[i].data);
            }));
    });
  };
  switch (arithmetic) {
    case Arithmetic::kAdd:
      return map([](auto x) { return x(0) + x(1); });
    case Arithmetic::kSubtract:
      return map([](auto x) { return x(0) - x(1); });
    case Arithmetic::kMultiply:
      return map([](auto x) { return x(0) * x(1); });
    case Arithmetic::kDivide:
      return map([](auto x) { return x(0) / x(1); });
    case Arithmetic::kMultiplyAdd:
      return map([](auto x) { return fma(x(0), x(1), x(2)); });
    case Arithmetic::kRelu:
      return map([](auto x) { return relu(x(0)); });
    case Arithmetic::kSigmoid:
      for (int64_t i = 0; i < count; ++i) out[i] = 1 / (1 + __builtin_expf(-operands->data[i]));
  }
}

void sum(const float* in, int64_t terms, int64_t width, float* out) {
  if (width == 1) {
    Vec total{};
    for_each_vector(terms, [&](int64_t, auto fetch) { total += fetch(in); });
    return sum4(total, Vec{}, Vec{}, Vec{}, out);
  }
  for_each_vector(width, [&](int64_t at, auto fetch) {
    Vec total{};
    for (int64_t term = 0; term < terms; ++term) total += fetch(in + term * width);
    store(out + at, total);
  });
}

}  // namespace

const DenseKernels kDenseKernels{kPanelWidth, linear<Fp32>, linear_bf16, round_to_bf16,
                                 gram,        elementwise,  sum};

}  // namespace embserve::EMBSERVE_ISA
