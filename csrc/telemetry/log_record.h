// Packs a log record into bytes for a ring buffer, and prints a packed record as JSON or text.
#pragma once

#include <string>

#include "base/error.h"
#include "telemetry/log.h"

namespace embserve::log {

struct Record {
  Nanos time;
  Level level;
  std::string_view logger;
  std::string_view message;
  std::span<const Field> fields;

  // Serializes the record by calling `put(address, size)` for each piece.
  template <class Put>
  [[gnu::flatten]] void pack(Put&& put) const {
    constexpr size_t kLongestText = 16 << 10;
    const auto put_value = [&](auto value) { put(&value, sizeof value); };
    const auto put_text = [&](std::string_view whole) {
      const std::string_view kept = truncated(whole, kLongestText);
      put_value(static_cast<uint16_t>(kept.size()));
      if (!kept.empty()) put(kept.data(), kept.size());
    };
    put_value(time);
    put_value(level);
    put_text(logger);
    put_text(message);
    for (const Field& field : fields) {
      put_text(field.key);
      put_value(static_cast<uint8_t>(field.value.index()));
      if (const auto* integer = std::get_if<int64_t>(&field.value)) put_value(*integer);
      if (const auto* real = std::get_if<double>(&field.value)) put_value(*real);
      if (const auto* string = std::get_if<std::string_view>(&field.value)) put_text(*string);
    }
  }
};

// Appends exactly one line, even if the record's text has newlines. Returns the record's time.
Nanos print_packed(std::string_view packed, Format format, std::string& out);

}  // namespace embserve::log
