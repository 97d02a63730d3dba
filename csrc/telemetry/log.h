// The process's log. Each thread writes to its own ring buffer, and one thread prints them all.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>
#include <variant>

#include "base/clock.h"

namespace embserve::log {

// The levels have the same values as in Python's `logging`.
enum class Level : uint8_t { kDebug = 10, kInfo = 20, kWarning = 30, kError = 40, kCritical = 50 };
enum class Format { kJson, kText };

struct Field {
  std::string_view key;
  std::variant<int64_t, double, std::string_view> value;
};

// Starts the log, which records nothing before this call. Calling it again changes the settings.
void start(int file_descriptor, Format format, Level least);

// Records a message without locking or waiting. If this thread's ring is full, the record is
// dropped and counted. Only a thread's first call may allocate, when no exited thread has left a
// ring to reuse. Text must be valid UTF-8, and very long text is truncated.
void write(Level level, std::string_view logger, std::string_view message,
           std::span<const Field> fields);

inline void write(Level level, std::string_view logger, std::string_view message,
                  std::initializer_list<Field> fields = {}) {
  write(level, logger, message, std::span(fields.begin(), fields.size()));
}

// Waits until all earlier records are written out. Returns false after the timeout `patience`.
bool flush(Nanos patience);

uint64_t dropped();

}  // namespace embserve::log
