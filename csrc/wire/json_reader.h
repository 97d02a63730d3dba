// A pull parser for JSON bodies. Like Python's `json`, it accepts NaN and Infinity, which common
// clients send. A syntax error throws a RequestError that gives the byte position.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "base/whole_number.h"

namespace embserve {

struct JsonNumber {
  std::string_view token;
  // Whether the number has no fraction or exponent, and its magnitude fits in 64 bits.
  bool plain;
  bool negative;
  uint64_t magnitude;

  // Rounds the token directly to `Float`. A number that is too large gives an infinity.
  template <class Float>
  Float to_float() const;

  // Returns true, with `magnitude` set, for a whole number. Below 2^53, 3.0 and 3e2 count as whole.
  bool make_whole() { return plain || make_whole_from_float(); }

 private:
  bool make_whole_from_float();
};

// A reader is cheap to copy, and the copy resumes from the same position.
class JsonReader {
 public:
  JsonReader(std::string_view json, int max_depth);

  // Returns the first character of the next value, or '\0' at the end.
  char peek() {
    skip_space();
    return at_ < end_ ? *at_ : '\0';
  }

  // Calls `member(key)` for each member. The callback must read or skip the value, and keep no key.
  template <class Member>
  void object(Member&& member) {
    std::string unescaped;
    sequence('{', '}', [&] {
      const std::string_view key = string(unescaped);
      expect(':');
      member(key);
    });
  }

  // Like `object`, but stops as soon as `member` returns true. Returns whether it did.
  template <class Member>
  bool object_until(Member&& member) {
    std::string unescaped;
    expect('{');
    for (bool has_more = peek() != '}'; has_more; has_more = accept(',')) {
      const std::string_view key = string(unescaped);
      expect(':');
      if (member(key)) return true;
    }
    expect('}');
    return false;
  }

  // Calls `item()` for each element. The callback must read or skip the element.
  template <class Item>
  void array(Item&& item) {
    sequence('[', ']', item);
  }

  // The result is valid UTF-8, and points into the JSON or, if it had escapes, into `unescaped`.
  std::string_view string(std::string& unescaped);
  std::string string();

  bool at_number() {
    const char c = peek();
    return is_digit(c) || c == '-' || c == 'N' || c == 'I';
  }

  JsonNumber number();

  // The fast path for arrays of ids. It reads elements while each is an unsigned integer of up to
  // 15 digits, is at most `highest`, and is followed by a comma. Returns how many it read.
  size_t short_integers(std::span<uint64_t> out, uint64_t highest);

  // Consumes any value. Returns 17 for 17, 17.0 and "17", and nothing if it is not a whole number.
  std::optional<WholeNumber> whole_number() {
    if (!at_number()) return quoted_whole_number();
    JsonNumber read = number();
    if (!read.make_whole()) return std::nullopt;
    return WholeNumber{read.negative, read.magnitude};
  }

  // Consumes `word`, such as `true` or `null`, if it comes next. Returns whether it did.
  bool literal(std::string_view word);

  void skip();
  void finish();
  const char* position() const { return at_; }
  std::string_view since(const char* position) const { return {position, at_}; }
  size_t remaining() const { return end_ - at_; }

 private:
  static bool is_digit(char c) { return static_cast<unsigned char>(c - '0') < 10; }

  void skip_space() {
    while (at_ < end_ && *at_ <= ' ' &&
           (*at_ == ' ' || *at_ == '\n' || *at_ == '\r' || *at_ == '\t')) {
      ++at_;
    }
  }

  bool accept(char c) {
    if (peek() != c) return false;
    ++at_;
    return true;
  }

  void expect(char c) {
    if (!accept(c)) fail(std::string("expected '") + c + "'");
  }

  template <class Element>
  void sequence(char open, char close, Element&& element) {
    expect(open);
    if (++depth_ > max_depth_) fail("nested deeper than " + std::to_string(max_depth_) + " levels");
    if (!accept(close)) {
      do element();
      while (accept(','));
      if (!accept(close)) fail(std::string("expected ',' or '") + close + "'");
    }
    --depth_;
  }

  JsonNumber number_in_words();
  std::optional<WholeNumber> quoted_whole_number();
  void skip_utf8();
  uint32_t hex_escape();
  void unescape(std::string& out);
  [[noreturn]] void fail(const std::string& problem) const;

  const char* begin_;
  const char* at_;
  const char* end_;
  int depth_ = 0;
  int max_depth_;
};

}  // namespace embserve
