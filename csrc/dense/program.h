// The steps that compute a DenseGraph for a batch, given which inputs all its rows share. Whatever
// follows from those alone is done once: whole nodes, the shared pairs of an interaction, and the
// shared inputs' part of a linear layer. Making one takes microseconds, and copies no weights.
// Immutable, so any number of threads may run it at once.
#pragma once

#include <span>

#include "dense/graph.h"
#include "telemetry/trace.h"

namespace embserve {

class DenseProgram {
 public:
  // Borrows the graph. `shared` has a flag for each of its inputs.
  DenseProgram(const DenseGraph& graph, const std::vector<bool>& shared);

  // Of a shared input or output, only the first row is touched.
  void run(std::span<const Matrix> inputs, std::span<const Matrix> outputs, int64_t rows,
           int threads) const;

  bool output_is_shared(size_t output) const { return all_shared(outputs_.at(output)); }
  int64_t multiplies_per_row() const { return per_row_.multiplies_per_row; }
  // What `run` does, step by step, for traces.
  std::vector<Kernel> kernels() const;

 private:
  struct Value {
    bool shared;
    Matrix constant{};
  };
  struct Linear {
    const Layer* layer;
    std::vector<int64_t> firsts;  // Which of the layer's inputs each operand starts at.
    int partial;                  // The value that holds the other inputs' sums, or -1.
    bool relu;
  };
  struct Interaction {
    int first;               // No pair lies wholly among the vectors before this one.
    int side;                // Of the Gram matrix.
    std::vector<int> picks;  // Into it.
  };
  struct Concat {};
  using Operation = std::variant<Linear, Interaction, Concat, DenseGraph::Sum, Arithmetic>;
  struct Step {
    Operation operation;
    Spans operands;
    int result;
    int64_t width;
    int64_t stride;  // Of its result, in scratch memory.
  };
  // The steps for one shared row, or those for every row.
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
