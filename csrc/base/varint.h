#pragma once

#include <cstdint>
#include <string>

namespace embserve {

// Appends seven bits in each byte, lowest first, as Protocol Buffers, Thrift and Parquet all do.
inline void append_varint(std::string& out, uint64_t value) {
  for (; value >= 0x80; value >>= 7) out += static_cast<char>(value | 0x80);
  out += static_cast<char>(value);
}

}  // namespace embserve
