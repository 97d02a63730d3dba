// The steps that compute a DenseGraph for a batch, given which inputs are the same for all rows.
// Work that depends only on those shared inputs is done once: whole nodes, the shared pairs of an
// interaction, and the shared part of a linear layer. Building a program takes microseconds and
// copies no weights. A program is immutable, so any number of threads may run it at once.
#pragma once

#include <span>

#include "dense/graph.h"
#include "telemetry/trace.h"

namespace embserve {

class DenseProgram {
 public:
  // The graph must outlive the program. `shared` has one flag for each of the graph's inputs.
  DenseProgram(const DenseGraph& graph, const std::vector<bool>& shared);

  // Reads only the first row of a shared input, and writes only the first row of a shared output.
  void run(std::span<const Matrix> inputs, std::span<const Matrix> outputs, int64_t rows,
           int threads) const;

  bool output_is_shared(size_t output) const { return all_shared(outputs_.at(output)); }
  int64_t multiplies_per_row() const { return per_row_.multiplies_per_row; }
  // Describes each step of `run`, for traces.
  std::vector<Kernel> kernels() const;

 private:
  struct Value {
    bool shared;
    Matrix constant{};
  };
  struct Linear {
    const Layer* layer;
    std::vector<int64_t> firsts;  // For each operand, the layer's input at which it starts.
    int partial;                  // The value that holds the shared inputs' sums, or -1.
    bool relu;
  };
  struct Interaction {
    int first;               // This step skips pairs whose vectors both come before this one.
    int side;                // The side length of the Gram matrix of dot products.
    std::vector<int> picks;  // For each result, its index in the Gram matrix.
  };
  struct Concat {};
  using Operation = std::variant<Linear, Interaction, Concat, DenseGraph::Sum, Arithmetic>;
  struct Step {
    Operation operation;
    Spans operands;
    int result;
    int64_t width;
    int64_t stride;  // The row stride of the result in scratch memory.
  };
  // Either the steps that run once for the shared row, or the steps that run for every row.
  struct Phase {
    bool shared;
    std::vector<Step> steps{};
    int64_t scratch_per_row = 0;
    int64_t multiplies_per_row = 0;
  };
  class Planner;
  class Block;

  bool all_shared(const Spans& spans) const;

  const DenseGraph& graph_;
  std::vector<Value> values_;
  std::vector<int> inputs_;
  std::vector<Spans> outputs_;
  Phase once_{.shared = true};
  Phase per_row_{.shared = false};
};

}  // namespace embserve
