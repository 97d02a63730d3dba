// A dense stage as the compiler in `app/embserve/compiler/dense/` leaves it: steps that are defined
// for one row, with sizes that are polynomials in the lengths of the batch's sequences.
//
// A program doesn't change once it is built, so any number of threads may run it at once. It trusts
// the compiler, and checks only what a batch can change: the inputs' shapes, and indices.
#pragma once

#include <optional>

#include "dense/ops.h"
#include "telemetry/trace.h"

namespace embserve {

// One input of a program: a dense input of the batch, or a feature's embeddings.
struct Feed {
  Shape row_shape;
  bool shared;  // Whether it has one row for each request, instead of one for each row.
  std::byte* data = nullptr;
  int64_t pitch = 0;  // The bytes from one row to the next.
};

struct DenseProgram : std::enable_shared_from_this<DenseProgram> {
  // How often a value is computed: once for a batch, for each request, or for each row. A value
  // has that many "instances".
  enum Scope { kConstant, kRequest, kRow };

  struct Value {
    // A hoisted value outlives its scope's phase, so all its instances are kept. Other values are
    // kept for one block of instances, or for one tile of a block.
    enum Storage { kInput, kWeights, kOutput, kHoisted, kBlock, kTile };

    DType dtype;
    Scope scope;
    Storage storage;
    Size pitch;     // The elements from one instance to the next, at most.
    int index = 0;  // Which of the inputs, the weights or the outputs it is.
  };

  // A strided view of a value, with one stride for each axis of the step. Both are in elements.
  struct Access {
    int value;
    Size offset;
    std::vector<Size> strides;
  };

  // A value that holds a start and a length, which set this symbol and the next for each instance.
  struct Window {
    int value;
    int symbol;
  };

  struct Step {
    ops::Operation operation;
    std::vector<Size> extents;
    std::vector<Access> operands;  // The result comes first.
    std::vector<Window> windows = {};
  };

  // Each slot lists values that are never needed at the same time, and so share their memory.
  using Slots = std::vector<std::vector<int>>;

  // Steps that all run on one tile before any runs on the next. Without slots, the tile is a block.
  struct Group {
    std::vector<Step> steps;
    Slots slots = {};
  };

  struct Phase {
    std::vector<Group> groups;
    Slots slots;
    Size work;  // An estimate of the multiplications for one instance.
    int64_t weight_bytes = 0;
    KernelCalls kernels;
  };

  struct Input {
    std::vector<Size> row_shape;
    bool shared;
  };

  struct Output {
    DType dtype;
    std::vector<Size> row_shape;
  };

  // Returns the symbols' values for these inputs, or nothing if the program isn't made for them.
  std::optional<Symbols> bind(std::span<const Feed> feeds) const;

  Isa isa;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::vector<std::shared_ptr<const Buffer<std::byte>>> weights;
  std::vector<Value> values;
  std::array<Phase, 3> phases;  // One for each scope.
  int symbol_count = 0;
  std::vector<Size> guards;  // The compiler assumed that none of these is negative.
  bool calls_torch = false;  // If so, the program runs on the caller's thread, in large tiles.
};

}  // namespace embserve
