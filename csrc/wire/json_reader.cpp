#include "wire/json_reader.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <limits>

#include "base/bits.h"
#include "base/error.h"
#include "base/utf8.h"

namespace embserve {
namespace {

// Returns how many places before the decimal point the digit at `index` stands, once the exponent
// is applied. The result is 0 or less for a digit of the fraction.
int64_t place_of(size_t index, std::string_view token) {
  const size_t mark = std::min(token.find_first_of("eE"), token.size());
  const size_t point = std::min(token.find('.'), mark);
  int64_t exponent = 0;
  for (char c : token.substr(mark)) {
    if (c < '0' || c > '9') continue;
    exponent = std::min<int64_t>(exponent * 10 + c - '0', int64_t{1} << 40);
  }
  if (token.find('-', mark) != token.npos) exponent = -exponent;
  return static_cast<int64_t>(point - index) + (index > point) + exponent;
}

// Parses the leading digits of eight bytes all at once, in one 64-bit word.
struct Digits {
  explicit Digits(const char* text)
      : word(read_unaligned<uint64_t>(text) ^ 0x3030303030303030),
        count(std::countr_zero(((word + 0x7676767676767676) | word) & 0x8080808080808080) / 8) {}

  // Requires `count > 0`. Combines neighbouring digits into groups of two, four and then eight.
  uint64_t value() const {
    uint64_t merged = word << (64 - 8 * count);
    merged = (merged * 10 + (merged >> 8)) & 0x00ff00ff00ff00ff;
    merged = (merged * 100 + (merged >> 16)) & 0x0000ffff0000ffff;
    return (merged * 10'000 + (merged >> 32)) & 0xffffffff;
  }

  uint64_t word;
  int count;
};

void append_utf8(std::string& out, uint32_t code) {
  if (code < 0x80) {
    out += static_cast<char>(code);
    return;
  }
  const int trailing = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  out += static_cast<char>(0xff80 >> trailing | code >> 6 * trailing);
  for (int i = trailing - 1; i >= 0; --i) out += static_cast<char>(0x80 | (code >> 6 * i & 0x3f));
}

}  // namespace

template <class Float>
Float JsonNumber::to_float() const {
  Float value{};
  if (std::from_chars(token.begin(), token.end(), value).ec == std::errc::result_out_of_range) {
    value = place_of(token.find_first_of("123456789"), token) > 0
                ? std::numeric_limits<Float>::infinity()
                : 0;
    return negative ? -value : value;
  }
  return value;
}

template float JsonNumber::to_float() const;
template double JsonNumber::to_float() const;

bool JsonNumber::make_whole_from_float() {
  const double size = std::abs(to_float<double>());
  // Checks the digits themselves, since 7.0000000000000001 would round to a whole double.
  const size_t last = token.substr(0, token.find_first_of("eE")).find_last_of("123456789");
  if (!(size < 0x1p53) || (last != token.npos && place_of(last, token) <= 0)) return false;
  magnitude = static_cast<uint64_t>(size);
  return true;
}

JsonReader::JsonReader(std::string_view json, int max_depth)
    : begin_(json.data()), at_(begin_), end_(begin_ + json.size()), max_depth_(max_depth) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (json.starts_with(kByteOrderMark)) at_ += kByteOrderMark.size();
}

void JsonReader::fail(const std::string& problem) const {
  throw RequestError(ErrorKind::kMalformed,
                     text("the body is not valid JSON of an inference request: ", problem,
                          " at byte ", at_ - begin_, at_ == end_ ? ", where it ends" : ""));
}

bool JsonReader::literal(std::string_view word) {
  skip_space();
  if (!std::string_view(at_, end_).starts_with(word)) return false;
  at_ += word.size();
  return true;
}

JsonNumber JsonReader::number() {
  skip_space();
  const char* const start = at_;
  const char* cursor = start;  // Unlike `at_`, a local cursor can stay in a register.
  const auto next_is = [&](char one, char other) {
    const bool found = cursor < end_ && (*cursor == one || *cursor == other);
    cursor += found;
    return found;
  };
  uint64_t magnitude = 0;
  const auto digits = [&] {
    const char* const first = cursor;
    for (; cursor < end_ && is_digit(*cursor); ++cursor) magnitude = magnitude * 10 + *cursor - '0';
    if (cursor > first) return;
    at_ = cursor;
    fail("expected a value");
  };

  const bool negative = next_is('-', '-');
  if (next_is('N', 'I')) return number_in_words();
  if (!next_is('0', '0')) digits();
  const char* const whole_end = cursor;
  if (next_is('.', '.')) {
    while (end_ - cursor > 8 && Digits(cursor).count == 8 && is_digit(cursor[8])) cursor += 8;
    digits();
  }
  if (next_is('e', 'E')) {
    next_is('+', '-');
    digits();
  }
  at_ = cursor;
  const bool plain = cursor == whole_end &&
                     (cursor - start < 20 ||
                      std::from_chars(start + negative, cursor, magnitude).ec == std::errc());
  return {{start, cursor}, plain, negative, magnitude};
}

JsonNumber JsonReader::number_in_words() {
  const char* const start = at_;
  if (!literal("NaN") && !literal("Infinity") && !literal("-Infinity")) fail("expected a value");
  return {{start, at_}, false, *start == '-', 0};
}

size_t JsonReader::short_integers(std::span<uint64_t> out, uint64_t highest) {
  static constexpr uint64_t kPowersOfTen[] = {1,      10,      100,       1000,
                                              10'000, 100'000, 1'000'000, 10'000'000};
  const char* cursor = at_;
  size_t count = 0;
  for (; count < out.size() && end_ - cursor > 17; ++count) {
    const char* first = cursor;
    if (*first == ' ') ++first;
    const Digits high(first);
    if (high.count == 0 || (high.count > 1 && *first == '0')) break;
    const char* last = first + high.count;
    uint64_t value = high.value();
    if (high.count == 8 && is_digit(*last)) {
      const Digits low(last);
      if (low.count == 8) break;
      value = value * kPowersOfTen[low.count] + low.value();
      last += low.count;
    }
    if (*last != ',' || value > highest) break;
    out[count] = value;
    cursor = last + 1;
  }
  at_ = cursor;
  return count;
}

std::optional<WholeNumber> JsonReader::quoted_whole_number() {
  if (peek() == '"') return WholeNumber::parse(string());
  skip();
  return std::nullopt;
}

void JsonReader::skip_utf8() {
  const size_t length = utf8_length({at_, end_});
  if (!length) fail("invalid UTF-8");
  at_ += length;
}

uint32_t JsonReader::hex_escape() {
  uint32_t unit = 0;
  if (end_ - at_ < 4 || std::from_chars(at_, at_ + 4, unit, 16).ptr != at_ + 4) {
    fail("expected four hexadecimal digits");
  }
  at_ += 4;
  return unit;
}

void JsonReader::unescape(std::string& out) {
  constexpr std::string_view kEscapes = "\"\\/bfnrt", kMeanings = "\"\\/\b\f\n\r\t";
  if (++at_ == end_) fail("unfinished string");
  if (const size_t index = kEscapes.find(*at_); index != kEscapes.npos) {
    out += kMeanings[index];
    ++at_;
    return;
  }
  if (*at_ != 'u') fail("unknown escape");
  ++at_;
  uint32_t code = hex_escape();
  if (code >> 10 == 0x36 && std::string_view(at_, end_).starts_with("\\u")) {
    const char* second = at_;
    at_ += 2;
    if (const uint32_t low = hex_escape(); low >> 10 == 0x37) {
      code = 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
    } else {
      at_ = second;
    }
  }
  append_utf8(out, code >> 11 == 0x1b ? 0xfffd : code);  // UTF-8 has no lone surrogates.
}

std::string_view JsonReader::string(std::string& unescaped) {
  if (!accept('"')) fail("expected a string");
  unescaped.clear();
  const char* plain_from = at_;
  for (;;) {
    if (at_ == end_) fail("unfinished string");
    const auto c = static_cast<unsigned char>(*at_);
    if (c == '"') break;
    if (c == '\\') {
      unescaped.append(plain_from, at_);
      unescape(unescaped);
      plain_from = at_;
    } else if (c >= 0x80) {
      skip_utf8();
    } else if (c < 0x20) {
      fail("unescaped control character");
    } else {
      ++at_;
    }
  }
  const std::string_view rest(plain_from, at_++);
  return unescaped.empty() ? rest : std::string_view(unescaped.append(rest));
}

std::string JsonReader::string() {
  std::string unescaped;
  return std::string(string(unescaped));
}

void JsonReader::skip() {
  const char first = peek();
  if (first == '{') {
    object([&](std::string_view) { skip(); });
  } else if (first == '[') {
    array([&] { skip(); });
  } else if (first == '"') {
    std::string unescaped;
    string(unescaped);
  } else if (at_number() || !(literal("true") || literal("false") || literal("null"))) {
    number();
  }
}

void JsonReader::finish() {
  skip_space();
  if (at_ != end_) fail("unexpected text after the end");
}

}  // namespace embserve
