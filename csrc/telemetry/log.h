// The process's log. Each thread writes to a ring of its own, and one thread drains them all.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>
#include <variant>

#include "base/clock.h"

namespace embserve::log {

// The values of Python's `logging`.
enum class Level : uint8_t { kDebug = 10, kInfo = 20, kWarning = 30, kError = 40, kCritical = 50 };
enum class Format { kJson, kText };

struct Field {
  std::string_view key;
  std::variant<int64_t, double, std::string_view> value;
};

// Until this is called nothing is recorded. Calling it again changes the settings.
void start(int file_descriptor, Format format, Level least);

// Takes no lock and never waits; if this thread's ring is full the record is dropped and counted.
// It allocates only on a thread's first call, and then only if no exited thread has left a ring.
// Text must be valid UTF-8, and is cut if very long.
void write(Level level, std::string_view logger, std::string_view message,
           std::span<const Field> fields);

inline void write(Level level, std::string_view logger, std::string_view message,
                  std::initializer_list<Field> fields = {}) {
  write(level, logger, message, std::span(fields.begin(), fields.size()));
}

// Waits until all that was recorded before the call is written out. False if that took too long.
bool flush(Nanos patience);

uint64_t dropped();

}  // namespace embserve::log
