// Writes Thrift's compact protocol, in which Parquet stores its page headers and its footer.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "base/varint.h"

namespace embserve::parquet {

inline void append_signed(std::string& out, int64_t value) {
  append_varint(out, static_cast<uint64_t>(value) << 1 ^ static_cast<uint64_t>(value >> 63));
}

// A struct's fields must be written in rising order, at most 15 apart. A list's elements are
// written with the field number kElement.
class Thrift {
 public:
  enum Type : uint8_t { kTrue = 1, kI32 = 5, kI64 = 6, kBinary = 8, kList = 9, kStruct = 12 };
  static constexpr int kElement = 0;

  explicit Thrift(std::string& out) : out_(out) {}

  void set(int field) { begin(field, kTrue); }
  void i32(int field, int32_t value) { begin(field, kI32), append_signed(out_, value); }
  void i64(int field, int64_t value) { begin(field, kI64), append_signed(out_, value); }

  void binary(int field, std::string_view value) {
    begin(field, kBinary);
    append_varint(out_, value.size());
    out_ += value;
  }

  // The elements must follow.
  void list(int field, Type elements, size_t count) {
    begin(field, kList);
    out_ += static_cast<char>((count < 15 ? count : 15) << 4 | elements);
    if (count >= 15) append_varint(out_, count);
  }

  template <class Fields>
  void structure(int field, Fields&& fields) {
    begin(field, kStruct);
    const int outer = std::exchange(last_field_, 0);
    fields();
    out_ += '\0';
    last_field_ = outer;
  }

 private:
  void begin(int field, Type type) {
    if (field == kElement) return;
    out_ += static_cast<char>((field - std::exchange(last_field_, field)) << 4 | type);
  }

  std::string& out_;
  int last_field_ = 0;
};

}  // namespace embserve::parquet
