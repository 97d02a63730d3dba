#pragma once

#include <vector>

#include "base/buffer.h"
#include "dense/kernel.h"

namespace embserve {

// Of a linear layer's weights and inputs. Its bias, sums and results are always fp32.
enum class Precision { kFp32, kBf16 };

// A linear layer, packed for one set of kernels. Immutable.
class Layer {
 public:
  // `weight` is [outputs, inputs]; `bias` may be null. Both are copied.
  Layer(const DenseKernels& kernels, Precision precision, const float* weight, const float* bias,
        int64_t inputs, int64_t outputs);

  // Sums the products of the inputs in `segments`, which it uses up. It starts from the bias or, if
  // given, from `partial`: one row that this function made of the other inputs.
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
