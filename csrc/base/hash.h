// Standard hash functions. Stored models depend on their exact values.
#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

#include "base/bits.h"

namespace embserve {
namespace detail {

template <class Word>
Word take(std::string_view& bytes) {
  const Word word = read_unaligned<Word>(bytes.data());
  bytes.remove_prefix(sizeof(Word));
  return word;
}

}  // namespace detail

// Yann Collet's XXH64.
inline uint64_t xxh64(std::string_view bytes, uint64_t seed) {
  using detail::take;
  constexpr uint64_t k1 = 0x9e3779b185ebca87, k2 = 0xc2b2ae3d27d4eb4f, k3 = 0x165667b19e3779f9,
                     k4 = 0x85ebca77c2b2ae63, k5 = 0x27d4eb2f165667c5;
  const auto round = [](uint64_t sum, uint64_t word) {
    return std::rotl(sum + word * k2, 31) * k1;
  };
  const size_t size = bytes.size();
  uint64_t hash = seed + k5;
  if (size >= 32) {
    uint64_t lanes[] = {seed + k1 + k2, seed + k2, seed, seed - k1};
    while (bytes.size() >= 32) {
      for (uint64_t& lane : lanes) lane = round(lane, take<uint64_t>(bytes));
    }
    hash = std::rotl(lanes[0], 1) + std::rotl(lanes[1], 7) + std::rotl(lanes[2], 12) +
           std::rotl(lanes[3], 18);
    for (uint64_t lane : lanes) hash = (hash ^ round(0, lane)) * k1 + k4;
  }
  hash += size;
  while (bytes.size() >= 8) hash = std::rotl(hash ^ round(0, take<uint64_t>(bytes)), 27) * k1 + k4;
  if (bytes.size() >= 4) hash = std::rotl(hash ^ take<uint32_t>(bytes) * k1, 23) * k2 + k3;
  while (!bytes.empty()) hash = std::rotl(hash ^ take<uint8_t>(bytes) * k5, 11) * k1;
  hash = (hash ^ hash >> 33) * k2;
  hash = (hash ^ hash >> 29) * k3;
  return hash ^ hash >> 32;
}

// Austin Appleby's MurmurHash3_x86_32.
inline uint32_t murmur3_32(std::string_view bytes, uint32_t seed) {
  using detail::take;
  const auto scramble = [](uint32_t word) { return std::rotl(word * 0xcc9e2d51, 15) * 0x1b873593; };
  const auto size = static_cast<uint32_t>(bytes.size());
  uint32_t hash = seed;
  while (bytes.size() >= 4) {
    hash = std::rotl(hash ^ scramble(take<uint32_t>(bytes)), 13) * 5 + 0xe6546b64;
  }
  uint32_t tail = 0;
  for (int shift = 0; !bytes.empty(); shift += 8) tail |= take<uint8_t>(bytes) << shift;
  hash ^= scramble(tail) ^ size;
  hash = (hash ^ hash >> 16) * 0x85ebca6b;
  hash = (hash ^ hash >> 13) * 0xc2b2ae35;
  return hash ^ hash >> 16;
}

}  // namespace embserve
