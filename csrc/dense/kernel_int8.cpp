// The kernels that kernel_int8.h describes. This file is compiled once for each instruction set,
// and again with EMBSERVE_INT8_DOT for a set whose dot product of bytes is an optional extension.
#include "dense/kernel_int8.h"

#include "dense/linear-inl.h"
#include "dense/quantize-inl.h"

namespace embserve::EMBSERVE_ISA {
namespace {

typedef int16_t Shorts __attribute__((vector_size(sizeof(Vec))));

// The four input codes at `address`, in every lane.
EMBSERVE_INLINE Ints splat_codes(const uint8_t* address) {
  return Ints{} + read_unaligned<int32_t>(address);
}

#if defined(EMBSERVE_INT8_DOT)

constexpr int kCodeRows = 6;

EMBSERVE_INLINE Ints add_products(Ints sum, Ints in, Ints weights) {
#if defined(EMBSERVE_ISA_AVX512)
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(in), __m512i(weights)));
#else
  return vdotq_s32(sum, int8x16_t(in), int8x16_t(weights));
#endif
}

#else

// Each result has a 16-bit and a 32-bit sum, so a tile has fewer rows than with a dot product.
constexpr int kCodeRows = kPanelVectors == 2 ? 4 : 3;

// `pair_products` multiplies bytes, and `widen` takes 16-bit numbers. Both add up adjacent pairs.
#if defined(EMBSERVE_ISA_AVX512)
EMBSERVE_INLINE Shorts pair_products(Ints in, Ints weights) {
  return Shorts(_mm512_maddubs_epi16(__m512i(in), __m512i(weights)));
}
EMBSERVE_INLINE Ints widen(Shorts sums) {
  return Ints(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1)));
}
#elif defined(EMBSERVE_ISA_AVX2)
EMBSERVE_INLINE Shorts pair_products(Ints in, Ints weights) {
  return Shorts(_mm256_maddubs_epi16(__m256i(in), __m256i(weights)));
}
EMBSERVE_INLINE Ints widen(Shorts sums) {
  return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
}
#elif defined(EMBSERVE_ISA_NEON)
EMBSERVE_INLINE Shorts pair_products(Ints in, Ints weights) {
  const int8x16_t a = int8x16_t(in), b = int8x16_t(weights);
  return vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
}
EMBSERVE_INLINE Ints widen(Shorts sums) { return vpaddlq_s16(sums); }
#else
EMBSERVE_INLINE Shorts pair_products(Ints in, Ints weights) {
  const Shorts even_weights = Shorts(Bits(weights) << 8) >> 8;
  return (Shorts(in) & 0xff) * even_weights + (Shorts(in) >> 8) * (Shorts(weights) >> 8);
}
EMBSERVE_INLINE Ints widen(Shorts sums) {
  return (Ints(Bits(sums) << 16) >> 16) + (Ints(sums) >> 16);
}
#endif

// Stops the compiler from reordering a step's sums, for which it would run out of registers.
EMBSERVE_INLINE void keep_in_order([[maybe_unused]] Shorts& value) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(value));
#endif
}

#endif

template <int kRows, int kVectors>
EMBSERVE_INLINE void add_step(Ints (&sums)[kRows][kVectors], const uint8_t* in, int64_t stride,
                              const int8_t* weights) {
  [[maybe_unused]] Shorts halves[kRows][kVectors];
  EMBSERVE_UNROLL
  for (int at = 0; at < kStepInputs; at += kLaneInputs) {
    Ints w[kVectors];
    EMBSERVE_UNROLL
    for (int c = 0; c < kVectors; ++c) {
      w[c] = read_unaligned<Ints>(weights + at * kPanelWidth + c * sizeof(Ints));
    }
    EMBSERVE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Ints x = splat_codes(in + r * stride + at);
      EMBSERVE_UNROLL
      for (int c = 0; c < kVectors; ++c) {
#if defined(EMBSERVE_INT8_DOT)
        sums[r][c] = add_products(sums[r][c], x, w[c]);
#else
        halves[r][c] = (at ? halves[r][c] : Shorts{}) + pair_products(x, w[c]);
        keep_in_order(halves[r][c]);
        if (at + kLaneInputs == kStepInputs) sums[r][c] += widen(halves[r][c]);
#endif
      }
    }
  }
}

// Computes `kVectors` vectors of outputs from `first` on, for rows from `row` on, `kRows` at a
// time.
template <int kRows, int kVectors>
void coded_tiles(const LinearCall& call, const CodedRows& rows, const CodedWeights& weights,
                 int64_t first, int64_t row) {
  const int64_t depth = weights.depth, in_last = weights.outputs - first - (kVectors - 1) * kLanes;
  const int8_t* const panel = weights.codes + first * depth;
  constexpr int kStepBytes = kStepInputs * kPanelWidth;
  // The first tiles prefetch the next panel, each of them another cache line of every step.
  int64_t ahead = kPanelWidth * depth;
  for (; row + kRows <= rows.count; row += kRows) {
    const auto for_each_result = [&](auto visit) __attribute__((always_inline)) {
      EMBSERVE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        EMBSERVE_UNROLL
        for (int c = 0; c < kVectors; ++c) visit(r, c, c + 1 < kVectors ? kLanes : in_last);
      }
    };
    Ints sums[kRows][kVectors] = {};
    if (rows.starts) {
      for_each_result([&](int r, int c, int64_t) __attribute__((always_inline)) {
        sums[r][c] = read_unaligned<Ints>(rows.starts[row + r] + first + c * kLanes);
      });
    }
    const int64_t stride = rows.stride;
    const uint8_t* in = rows.codes + row * stride;
    for (const StepRange *own = rows.ranges, *end = own + rows.range_count; own != end; ++own) {
      const int8_t *step = panel + own->first * kPanelWidth, *last = panel + own->end * kPanelWidth;
      do {
        if constexpr (kRows == kCodeRows) __builtin_prefetch(step + ahead, 0, 2);
        add_step(sums, in, stride, step);
        in += kStepInputs;
      } while ((step += kStepBytes) != last);
    }
    ahead = least(ahead + 64, kPanelWidth * depth + kStepBytes - 64);
    if (rows.sums) {
      for_each_result([&](int r, int c, int64_t) __attribute__((always_inline)) {
        const Ints sum = sums[r][c];
        memcpy(rows.sums[row + r] + first + c * kLanes, &sum, sizeof sum);
      });
      continue;
    }

    Vec results[kRows][kVectors];
    for_each_result([&](int r, int c, int64_t) __attribute__((always_inline)) {
      const auto [above, below, scale, zero] = rows.scales[row + r];
      const int64_t output = first + c * kLanes;
      const Ints sum = sums[r][c] - zero * read_unaligned<Ints>(weights.totals + output);
      results[r][c] = __builtin_convertvector(sum, Vec) * (load(weights.scales + output) * scale);
    });
    for (int i = 0; i < call.addend_count; ++i) {
      const Matrix addend = call.addends[i];
      for_each_result([&](int r, int c, int64_t count) __attribute__((always_inline)) {
        const float* from = addend.data + (row + r) * addend.stride + first;
        results[r][c] += load_some(from + c * kLanes, count);
      });
    }
    const Matrix out = call.out;
    const Vec floor = splat(call.relu ? 0 : -__builtin_inff());
    for_each_result([&](int r, int c, int64_t count) __attribute__((always_inline)) {
      float* to = out.data + (row + r) * out.stride + first;
      store_some(to + c * kLanes, at_least(results[r][c], floor), count);
    });
  }
  if constexpr (kRows > 1) {
    if (row < rows.count) coded_tiles<kRows - 1, kVectors>(call, rows, weights, first, row);
  }
}

template <int kVectors = kPanelVectors>
void coded_panel(const LinearCall& call, const CodedRows& rows, const CodedWeights& weights,
                 int64_t first) {
  if constexpr (kVectors > 1) {
    if (weights.outputs - first <= (kVectors - 1) * kLanes) {
      return coded_panel<kVectors - 1>(call, rows, weights, first);
    }
  }
  coded_tiles<kCodeRows, kVectors>(call, rows, weights, first, 0);
}

void multiply_codes(const LinearCall& call, const CodedRows& rows, const CodedWeights& weights) {
  for (int64_t first = 0; first < weights.outputs; first += kPanelWidth) {
    coded_panel(call, rows, weights, first);
  }
}

}  // namespace

#if defined(EMBSERVE_INT8_DOT)
const Int8Kernels kInt8DotKernels{kPanelWidth, quantize_rows, multiply_codes};
#else
const Int8Kernels kInt8Kernels{kPanelWidth, quantize_rows, multiply_codes};
#endif

}  // namespace embserve::EMBSERVE_ISA
