// A run of fused dense operations over fp32 rows: linear layers, dot interactions, and the joins
// between them. It is built once, and can then run on any number of threads at once.
#pragma once

#include <span>
#include <utility>
#include <variant>
#include <vector>

#include "base/buffer.h"
#include "dense/kernel.h"

namespace embserve {

// Rows `stride` floats apart. A stride of 0 repeats one row.
struct Matrix {
  float* data;
  int64_t stride;
};

// Some adjacent columns of one of a program's values.
struct Columns {
  int value;
  int64_t first;
  int64_t count;
};

class DenseProgram {
 public:
  explicit DenseProgram(Isa isa);
  DenseProgram(const DenseProgram&) = delete;

  // Each of these returns all columns of a new value. Shapes that don't fit throw invalid_argument.
  Columns add_input(int64_t width);
  // `weight` is [outputs, in.count]; `bias` may be null. Both are copied.
  Columns add_linear(Columns in, const float* weight, const float* bias, int64_t outputs,
                     bool relu);
  Columns add_sigmoid(Columns in);
  Columns add_concat(std::vector<Columns> parts);
  // The dot products of the given pairs of equally wide vectors.
  Columns add_interaction(std::vector<Columns> vectors, std::vector<std::pair<int, int>> pairs);

  void add_output(Columns columns);

  void run(std::span<const Matrix> inputs, std::span<const Matrix> outputs, int64_t rows,
           int threads) const;

  Isa isa() const { return isa_; }
  std::vector<int64_t> input_widths() const;
  const std::vector<Columns>& outputs() const { return outputs_; }
  // The name of each step that `run` takes, in order.
  std::vector<const char*> operations() const;

 private:
  struct Value {
    int64_t width;
    int64_t stride;  // In scratch memory. Inputs are read where they lie.
  };
  struct Linear {
    Columns in;
    Buffer<float> panels;
    PackedLinear packed;
  };
  struct Sigmoid {
    Columns in;
  };
  struct Concat {
    std::vector<Columns> parts;
  };
  struct Interaction {
    std::vector<Columns> vectors;
    std::vector<int> picks;  // Into the Gram matrix.
  };
  using Operation = std::variant<Linear, Sigmoid, Concat, Interaction>;
  struct Step {
    Operation operation;
    int result;
  };
  class Block;

  void check(Columns columns) const;
  Columns add_step(Operation operation, int64_t width);

  Isa isa_;
  const DenseKernels* kernels_;
  std::vector<Value> values_;
  std::vector<int> inputs_;
  std::vector<Step> steps_;
  std::vector<Columns> outputs_;
  int64_t scratch_per_row_ = 0;
  int64_t multiplies_per_row_ = 0;
};

}  // namespace embserve
