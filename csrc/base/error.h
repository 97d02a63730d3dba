// The error that fails a request, and helpers that build its message.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace embserve {

// Why a request failed. Each transport maps a kind to a code of its own.
enum class ErrorKind {
  kBadInput,
  kMalformed,
  kUnknownId,
  kTooLarge,
  kNotFound,
  kNonFiniteOutput,
  // The kinds from here on are not the fault of the request's caller.
  kTimeout,
  kOverloaded,
  kShardUnavailable,
  kOutOfMemory,
  kInternal,
};

// The value of each kind in Python's `ErrorKind`, which is also the `cause` in traces and logs.
inline constexpr std::string_view kErrorKindNames[] = {
    "bad_input",         "malformed",         "unknown_id", "too_large",
    "not_found",         "non_finite_output", "timeout",    "overloaded",
    "shard_unavailable", "out_of_memory",     "internal"};

inline std::string_view name_of(ErrorKind kind) { return kErrorKindNames[static_cast<int>(kind)]; }

// Thrown when a request can't be answered. The message goes to the caller and may quote the values
// that the caller sent, so traces and logs keep only the kind.
class RequestError : public std::runtime_error {
 public:
  RequestError(ErrorKind kind, const std::string& message)
      : std::runtime_error(message), kind(kind) {}

  bool is_callers_fault() const { return kind < ErrorKind::kTimeout; }

  ErrorKind kind;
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

// Returns at most `most_bytes` of a valid UTF-8 string, without splitting a character.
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
  throw RequestError(ErrorKind::kBadInput, text(parts...));
}

template <class... Parts>
[[noreturn]] void too_large(const Parts&... parts) {
  throw RequestError(ErrorKind::kTooLarge, text(parts...));
}

inline RequestError timed_out() {
  return {ErrorKind::kTimeout, "the request's timeout passed before it was answered"};
}

inline RequestError overloaded(std::string_view problem) {
  return {ErrorKind::kOverloaded, text(problem, ": try again shortly")};
}

}  // namespace embserve
