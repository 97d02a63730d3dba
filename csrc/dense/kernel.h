// The dense kernels. A row's result has the same bits whatever rows are beside it.
#pragma once

#include <cstdint>

#include "base/isa.h"

namespace embserve {

// Weights in panels of `panel_width` outputs: each panel is its biases, then its weights input by
// input. The last is padded with zeros.
struct PackedLinear {
  const float* panels;
  int64_t inputs;
  int64_t outputs;
  bool relu;
};

struct DenseKernels {
  int panel_width;

  // Writes whole panels, so each row of `out` needs room for the padding.
  void (*linear)(const PackedLinear& layer, const float* in, int64_t in_stride, int64_t rows,
                 float* out, int64_t out_stride);

  // Sets `gram[i * stride + j]` to the dot product of vectors i and j, for every j <= i. `vectors`
  // and both sides of `gram` are padded to a multiple of kGramPadding, with any readable vector.
  void (*gram)(const float* const* vectors, int count, int dim, float* gram, int stride);
};

constexpr int kGramPadding = 12;

EMBSERVE_DECLARE_PER_ISA(extern const DenseKernels kDenseKernels)

}  // namespace embserve
