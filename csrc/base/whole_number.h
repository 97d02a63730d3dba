#pragma once

#include <array>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

namespace embserve {

// Holds any int64 or uint64 value, because applications use both types for their ids.
struct WholeNumber {
  using Digits = std::array<char, 21>;

  bool negative;
  uint64_t magnitude;

  static WholeNumber of(int64_t value) {
    const auto bits = static_cast<uint64_t>(value);
    return {value < 0, value < 0 ? 0 - bits : bits};
  }

  // Parses decimal digits, with an optional minus sign and an optional fraction of zeros ("-7.00").
  static std::optional<WholeNumber> parse(std::string_view text) {
    WholeNumber number{text.starts_with('-'), 0};
    const char* const end = text.data() + text.size();
    const auto [stop, error] =
        std::from_chars(text.data() + number.negative, end, number.magnitude);
    const std::string_view rest(stop, end);
    const bool whole =
        rest.empty() || (rest[0] == '.' && rest.find_first_not_of('0', 1) == rest.npos);
    return error == std::errc() && whole ? std::optional(number) : std::nullopt;
  }

  // Writes the number into `out` as Python's `str` would, and returns a view of that text.
  std::string_view write(Digits& out) const {
    out[0] = '-';
    char* const first = out.data() + (negative && magnitude);
    return {out.data(), std::to_chars(first, out.data() + out.size(), magnitude).ptr};
  }

  bool fits_int64() const { return magnitude <= uint64_t{INT64_MAX} + negative; }
  uint64_t bits() const { return negative ? 0 - magnitude : magnitude; }

  // Returns a remainder that is never negative, like Python's `%`. `divisor` must be positive.
  int64_t remainder(int64_t divisor) const {
    const auto rest = static_cast<int64_t>(magnitude % divisor);
    return negative && rest ? divisor - rest : rest;
  }
};

}  // namespace embserve
