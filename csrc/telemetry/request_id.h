#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "base/clock.h"

namespace embserve {

// Made by the server, and written as 32 hexadecimal digits. Whoever knows a request's id may read
// its trace and send its labels, so no id can be worked out from others.
struct RequestId {
  uint64_t masked_time;  // Only the process that made the id can read it.
  uint64_t random;       // From the kernel's secure generator.

  static RequestId next();
  static std::optional<RequestId> parse(std::string_view hex);
  std::array<char, 32> hex() const;
  bool operator==(const RequestId&) const = default;

  // When this process made the id, on the monotonic clock and rounded down to a millisecond.
  // Returns nothing for an id that another process made.
  std::optional<Nanos> made_at() const;

  struct Hash {
    size_t operator()(const RequestId& id) const { return id.random; }
  };
};

}  // namespace embserve
