#pragma once

#include <vector>

#include "base/buffer.h"
#include "dense/kernel.h"

namespace embserve {

// The precision of a linear layer's weights and inputs. The bias, sums and results are always fp32.
enum class Precision { kFp32, kBf16 };

// Returns the width that spreads `outputs` evenly over as few panels as possible.
int64_t panel_width(const DenseKernels& kernels, int64_t outputs);

// A linear layer's weights, packed for one instruction set's kernels. A layer is immutable, so any
// number of programs and threads may share it.
class Layer : public std::enable_shared_from_this<Layer> {
 public:
  // Copies `weight`, which is [outputs, inputs].
  Layer(Isa isa, Precision precision, const float* weight, int64_t inputs, int64_t outputs);

  // Runs the call on these segments and the layer's weights. It overwrites both arguments.
  void apply(std::vector<Segment>& segments, LinearCall& call) const;

 private:
  void round_inputs(std::vector<Segment>& segments, int64_t rows) const;

  const DenseKernels* kernels_;
  Precision precision_;
  Buffer<float> memory_;
  Panels panels_;
};

}  // namespace embserve
