// The dense stage's CPU kernels. A row's result is bitwise the same whatever else is in its batch.
// No kernel reads or writes past the end of a row, unless its comment says so.
#pragma once

#include <cstdint>

#include "base/isa.h"

namespace embserve {

// A matrix whose rows start `stride` floats apart. A stride of 0 repeats one row.
struct Matrix {
  float* data;
  int64_t stride;
};

// Holds `count` of a layer's inputs, starting at input `first`, for every row. It is never empty.
struct Segment {
  Matrix in;
  int64_t first;
  int64_t count;
};

// The right side of a matrix product, cut into panels of `width` outputs. The weight of input i for
// output j of panel p is at `data[p * pitch + i * stride + j]`. The last panel is padded to whole
// vectors. In bf16, two adjacent inputs' weights fill the 32 bits of one float, and count as one.
struct Panels {
  const float* data;
  int64_t outputs;
  int64_t width;
  int64_t pitch;
  int64_t stride;
};

constexpr int kMostAddends = 2;

struct LinearCall {
  Panels weights;
  const Segment* segments;  // Inputs outside these segments are left out of the sums.
  int64_t segment_count;
  int64_t rows;
  Matrix out;
  Matrix addends[kMostAddends] = {};  // The sums start from these, such as a bias and a residual.
  int addend_count = 0;
  bool relu = false;
};

// clang-format off
enum class Op : uint8_t {
  kLoad, kNumber, kSpread, kSum, kDot, kLargest, kSmallest,
  kAdd, kSubtract, kMultiply, kDivide, kMultiplyAdd, kMaximum, kMinimum, kPower,
  kEqual, kUnequal, kLess, kAtMost, kWhere,
  kAbs, kRelu, kSqrt, kExp, kExpm1, kSigmoid, kTanh, kErf, kLog, kLog1p, kSin, kCos,
  kFloor, kCeil, kTrunc, kRound,
  kFloorDivide, kRemainder, kWrapToInt32,  // Only for integers. A divisor is a positive number.
};
// clang-format on

// One operation of a fused loop over the elements of a matrix. Booleans are the numbers 0 and 1.
//
// A "column" result has one number for each row. kSum, kDot, kLargest and kSmallest reduce each row
// to a column, and kSpread repeats a column along the rows. Operations from kAdd on are
// elementwise.
struct Instruction {
  Op op;
  bool column;
  int operands[3];  // Earlier instructions, or -1. For kLoad, the first is the index of a source.
  float number;     // For kNumber in a loop over floats.
  int64_t integer;  // For kNumber in a loop over integers.
  int slot;         // The part of the scratch memory that holds the result.
};

// A matrix with a stride for each axis.
struct Strided {
  float* data;
  int64_t row;
  int64_t column;
  bool padded = false;  // If so, the kernel may read and write each row in whole vectors.
};

// Where an instruction's result is. Either stride is 0 if the result repeats in that direction.
struct Vectors {
  float* data;
  int64_t row;
  int64_t step;  // From one vector of a row to the next.
};

// Runs the instructions on a few rows at a time, so that their results stay in the L1 cache.
struct LoopCall {
  const Instruction* instructions;
  int count;
  Op store;          // kLoad stores the last result. kAdd, kMaximum and kMinimum accumulate it.
  bool has_columns;  // If so, rows are never cut.
  const Strided* sources;
  Strided out;
  int64_t rows;
  int64_t width;
  float* scratch;    // 16 floats for each instruction, then `slot_floats` for each slot.
  Vectors* results;  // Room for each instruction.
};

constexpr int64_t kChunkFloats = 1024;

// A chunk may be a quarter larger than usual. A loop with columns takes four rows if it can.
constexpr int64_t slot_floats(bool has_columns, int64_t width) {
  const int64_t padded = (width + 15) / 16 * 16;
  if (!has_columns || 4 * padded <= kChunkFloats) return 5 * kChunkFloats / 4;
  return padded > kChunkFloats ? padded : 5 * padded;
}

enum class Cell { kGru, kLstm };

// One step of a recurrent layer, with the gates in torch's order. An LSTM's state is h, and then c.
struct CellCall {
  Cell cell;
  int64_t rows;
  int64_t size;                   // The length of h.
  Matrix from_input, from_state;  // Their shares of the gates.
  Matrix before, after;           // The states.
};

constexpr int kGramRows = 3, kGramColumns = 4;

struct DenseKernels {
  int lanes;
  int widest_panel;
  void (*linear)(const LinearCall& call);
  void (*linear_bf16)(const LinearCall& call);
  void (*round_to_bf16)(const float* in, int64_t count, void* out);
  void (*loop)(const LoopCall& call);
  void (*cell)(const CellCall& call);

  // Transposes `in`, which is `rows` x `columns`. Each row of `out` is padded to whole vectors.
  void (*transpose)(Matrix in, int64_t rows, int64_t columns, Matrix out);

  // Sets `gram[i * stride + j]` to the dot product of vectors i and j, for `first <= i < count` and
  // `j <= i`, and prefetches the `upcoming` vectors. It works in whole tiles, so `vectors` and both
  // axes of `gram` need `count + kGramColumns` entries. The extra vectors need only be readable.
  void (*gram)(const float* const* vectors, const float* const* upcoming, int first, int count,
               int dim, float* gram, int stride);
};

EMBSERVE_DECLARE_PER_ISA(extern const DenseKernels kDenseKernels)
EMBSERVE_DECLARE_PER_ISA(void linear_bf16(const LinearCall& call))

}  // namespace embserve
