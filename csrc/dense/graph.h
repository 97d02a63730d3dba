// A graph of fused dense operations with their weights, defined for one fp32 row. A DenseProgram
// runs it on a batch. Build the graph on one thread, and don't change it once a program uses it.
#pragma once

#include <utility>
#include <variant>
#include <vector>

#include "dense/layer.h"

namespace embserve {

// A range of adjacent columns of one value. A value is the result of a node.
struct Columns {
  int value;
  int64_t first;
  int64_t count;

  bool operator==(const Columns&) const = default;
};

// A row that is the concatenation of some column ranges.
using Spans = std::vector<Columns>;
int64_t width_of(const Spans& spans);
// Returns the spans that cover `count` columns of the row, starting at column `first`.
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
  // Sums over the middle axis of a row that is viewed as [any, terms, width].
  struct Sum {
    int64_t terms;
    int64_t width;
  };
  // Node i computes value i.
  struct Node {
    std::variant<Input, Constant, Linear, Interaction, Sum, Arithmetic> operation;
    std::vector<Spans> operands;
    int64_t width;
  };

  // bf16 works on any CPU, but is slower than fp32 unless `has_bf16_instructions(isa)`.
  DenseGraph(Isa isa, Precision precision);
  DenseGraph(const DenseGraph&) = delete;

  // Copies the weights into a new Layer, and returns the layer's number for `add_linear`.
  int add_layer(const float* weight, const float* bias, int64_t inputs, int64_t outputs);

  // Each of these adds a node and returns all its columns. Bad shapes throw invalid_argument.
  Columns add_input(int64_t width);
  Columns add_constant(const float* row, int64_t width);
  Columns add_linear(Spans in, int layer, bool relu);
  // Computes the dot products of the given pairs of vectors, which must be equally wide.
  Columns add_interaction(std::vector<Spans> vectors, Pairs pairs);
  Columns add_sum(Spans in, int64_t terms, int64_t width);
  // Each operand must be as wide as the result, or have one column, which is broadcast.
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
