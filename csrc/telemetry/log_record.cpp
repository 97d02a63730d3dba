#include "telemetry/log_record.h"

#include <algorithm>
#include <vector>

#include "base/bits.h"
#include "base/json_writer.h"
#include "telemetry/timestamp.h"

namespace embserve::log {
namespace {

class Unpacker {
 public:
  explicit Unpacker(std::string_view packed) : rest_(packed) {}

  Record unpack(std::vector<Field>& fields) {
    Record record{value<Nanos>(), value<Level>(), string(), string(), {}};
    while (!rest_.empty()) {
      Field& field = fields.emplace_back(Field{string(), {}});
      const auto kind = value<uint8_t>();
      if (kind == 0) field.value = value<int64_t>();
      if (kind == 1) field.value = value<double>();
      if (kind == 2) field.value = string();
    }
    record.fields = fields;
    return record;
  }

 private:
  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  template <class T>
  T value() {
    return read_unaligned<T>(take(sizeof(T)).data());
  }

  std::string_view string() { return take(value<uint16_t>()); }

  std::string_view rest_;
};

const char* name_of(Level level) {
  constexpr const char* kNames[] = {"debug", "debug", "info", "warning", "error", "critical"};
  return kNames[std::min(static_cast<int>(level) / 10, 5)];
}

void print_json(const Record& record, std::string& out) {
  JsonWriter json(out);
  json.object([&] {
    json.key("time").value(timestamp(record.time));
    json.key("level").value(name_of(record.level));
    json.key("logger").value(record.logger);
    json.key("message").value(record.message);
    for (const Field& field : record.fields) {
      std::visit([&](auto value) { json.key(field.key).value(value); }, field.value);
    }
  });
}

// Quotes text as a JSON string if it could be mistaken for another line or another field.
void print_plainly(std::string_view string, std::string_view separators, std::string& out) {
  const bool plain = !string.empty() && std::ranges::none_of(string, [&](unsigned char c) {
    return c < 0x20 || c == 0x7f || separators.find(static_cast<char>(c)) != separators.npos;
  });
  plain ? void(out += string) : JsonWriter::append_quoted(out, string);
}

void print_text(const Record& record, std::string& out) {
  std::string level = name_of(record.level);
  level.resize(std::max<size_t>(level.size(), 7), ' ');
  out += text(timestamp(record.time).substr(11, 12), " ", level, " ");
  print_plainly(record.message, "", out);
  for (const Field& field : record.fields) {
    out += ' ';
    print_plainly(field.key, " =\"", out);
    out += '=';
    if (const auto* string = std::get_if<std::string_view>(&field.value)) {
      print_plainly(*string, " =\"", out);
    } else {
      std::visit([&](auto number) { JsonWriter(out).value(number); }, field.value);
    }
  }
}

}  // namespace

Nanos print_packed(std::string_view packed, Format format, std::string& out) {
  std::vector<Field> fields;
  const Record record = Unpacker(packed).unpack(fields);
  format == Format::kJson ? print_json(record, out) : print_text(record, out);
  out += '\n';
  return record.time;
}

}  // namespace embserve::log
