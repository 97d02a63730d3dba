#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace embserve {

// A request that can't be answered. The message is for its caller, and may quote the values sent;
// `cause` is a literal that never does, and is what traces and logs keep.
class RequestError : public std::runtime_error {
 public:
  RequestError(int status, const char* cause, const std::string& message)
      : std::runtime_error(message), status(status), cause(cause) {}

  int status;
  const char* cause;
};

template <class... Parts>
std::string text(const Parts&... parts) {
  std::string joined;
  const auto append = [&](const auto& part) {
    if constexpr (std::is_arithmetic_v<std::decay_t<decltype(part)>>) {
      joined += std::to_string(part);
    } else {
      joined += part;
    }
  };
  (append(parts), ...);
  return joined;
}

// Cuts valid UTF-8 between characters.
inline std::string_view truncated(std::string_view value, size_t most_bytes) {
  if (value.size() <= most_bytes) return value;
  while (most_bytes > 0 && (value[most_bytes] & 0xc0) == 0x80) --most_bytes;
  return value.substr(0, most_bytes);
}

inline std::string quote(std::string_view name) {
  constexpr size_t kLongest = 100;
  return text("'", truncated(name, kLongest), name.size() > kLongest ? "...'" : "'");
}

template <class... Parts>
[[noreturn]] void bad_input(const Parts&... parts) {
  throw RequestError(400, "bad_input", text(parts...));
}

template <class... Parts>
[[noreturn]] void too_large(const Parts&... parts) {
  throw RequestError(413, "too_large", text(parts...));
}

}  // namespace embserve
