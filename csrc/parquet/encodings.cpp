#include "parquet/encodings.h"

#include <algorithm>
#include <bit>

#include "base/bits.h"
#include "parquet/thrift.h"

namespace embserve::parquet {
namespace {

template <class T>
void pack(std::string& out, std::span<const T> values, int width) {
  const size_t start = out.size(), bytes = ceil_div<size_t>(values.size(), 8) * width;
  out.resize(start + bytes + sizeof(uint64_t));  // Each step stores a whole word.
  char* next = out.data() + start;
  uint64_t word = 0;
  for (int used = 0; const T value : values) {
    word |= uint64_t{value} << used;
    memcpy(next, &word, sizeof word);
    used += width;
    next += used >> 3, word >>= used & ~7, used &= 7;
  }
  out.resize(start + bytes);
}

template <class T, class Pack>
void runs(std::string& out, std::span<const T> values, int width, Pack pack_all) {
  if (memcmp(values.data(), values.data() + 1, values.size_bytes() - sizeof(T)) == 0) {
    append_varint(out, values.size() << 1);
    out.append(reinterpret_cast<const char*>(values.data()), ceil_div(width, 8));
  } else {
    append_varint(out, ceil_div<size_t>(values.size(), 8) << 1 | 1);
    pack_all(out, values, width);
  }
}

}  // namespace

void append_bits(std::string& out, std::span<const uint8_t> values, int width) {
  // A list has one such bit for each of its values. This product gathers eight of them at once.
  for (; width == 1 && values.size() >= 8; values = values.subspan(8)) {
    out += static_cast<char>(read_unaligned<uint64_t>(values.data()) * 0x0102040810204080 >> 56);
  }
  pack(out, values, width);
}

void append_runs(std::string& out, std::span<const uint8_t> values, int width) {
  runs(out, values, width, append_bits);
}

void append_runs(std::string& out, std::span<const uint32_t> values, int width) {
  runs(out, values, width, pack<uint32_t>);
}

bool append_deltas(std::string& out, std::span<const int64_t> values) {
  constexpr size_t kBlock = 128, kParts = 4, kPart = kBlock / kParts;
  for (const size_t number : {kBlock, kParts, values.size()}) append_varint(out, number);
  append_signed(out, values[0]);
  for (size_t first = 1; first < values.size(); first += kBlock) {
    const size_t count = std::min(kBlock, values.size() - first);
    int32_t deltas[kBlock], lowest = INT32_MAX;
    uint64_t excess = 0;
    for (size_t i = 0; i < count; ++i) {
      const uint64_t from = values[first + i - 1], to = values[first + i], step = to - from;
      // The second term is set if the subtraction has overflowed, which not all readers allow.
      excess |= (step + (uint64_t{1} << 31)) >> 32 | ((to ^ from) & (to ^ step)) >> 63;
      deltas[i] = static_cast<int32_t>(step);
    }
    if (excess) return false;
    for (size_t i = 0; i < count; ++i) lowest = std::min(lowest, deltas[i]);
    uint32_t rises[kBlock] = {}, all_bits = 0;
    for (size_t i = 0; i < count; ++i) all_bits |= rises[i] = uint32_t(deltas[i]) - lowest;
    // The format lets each part have its own width, which ids are too random to gain from.
    const int width = std::bit_width(all_bits);
    append_signed(out, lowest);
    out.append(kParts, static_cast<char>(width));
    pack<uint32_t>(out, {rises, round_up(count, kPart)}, width);
  }
  return true;
}

}  // namespace embserve::parquet
