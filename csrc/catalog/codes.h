// A catalog stores each value as an int64 code. Apart from texts, codes have their values' order,
// so that a comparison on any kind of column is a range of integers.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <type_traits>

namespace embserve {

// A text's code is its number in the column's dictionary. A timestamp counts microseconds in UTC.
enum class ValueKind { kText, kWhole, kFloat32, kFloat64, kBoolean, kTimestamp };

template <class Float>
using BitsOf = std::conditional_t<sizeof(Float) == 4, int32_t, int64_t>;

// A float's code is its magnitude's bits, with its sign. Neighbouring floats have neighbouring
// codes, both zeros have the code 0, and NaN lies beyond the infinities.
template <class Float>
int64_t code_of_float(Float value) {
  const auto bits = std::bit_cast<BitsOf<Float>>(value);
  return bits < 0 ? -(bits & std::numeric_limits<BitsOf<Float>>::max()) : bits;
}

template <class Float>
Float float_of_code(BitsOf<Float> code) {
  return std::bit_cast<Float>(code < 0 ? -code | std::numeric_limits<decltype(code)>::min() : code);
}

// Reads ISO 8601: a date, and optionally a time and a zone. Without a zone, the time is in UTC.
std::optional<int64_t> parse_timestamp(std::string_view text);
std::string timestamp_text(int64_t microseconds);

}  // namespace embserve
