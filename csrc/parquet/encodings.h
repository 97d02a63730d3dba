// Those of Parquet's encodings that pack integers into few bits. Each appends to `out`.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace embserve::parquet {

// The numbers are those of the format's `Encoding`.
enum Encoding { kPlain = 0, kRunsAndBits = 3, kDeltas = 5, kDictionary = 8 };

// Packs each value into `width` bits, lowest bit first, and pads the values to a multiple of 8.
void append_bits(std::string& out, std::span<const uint8_t> values, int width);

// These two write kRunsAndBits, as one run if all values are equal, and otherwise as packed bits.
void append_runs(std::string& out, std::span<const uint8_t> values, int width);
void append_runs(std::string& out, std::span<const uint32_t> values, int width);

// Writes kDeltas. There must be a value. Returns false, and leaves `out` unfinished, if a
// step from one value to the next doesn't fit in 32 bits.
bool append_deltas(std::string& out, std::span<const int64_t> values);

}  // namespace embserve::parquet
