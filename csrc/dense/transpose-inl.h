// The kernel that transposes a matrix, as kernel.h describes it.
#pragma once

#include "base/simd/vec.h"
#include "dense/kernel.h"

namespace embserve::EMBSERVE_ISA {
namespace {

// Interleaving the two halves of a square block transposes it in log2(kLanes) rounds.
void transpose(Matrix in, int64_t rows, int64_t columns, Matrix out) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Vec block[kLanes];
      EMBSERVE_UNROLL
      for (int r = 0; r < kLanes; ++r) {
        const float* start = in.data + least(row + r, rows - 1) * in.stride + column;
        block[r] = load_some(start, columns - column);
      }
      EMBSERVE_UNROLL
      for (int round = 1; round < kLanes; round *= 2) {
        Vec next[kLanes];
        EMBSERVE_UNROLL
        for (int r = 0; r < kLanes / 2; ++r) {
          interleave(block[r], block[r + kLanes / 2], next[2 * r], next[2 * r + 1]);
        }
        EMBSERVE_UNROLL
        for (int r = 0; r < kLanes; ++r) block[r] = next[r];
      }
      EMBSERVE_UNROLL
      for (int r = 0; r < kLanes; ++r) {
        if (column + r < columns) store(out.data + (column + r) * out.stride + row, block[r]);
      }
    }
  }
}

}  // namespace
}  // namespace embserve::EMBSERVE_ISA
