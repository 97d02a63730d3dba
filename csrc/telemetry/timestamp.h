#pragma once

#include <cstdio>
#include <string>

#include "base/clock.h"

namespace embserve {

// Formats a wall-clock time as RFC 3339, in UTC and to the microsecond.
inline std::string timestamp(Nanos wall_time) {
  const time_t seconds = wall_time / 1'000'000'000;
  tm parts;
  gmtime_r(&seconds, &parts);
  char stamp[48];
  const size_t length = strftime(stamp, sizeof stamp, "%FT%T", &parts);
  snprintf(stamp + length, sizeof stamp - length, ".%06dZ",
           static_cast<int>(wall_time / 1000 % 1'000'000));
  return stamp;
}

}  // namespace embserve
