#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "base/clock.h"

namespace embserve {

// A request's id, which the server makes and writes as 32 hexadecimal digits. Anyone who knows the
// id may read the request's trace and send its labels, so ids must not be guessable from other ids.
struct RequestId {
  uint64_t masked_time;  // The creation time. Only the process that made the id can decode it.
  uint64_t random;       // From the kernel's secure generator.

  static RequestId next();
  static std::optional<RequestId> parse(std::string_view hex);
  std::array<char, 32> hex() const;
  bool operator==(const RequestId&) const = default;

  // Returns when this process made the id, on the monotonic clock and rounded down to a
  // millisecond. Returns nothing for an id that another process made.
  std::optional<Nanos> made_at() const;

  struct Hash {
    size_t operator()(const RequestId& id) const { return id.random; }
  };
};

}  // namespace embserve
