// The dense kernels that kernel.h describes. This file is compiled once for each instruction set.
#include "dense/kernel.h"

#include "dense/linear-inl.h"
#include "dense/loop-inl.h"
#include "dense/transpose-inl.h"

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

void cell(const CellCall& call) {
  const int64_t size = call.size;
  for (int64_t row = 0; row < call.rows; ++row) {
    for (int64_t at = 0; at < size; at += kLanes) {
      const auto place = [&](Matrix of, int part) {
        return of.data + row * of.stride + part * size + at;
      };
      const auto read = [&](Matrix of, int part) { return load_some(place(of, part), size - at); };
      const auto gate = [&](int i) { return read(call.from_input, i) + read(call.from_state, i); };
      const Vec first = sigmoid(gate(0)), second = sigmoid(gate(1));
      if (call.cell == Cell::kGru) {
        const Vec fresh = tanh(fma(first, read(call.from_state, 2), read(call.from_input, 2)));
        store_some(place(call.after, 0), fma(second, read(call.before, 0) - fresh, fresh),
                   size - at);
      } else {
        const Vec memory = fma(second, read(call.before, 1), first * tanh(gate(2)));
        store_some(place(call.after, 0), sigmoid(gate(3)) * tanh(memory), size - at);
        store_some(place(call.after, 1), memory, size - at);
      }
    }
  }
}

}  // namespace

const DenseKernels kDenseKernels{kLanes, kPanelWidth, linear<Fp32>, linear_bf16, round_to_bf16,
                                 loop,   cell,        transpose,    gram};

}  // namespace embserve::EMBSERVE_ISA
