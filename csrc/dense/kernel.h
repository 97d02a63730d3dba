// The dense kernels. A row's result has the same bits whatever rows are beside it.
#pragma once

#include <cstdint>

#include "base/isa.h"

namespace embserve {

// Rows `stride` floats apart. A stride of 0 repeats one row.
struct Matrix {
  float* data;
  int64_t stride;
};

// A layer's inputs `first` to `first + count`, for every row. Never empty.
struct Segment {
  Matrix in;
  int64_t first;
  int64_t count;
};

// Weights lie in panels of `panel_width` outputs, input by input; the last is padded with zeros.
// In bf16, what counts as one input or weight is two neighbours in the 32 bits of a float.
struct LinearCall {
  const float* panels;
  int64_t panel_pitch;
  int64_t outputs;
  const float* start;  // What the sums start from, padded as the panels are.
  bool relu;
  const Segment* segments;  // Inputs that are in none of them are left out of the sums.
  int64_t segment_count;
  int64_t rows;
  Matrix out;  // Whole panels are written, so each row needs room for the padding.
};

enum class Arithmetic { kAdd, kSubtract, kMultiply, kDivide, kMultiplyAdd, kRelu, kSigmoid };

struct Operand {
  const float* data;
  bool repeated;  // Whether one number stands for the whole row.
};

constexpr int kMostOperands = 3;
constexpr int kGramRows = 3, kGramColumns = 4;

struct DenseKernels {
  int panel_width;
  void (*linear)(const LinearCall& call);
  void (*linear_bf16)(const LinearCall& call);
  void (*round_to_bf16)(const float* in, int64_t count, void* out);

  // Sets `gram[i * stride + j]` to the dot product of vectors i and j, for `first <= i < count` and
  // `j <= i`. It works in whole tiles, so `vectors` and both sides of `gram` need `kGramColumns`
  // more than `count`; any readable vector will do. Meanwhile it fetches the `upcoming` ones.
  void (*gram)(const float* const* vectors, const float* const* upcoming, int first, int count,
               int dim, float* gram, int stride);

  // These two may write up to a vector past the end of `out`.
  void (*elementwise)(Arithmetic arithmetic, const Operand* operands, int64_t count, float* out);
  // Adds up `terms` consecutive runs of `width` numbers.
  void (*sum)(const float* in, int64_t terms, int64_t width, float* out);
};

EMBSERVE_DECLARE_PER_ISA(extern const DenseKernels kDenseKernels)
EMBSERVE_DECLARE_PER_ISA(void linear_bf16(const LinearCall& call))

}  // namespace embserve
