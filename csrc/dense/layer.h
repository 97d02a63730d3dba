#pragma once

#include <vector>

#include "base/buffer.h"
#include "dense/kernel.h"

namespace embserve {

// The precision of a linear layer's weights and inputs. The bias, sums and results are always fp32.
enum class Precision { kFp32, kBf16 };

// An immutable linear layer, with its weights packed for one instruction set's kernels.
class Layer {
 public:
  // `weight` is [outputs, inputs]; `bias` may be null. Both are copied.
  Layer(const DenseKernels& kernels, Precision precision, const float* weight, const float* bias,
        int64_t inputs, int64_t outputs);

  // Applies the layer to the inputs in `segments`, and overwrites that list. The sums start from
  // the bias, or from `partial` if given: one row that an earlier call computed from other inputs.
  void apply(std::vector<Segment>& segments, const float* partial, bool relu, int64_t rows,
             Matrix out) const;

  int64_t inputs() const { return inputs_; }
  int64_t outputs() const { return outputs_; }

 private:
  void round_inputs(std::vector<Segment>& segments, int64_t rows) const;

  const DenseKernels* kernels_;
  Precision precision_;
  int64_t inputs_;
  int64_t outputs_;
  int64_t panel_pitch_;
  Buffer<float> panels_;
  Buffer<float> bias_;
};

}  // namespace embserve
