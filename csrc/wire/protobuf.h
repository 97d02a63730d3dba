// Reads and writes the wire format of Protocol Buffers, so that tensors need no message objects.
#pragma once

#include <string>

#include "base/error.h"
#include "base/varint.h"

namespace embserve {

[[noreturn]] inline void not_protobuf() {
  throw RequestError(ErrorKind::kMalformed, "the message is not a valid ModelInferRequest");
}

// These two remove what they read from the front of `bytes`.
inline uint64_t take_varint(std::string_view& bytes) {
  uint64_t value = 0;
  for (size_t i = 0; i < bytes.size() && i < 10; ++i) {
    value |= static_cast<uint64_t>(bytes[i] & 0x7f) << 7 * i;
    if (bytes[i] & 0x80) continue;
    bytes.remove_prefix(i + 1);
    return value;
  }
  not_protobuf();
}

inline std::string_view take_bytes(std::string_view& bytes, uint64_t size) {
  if (size > bytes.size()) not_protobuf();
  const std::string_view taken = bytes.substr(0, size);
  bytes.remove_prefix(size);
  return taken;
}

struct ProtoField {
  uint64_t number;
  // The value's bytes, without a length. A repeated number therefore looks the same whether it is
  // packed or not: as one or more values in a row.
  std::string_view bytes;

  uint64_t varint() const {
    std::string_view rest = bytes;
    return take_varint(rest);
  }
};

template <class Use>
void for_each_field(std::string_view message, Use&& use) {
  enum WireType { kVarint = 0, kFixed64 = 1, kSized = 2, kFixed32 = 5 };
  while (!message.empty()) {
    const uint64_t tag = take_varint(message), type = tag & 7;
    std::string_view value = message;
    if (type == kVarint) {
      take_varint(message);
      value.remove_suffix(message.size());
    } else if (type == kSized) {
      const uint64_t size = take_varint(message);
      value = take_bytes(message, size);
    } else if (type == kFixed64 || type == kFixed32) {
      value = take_bytes(message, type == kFixed64 ? 8 : 4);
    } else {
      not_protobuf();
    }
    use(ProtoField{tag >> 3, value});
  }
}

// Appends a message's fields to a string.
class ProtoWriter {
 public:
  explicit ProtoWriter(std::string& out) : out_(out) {}

  void number(int field, uint64_t value) {
    append_varint(out_, field << 3);
    append_varint(out_, value);
  }

  void bytes(int field, std::string_view value) {
    append_varint(out_, field << 3 | 2);
    append_varint(out_, value.size());
    out_ += value;
  }

  template <class Fields>
  void message(int field, Fields&& fields) {
    std::string inner;
    ProtoWriter writer(inner);
    fields(writer);
    bytes(field, inner);
  }

 private:
  std::string& out_;
};

}  // namespace embserve
