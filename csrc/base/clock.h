// Reads the monotonic clock and the wall clock, in nanoseconds.
#pragma once

#include <time.h>

#include <cstdint>

namespace embserve {

using Nanos = int64_t;
constexpr Nanos kNever = INT64_MAX;

inline Nanos read_clock(clockid_t clock) {
  timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * Nanos{1'000'000'000} + time.tv_nsec;
}

inline Nanos monotonic_now() { return read_clock(CLOCK_MONOTONIC); }
inline Nanos wall_now() { return read_clock(CLOCK_REALTIME); }

class Stopwatch {
 public:
  // Returns the time since the previous call, or since construction on the first call.
  Nanos lap() {
    const Nanos previous = last_;
    last_ = monotonic_now();
    return last_ - previous;
  }

 private:
  Nanos last_ = monotonic_now();
};

}  // namespace embserve
