// The kernels of a linear layer in int8. All of them compute the same codes and the same exact
// sums.
//
//   input  = row's scale * (code - row's zero)     with codes from 0 to kLargestInputCode
//   weight = output's scale * code                 with codes from -127 to 127
//
// Without a dot product instruction, the fastest kernel adds products in 16 bits, and widens only
// once for each step of 16 inputs. The inputs of a step go to two such sums, as `half_of_step`
// says. In each half, an output's positive codes add up to at most kMostCodesInHalf, and so do the
// magnitudes of its negative codes. No input can therefore saturate or overflow a 16-bit sum.
#pragma once

#include "dense/kernel.h"

namespace embserve {

constexpr int kStepInputs = 16;
constexpr int kLaneInputs = 4;  // This many codes fill a lane of 32 bits.
constexpr int kLargestInputCode = 127;
constexpr int kMostCodesInHalf = INT16_MAX / kLargestInputCode;
constexpr int kCodeSlack = 64;  // Quantizing may write this many bytes past a row's last code.

constexpr int half_of_step(int64_t input) { return input / 2 % 2; }

struct RowScale {
  // How far the codes reach above and below 0. Both are rounded up to four significant bits, so
  // that many rows have the same scale.
  float above, below;
  float scale;  // If the row holds an infinity or a NaN, this is NaN, and so are the row's results.
  int32_t zero;
};

// The inputs from `first` up to `end`. Both are multiples of kStepInputs.
struct StepRange {
  int64_t first, end;
};

// The codes of some of a layer's inputs. Each row holds those of the ranges, without gaps.
struct CodedRows {
  int64_t count;
  uint8_t* codes;
  int64_t stride;
  RowScale* scales;
  const StepRange* ranges;
  int64_t range_count;
  // If these are set, each row has integer sums, padded to whole panels, to start from or to store.
  const int32_t* const* starts = nullptr;
  int32_t* const* sums = nullptr;
};

// The codes are stored in panels of `Int8Kernels::panel_width` outputs, each of them laid out as
// [depth / kLaneInputs][panel_width][kLaneInputs]. Zeros pad the inputs and the last panel.
struct CodedWeights {
  const int8_t* codes;
  const float* scales;
  const int32_t* totals;  // The sum of each output's codes.
  int64_t depth;          // The number of inputs, rounded up to whole steps.
  int64_t outputs;
};

struct Int8Kernels {
  int panel_width;
  // Joins the segments in their order, and quantizes each row. A row's scale must come with the
  // least `above` and `below` that it is to have.
  void (*quantize)(const Segment* segments, int64_t segment_count, const CodedRows& rows);
  // Finishes the call, with these operands in place of its segments and its weights. If the rows
  // have `sums`, it only stores those.
  void (*multiply)(const LinearCall& call, const CodedRows& rows, const CodedWeights& weights);
};

EMBSERVE_DECLARE_PER_ISA(extern const Int8Kernels kInt8Kernels)
// These need AVX-512 VNNI or Arm's dot product, and exist only for those two instruction sets.
EMBSERVE_DECLARE_PER_ISA(extern const Int8Kernels kInt8DotKernels)

}  // namespace embserve
