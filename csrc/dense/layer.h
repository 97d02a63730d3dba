#pragma once

#include <optional>
#include <vector>

#include "base/buffer.h"
#include "dense/int8_layer.h"
#include "dense/kernel.h"

namespace embserve {

// The precision of a linear layer's weights and inputs. The bias and results are always fp32.
enum class Precision { kFp32, kBf16, kInt8 };

// Returns the width that spreads `outputs` evenly over as few panels as possible.
int64_t panel_width(const DenseKernels& kernels, int64_t outputs);

// A linear layer's weights, packed for one instruction set's kernels. A layer is immutable, so any
// number of programs and threads may share it.
class Layer : public std::enable_shared_from_this<Layer> {
 public:
  // Copies `weight`, which is [outputs, inputs].
  Layer(Isa isa, Precision precision, const float* weight, int64_t inputs, int64_t outputs);

  // Runs the call on these segments and the layer's weights. It overwrites both arguments. In
  // int8, the segments must hold all of the layer's inputs, in order.
  void apply(std::vector<Segment>& segments, LinearCall& call) const;

 private:
  void round_inputs(std::vector<Segment>& segments, int64_t rows) const;

  const DenseKernels* kernels_;
  Precision precision_;
  Buffer<float> memory_;
  Panels panels_;
  std::optional<Int8Layer> int8_;  // If it is set, it holds the weights instead of the panels.
};

}  // namespace embserve
