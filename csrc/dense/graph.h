// What a fused run of dense operations computes for one fp32 row, and its weights. A DenseProgram
// says how. It is built on one thread, and must not change once a program has been made of it.
#pragma once

#include <utility>
#include <variant>
#include <vector>

#include "dense/layer.h"

namespace embserve {

// Some adjacent columns of one value.
struct Columns {
  int value;
  int64_t first;
  int64_t count;

  bool operator==(const Columns&) const = default;
};

// A row, as the pieces that make it up.
using Spans = std::vector<Columns>;
int64_t width_of(const Spans& spans);
// The spans of `count` of the row's elements.
Spans cut_spans(const Spans& spans, int64_t first, int64_t count);

class DenseGraph {
 public:
  using Pairs = std::vector<std::pair<int, int>>;

  struct Input {};
  struct Constant {
    Buffer<float> row;
  };
  struct Linear {
    int layer;
    bool relu;
  };
  struct Interaction {
    Pairs pairs;
  };
  // Over the middle axis of a row shaped [any, terms, width].
  struct Sum {
    int64_t terms;
    int64_t width;
  };
  // Node i makes value i.
  struct Node {
    std::variant<Input, Constant, Linear, Interaction, Sum, Arithmetic> operation;
    std::vector<Spans> operands;
    int64_t width;
  };

  // bf16 works anywhere, but is slower than fp32 unless `has_bf16_instructions(isa)`.
  DenseGraph(Isa isa, Precision precision);
  DenseGraph(const DenseGraph&) = delete;

  // Takes what a Layer does, and returns its number.
  int add_layer(const float* weight, const float* bias, int64_t inputs, int64_t outputs);

  // Each of these returns all columns of a new value. Shapes that don't fit throw invalid_argument.
  Columns add_input(int64_t width);
  Columns add_constant(const float* row, int64_t width);
  Columns add_linear(Spans in, int layer, bool relu);
  // The dot products of the given pairs of equally wide vectors.
  Columns add_interaction(std::vector<Spans> vectors, Pairs pairs);
  Columns add_sum(Spans in, int64_t terms, int64_t width);
  // An operand is as wide as the result, or has one column.
  Columns add_elementwise(Arithmetic arithmetic, std::vector<Spans> operands);

  void add_output(Spans spans);

  Isa isa() const { return isa_; }
  Precision precision() const { return precision_; }
  const DenseKernels& kernels() const { return EMBSERVE_FOR_ISA(isa_, kDenseKernels); }
  const Layer& layer(int number) const { return layers_.at(number); }
  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<Spans>& outputs() const { return outputs_; }
  const std::vector<int64_t>& input_widths() const { return input_widths_; }

 private:
  void check(const Spans& spans) const;
  Columns add(Node node);

  Isa isa_;
  Precision precision_;
  std::vector<Layer> layers_;
  std::vector<Node> nodes_;
  std::vector<Spans> outputs_;
  std::vector<int64_t> input_widths_;
};

}  // namespace embserve
