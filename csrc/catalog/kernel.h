// The loops over whole columns. `kernel.cpp` is compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "base/isa.h"

namespace embserve {

struct ColumnKernels {
  // Sets bit i of `words` if `low <= values[i] <= high`, and clears no bit. `values` holds 64
  // signed integers of `width` bytes for each word, and both bounds must fit that width.
  void (*mark_range)(const void* values, int width, int64_t low, int64_t high, uint64_t* words,
                     int64_t count);
  int64_t (*count_bits)(const uint64_t* words, int64_t count);
};

EMBSERVE_DECLARE_PER_ISA(extern const ColumnKernels kColumnKernels)

}  // namespace embserve
