#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace embserve {

// Returns the length of the character that `text` starts with, or 0 if that isn't valid UTF-8.
inline size_t utf8_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return 1;
  const size_t trailing = lead >= 0xf0 ? 3 : lead >= 0xe0 ? 2 : 1;
  if (lead < 0xc2 || lead > 0xf4 || text.size() <= trailing) return 0;
  uint32_t code = lead & (0x3f >> trailing);
  for (size_t i = 1; i <= trailing; ++i) {
    if ((text[i] & 0xc0) != 0x80) return 0;
    code = code << 6 | (text[i] & 0x3f);
  }
  constexpr uint32_t kLeast[] = {0, 0x80, 0x800, 0x10000};
  return code < kLeast[trailing] || code > 0x10ffff || code >> 11 == 0x1b ? 0 : trailing + 1;
}

inline bool is_utf8(std::string_view text) {
  for (size_t length; !text.empty() && (length = utf8_length(text));) text.remove_prefix(length);
  return text.empty();
}

// Returns the text with `\xff` or the like in place of each byte that isn't valid UTF-8.
inline std::string as_utf8(std::string_view text) {
  std::string valid;
  for (size_t length; !text.empty(); text.remove_prefix(length ? length : 1)) {
    constexpr char kHex[] = "0123456789abcdef";
    length = utf8_length(text);
    length ? valid += text.substr(0, length)
           : valid += {'\\', 'x', kHex[text[0] >> 4 & 15], kHex[text[0] & 15]};
  }
  return valid;
}

}  // namespace embserve
