// The operations that a step of a dense program may be. Each comment lists the step's axes after
// the batch's, and its operands after the result. "..." stands for any number of further axes.
//
// Operations are immutable, so any number of threads may run one at once.
#pragma once

#include <functional>
#include <memory>
#include <stdexcept>
#include <variant>

#include "dense/layer.h"
#include "dense/nest.h"
#include "dense/size.h"

namespace embserve::ops {

// Elementwise arithmetic and reductions on floats. Axes: any. Operands: the sources of kLoad.
struct Loop {
  // Assigns each instruction's slot. If `store` accumulates, the step first resets the result.
  Loop(std::vector<Instruction> instructions, Op store);

  std::vector<Instruction> instructions;
  Op store;
  bool has_columns = false;
  int slots = 0;
};

// Elementwise arithmetic in int64. Loads and the store convert from and to each operand's dtype.
struct IntegerLoop {
  std::vector<Instruction> instructions;
};

// Axes: the vectors of a row. Operands: one vector for each span, then up to two addends. All of
// these vectors are contiguous.
struct Linear {
  std::shared_ptr<const Layer> layer;
  std::vector<std::pair<int64_t, int64_t>> spans;  // The first input and the number of inputs.
  bool relu;
};

// Axes: ..., M, N, K. Operands: [M, K] with contiguous rows, and [K, N] with contiguous rows or
// columns. The result has contiguous rows.
struct Product {};

// Computes `weigh(queries @ keys) @ values` for a few queries at a time, so that the scores never
// take more memory than that. Axes: ..., M, N, K, E. Operands: [M, K], [K, N] and [N, E], laid out
// as for a Product, then the loop's sources other than the first, which is the scores.
struct Attention {
  Loop weigh;
};

// Dot products of chosen pairs of vectors. Axes: the vectors' length. Operands: the vectors.
struct Pairs {
  explicit Pairs(const std::vector<std::pair<int, int>>& pairs);

  int first = INT32_MAX;   // No pair has both of its vectors before this one.
  int side = 0;            // The side length of the Gram matrix of dot products.
  std::vector<int> picks;  // For each result, its index in the Gram matrix.
};

// The state of a GRU or an LSTM after each step. Axes: ..., the steps. Operands: the inputs' share
// of the gates, the layer's bias, and the state before the first step. All are contiguous vectors.
struct Recurrence {
  std::shared_ptr<const Layer> layer;  // Gives the state's share of the gates.
  Cell cell;
  int64_t size;
};

// Picks elements by index. Axes: the result's. Operands: the source, and the int64 indices.
struct Take {
  Size length;  // The length and the stride of the source's indexed axis.
  Size stride;
  bool wraps;        // Whether a negative index counts from the end.
  std::string node;  // The graph's node, for the error.
};

// The int64 numbers `start + i * step`. Axes: i.
struct Ramp {
  Size start;
  Size step;
};

// Finds the shortest range that holds every position at which some operand is not 0, and gives its
// start and length as int64. An operand of all zeros asks for position 0. Axes: the positions.
struct Window {};

// Work that is left to torch. Axes: none. Each operand has its own axes, and so has each result.
struct Foreign {
  struct Tensor {
    DType dtype;
    void* data;
    std::vector<size_t> shape;  // The batch axis comes first.
    std::vector<int64_t> strides;
  };

  std::vector<std::vector<Size>> shapes;
  std::function<void(const std::vector<Tensor>&)> call;
};

using Operation = std::variant<Loop, IntegerLoop, Linear, Product, Attention, Pairs, Recurrence,
                               Take, Ramp, Window, Foreign>;

struct BadIndex : std::out_of_range {
  BadIndex(std::string node, const std::string& problem)
      : std::out_of_range(problem), node(std::move(node)) {}

  std::string node;
};

// What an operation needs besides its loops.
struct Setting {
  const DenseKernels& kernels;
  const Symbols& symbols;
};

// Each of these may rearrange `nest`.
void run(const Loop& op, Nest& nest, Setting setting);
void run(const IntegerLoop& op, Nest& nest, Setting setting);
void run(const Linear& op, Nest& nest, Setting setting);
void run(const Product& op, Nest& nest, Setting setting);
void run(const Attention& op, Nest& nest, Setting setting);
void run(const Pairs& op, Nest& nest, Setting setting);
void run(const Recurrence& op, Nest& nest, Setting setting);
void run(const Take& op, Nest& nest, Setting setting);
void run(const Ramp& op, Nest& nest, Setting setting);
void run(const Window& op, Nest& nest, Setting setting);
void run(const Foreign& op, Nest& nest, Setting setting);

// Runs a loop on one matrix.
void run_on_matrix(const Loop& op, const DenseKernels& kernels, const Strided* sources, Strided out,
                   int64_t rows, int64_t width);

}  // namespace embserve::ops
