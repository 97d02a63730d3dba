// The dense stage's CPU kernels. A row's result is bitwise the same whatever else is in its batch.
#pragma once

#include <cstdint>

#include "base/isa.h"

namespace embserve {

// A matrix whose rows start `stride` floats apart. A stride of 0 repeats one row.
struct Matrix {
  float* data;
  int64_t stride;
};

// Holds `count` of a layer's inputs, starting at input `first`, for every row. It is never empty.
struct Segment {
  Matrix in;
  int64_t first;
  int64_t count;
};

// The arguments of a linear layer. The weights are packed in panels. A panel holds the weights of
// `panel_width` outputs, ordered by input, and the last panel is padded with zeros. In bf16, two
// adjacent values fill the 32 bits of one float, and count as one input or weight.
struct LinearCall {
  const float* panels;
  int64_t panel_pitch;
  int64_t outputs;
  const float* start;  // The initial sums, such as the bias, padded like the panels.
  bool relu;
  const Segment* segments;  // Inputs outside these segments are left out of the sums.
  int64_t segment_count;
  int64_t rows;
  Matrix out;  // Whole panels are written, so each row needs room for the padding.
};

enum class Arithmetic { kAdd, kSubtract, kMultiply, kDivide, kMultiplyAdd, kRelu, kSigmoid };

struct Operand {
  const float* data;
  bool repeated;  // Whether `data` is a single number that is broadcast over the row.
};

constexpr int kMostOperands = 3;
constexpr int kGramRows = 3, kGramColumns = 4;

struct DenseKernels {
  int panel_width;
  void (*linear)(const LinearCall& call);
  void (*linear_bf16)(const LinearCall& call);
  void (*round_to_bf16)(const float* in, int64_t count, void* out);

  // Sets `gram[i * stride + j]` to the dot product of vectors i and j, for `first <= i < count` and
  // `j <= i`, and prefetches the `upcoming` vectors. It works in whole tiles, so `vectors` and both
  // axes of `gram` need `count + kGramColumns` entries. The extra vectors need only be readable.
  void (*gram)(const float* const* vectors, const float* const* upcoming, int first, int count,
               int dim, float* gram, int stride);

  // `elementwise` and `sum` may write up to one SIMD vector past the end of `out`.
  void (*elementwise)(Arithmetic arithmetic, const Operand* operands, int64_t count, float* out);
  // Adds up `terms` consecutive runs of `width` numbers.
  void (*sum)(const float* in, int64_t terms, int64_t width, float* out);
};

EMBSERVE_DECLARE_PER_ISA(extern const DenseKernels kDenseKernels)
EMBSERVE_DECLARE_PER_ISA(void linear_bf16(const LinearCall& call))

}  // namespace embserve
