#pragma once

#include <span>
#include <vector>

#include "base/buffer.h"
#include "dense/kernel_int8.h"

namespace embserve {

// Picks the kernels for an instruction set, with a dot product of bytes if this processor has one.
const Int8Kernels& int8_kernels_for(Isa isa);

// Writes the codes of one output's weights, and returns their scale. The scale is NaN if a weight
// is not finite.
float quantize_weights(std::span<const float> weights, int8_t* codes);

// A linear layer's weights in int8. It is immutable, so any number of threads may share it.
class Int8Layer {
 public:
  // With more inputs, a 32-bit sum could overflow.
  static constexpr int64_t kMostInputs = 1 << 17;

  // Quantizes `weight`, which is [outputs, inputs].
  Int8Layer(const Int8Kernels& kernels, const float* weight, int64_t inputs, int64_t outputs);

  // The call's segments must hold all of the layer's inputs, in order. Its weights are ignored.
  // Segments that repeat one row take less time, and give the same bits as copies of that row.
  void apply(const LinearCall& call) const;

 private:
  const Int8Kernels& kernels_;
  const int64_t depth_, outputs_;
  Buffer<int8_t> codes_;
  std::vector<float> scales_;
  std::vector<int32_t> totals_;
};

}  // namespace embserve
