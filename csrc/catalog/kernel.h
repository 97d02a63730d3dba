// The loops over whole columns. `kernel.cpp` is compiled once for each instruction set.
#pragma once

#include <cstdint>

#include "base/isa.h"

namespace embserve {

enum class Combine { kKeep, kAdd, kRemove };

struct ColumnKernels {
  // Sets bit i of `words` if `low <= values[i] <= high`, and clears no bit. `values` holds 64
  // signed integers of `width` bytes for each word, and both bounds must fit that width.
  void (*mark_range)(const void* values, int width, int64_t low, int64_t high, uint64_t* words,
                     int64_t count);
  int64_t (*count_bits)(const uint64_t* words, int64_t count);
  // Writes the numbers of the bits that are set, and up to two more, which mean nothing.
  void (*list_bits)(const uint64_t* words, int64_t count, int32_t* numbers);
  // Does what `float_of_code` does, to many codes.
  void (*floats_of_codes)(const int32_t* codes, int64_t count, float* floats);
  // Returns whether any bit of `words` has changed.
  bool (*combine)(Combine how, uint64_t* words, const uint64_t* others, int64_t count);
};

EMBSERVE_DECLARE_PER_ISA(extern const ColumnKernels kColumnKernels)

}  // namespace embserve
