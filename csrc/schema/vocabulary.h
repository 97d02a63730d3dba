#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

namespace embserve {

// An immutable map from strings to ids, which costs 18 bytes an entry beyond the strings. A value
// takes two cache misses, its slot's and its record's, and those of many values overlap.
class Vocabulary {
 public:
  static constexpr int64_t kAbsent = -1;

  // Copies the entries, which lie end to end in `text`. Throws invalid_argument if they don't fit
  // it, or if one comes twice.
  Vocabulary(std::string_view text, std::span<const int32_t> lengths, std::span<const int64_t> ids);

  void find(std::span<const std::string_view> values, int64_t* ids) const;

 private:
  struct Unmap {
    size_t bytes;
    void operator()(char* memory) const;
  };

  size_t home_of(uint64_t hash) const;
  size_t next_match(size_t slot, uint64_t hash) const;
  size_t probe(size_t slot, uint64_t hash, std::string_view value) const;
  const char* record_in(size_t slot) const;

  const size_t slot_count_;
  std::unique_ptr<char, Unmap> memory_;
  uint64_t* slots_;  // Zero, or 16 bits of a hash above where its record starts in the memory.
};

}  // namespace embserve
