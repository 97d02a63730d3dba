#include "wire/cells.h"

#include <algorithm>
#include <charconv>
#include <cmath>

namespace embserve {
namespace {

[[noreturn]] void wrong_type_for(const CatalogColumn& column, JsonReader json) {
  constexpr const char* kKinds[] = {
      "text",    "whole numbers", "numbers",
      "numbers", "true or false", "timestamps such as \"2024-05-17\" or \"2024-05-17T09:30:00Z\""};
  json.peek();
  const char* const start = json.position();
  json.skip();
  bad_input("column ", quote(column.form.name), " holds ",
            kKinds[static_cast<int>(column.form.kind)], ", not ", truncated(json.since(start), 60));
}

// A long double holds every int64 and every double exactly.
long double exact_value(const JsonNumber& number, bool as_double) {
  const auto magnitude = static_cast<long double>(number.magnitude);
  if (number.plain) return number.negative ? -magnitude : magnitude;
  long double value = number.to_float<double>();
  // For NaN as a long double, libstdc++'s `from_chars` reads past the end of its text.
  if (as_double || !std::isfinite(value)) return value;
  std::from_chars(number.token.begin(), number.token.end(), value);
  return value;
}

template <class Float>
Neighbours floats_around(long double value) {
  const auto nearest = static_cast<Float>(value);
  // A reply shows the float32 nearest to 0.1 as 0.1, so a request that says 0.1 means that float.
  char digits[32];
  double shown = 0;
  std::from_chars(digits, std::to_chars(digits, std::end(digits), nearest).ptr, shown);
  const __int128 code = code_of_float(nearest);
  if (shown == value) return {code, code};
  return {code - (nearest > value), code + (nearest < value)};
}

}  // namespace

std::string_view read_key(JsonReader& json, std::string& memory, std::string_view about) {
  memory.clear();
  if (json.peek() == '"') return json.string(memory);
  const std::optional<WholeNumber> number = json.whole_number();
  if (!number) bad_input("in ", about, ", a key must be a string or a whole number");
  WholeNumber::Digits digits;
  return memory = number->write(digits);
}

std::string read_text_for(JsonReader& json, const CatalogColumn& column) {
  if (json.peek() != '"') wrong_type_for(column, json);
  return json.string();
}

Neighbours read_neighbours(JsonReader& json, const CatalogColumn& column) {
  const JsonReader start = json;
  const ValueKind kind = column.form.kind;
  if (kind == ValueKind::kBoolean) {
    if (json.literal("true")) return {1, 1};
    if (json.literal("false")) return {0, 0};
  } else if (kind == ValueKind::kTimestamp) {
    const auto time = json.peek() == '"' ? parse_timestamp(json.string()) : std::nullopt;
    if (time) return {*time, *time};
  } else if (json.at_number()) {
    const long double value = exact_value(json.number(), kind != ValueKind::kWhole);
    if (std::isnan(value)) wrong_type_for(column, start);
    if (kind == ValueKind::kFloat32) return floats_around<float>(value);
    if (kind == ValueKind::kFloat64) return floats_around<double>(value);
    const long double bounded = std::clamp(value, -0x1p63L - 1, 0x1p63L);
    return {static_cast<__int128>(std::floor(bounded)), static_cast<__int128>(std::ceil(bounded))};
  }
  wrong_type_for(column, start);
}

int64_t read_code(JsonReader& json, const CatalogColumn& column) {
  const JsonReader start = json;
  const auto finite = [&](auto value) {
    if (std::isfinite(value)) return code_of_float(value);
    bad_input("column ", quote(column.form.name), " takes only finite numbers that fit a float",
              8 * sizeof value, "; send null for a missing value");
  };
  if (json.at_number() && column.form.kind == ValueKind::kFloat32) {
    return finite(json.number().to_float<float>());
  }
  if (json.at_number() && column.form.kind == ValueKind::kFloat64) {
    return finite(json.number().to_float<double>());
  }
  const auto [at_most, at_least] = read_neighbours(json, column);
  if (at_most != at_least || at_most != static_cast<int64_t>(at_most)) {
    wrong_type_for(column, start);
  }
  return static_cast<int64_t>(at_most);
}

CodeRange comparable_codes(const CatalogColumn& column) {
  const auto up_to = [](auto infinity) {
    return CodeRange{code_of_float(-infinity), code_of_float(infinity)};
  };
  if (column.form.kind == ValueKind::kFloat32) return up_to(HUGE_VALF);
  if (column.form.kind == ValueKind::kFloat64) return up_to(HUGE_VAL);
  return {INT64_MIN, INT64_MAX};
}

}  // namespace embserve
