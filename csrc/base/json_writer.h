#pragma once

#include <charconv>
#include <cmath>
#include <concepts>
#include <string>
#include <string_view>

namespace embserve {

// Appends strict JSON to a string, and inserts the commas. Strings must be valid UTF-8.
class JsonWriter {
 public:
  explicit JsonWriter(std::string& out) : out_(out) {}

  template <std::invocable Members>
  void object(Members&& members) {
    enclose('{', members, '}');
  }

  template <std::invocable Items>
  void array(Items&& items) {
    enclose('[', items, ']');
  }

  JsonWriter& key(std::string_view name) {
    value(name);
    out_ += ':';
    needs_comma_ = false;
    return *this;
  }

  void value(std::string_view string) {
    separate();
    append_quoted(out_, string);
  }

  void value(const char* string) { value(std::string_view(string)); }
  void value(bool flag) { raw(flag ? "true" : "false"); }

  // Writes a float with the fewest digits that read back exactly, or as null if it isn't finite.
  template <class Number>
    requires std::is_arithmetic_v<Number>
  void value(Number number) {
    if constexpr (std::is_floating_point_v<Number>) {
      if (!std::isfinite(number)) return raw("null");
    }
    char digits[32];
    raw({digits, std::to_chars(digits, std::end(digits), number).ptr});
  }

  void raw(std::string_view json) {
    separate();
    out_ += json;
  }

  static void append_quoted(std::string& out, std::string_view string) {
    out += '"';
    size_t plain_from = 0;
    for (size_t i = 0; i < string.size(); ++i) {
      const auto c = static_cast<unsigned char>(string[i]);
      if (c >= 0x20 && c != '"' && c != '\\' && c != 0x7f) continue;
      out.append(string, plain_from, i - plain_from);
      plain_from = i + 1;
      if (c == '"' || c == '\\' || c == '\n') {
        out += {'\\', c == '\n' ? 'n' : string[i]};
      } else {
        constexpr char kHex[] = "0123456789abcdef";
        out += {'\\', 'u', '0', '0', kHex[c >> 4], kHex[c & 15]};
      }
    }
    out.append(string, plain_from);
    out += '"';
  }

 private:
  void separate() {
    if (needs_comma_) out_ += ',';
    needs_comma_ = true;
  }

  template <class Contents>
  void enclose(char open, Contents& contents, char close) {
    separate();
    out_ += open;
    needs_comma_ = false;
    contents();
    out_ += close;
    needs_comma_ = true;
  }

  std::string& out_;
  bool needs_comma_ = false;
};

}  // namespace embserve
