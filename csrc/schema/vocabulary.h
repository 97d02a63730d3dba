#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

namespace embserve {

// An immutable hash map from strings to ids. Each entry takes 18 bytes besides its string. A lookup
// has two cache misses, for the slot and the record, so `find` prefetches for many values at once.
class Vocabulary {
 public:
  static constexpr int64_t kAbsent = -1;

  // Copies the entries, which are concatenated in `text`. Throws invalid_argument if the lengths
  // and ids don't match the text, or if an entry appears twice.
  Vocabulary(std::string_view text, std::span<const int32_t> lengths, std::span<const int64_t> ids);

  // Maps the digits of `keys[i]` to i, and leaves out each kNoKey. Throws like the constructor.
  static constexpr int64_t kNoKey = INT64_MAX;
  static Vocabulary of_keys(std::span<const int64_t> keys);

  void find(std::span<const std::string_view> values, int64_t* ids) const;

 private:
  size_t home_of(uint64_t hash) const;
  size_t next_match(size_t slot, uint64_t hash) const;
  size_t probe(size_t slot, uint64_t hash, std::string_view value) const;
  const char* record_in(size_t slot) const;

  const size_t slot_count_;
  std::shared_ptr<char> memory_;  // Holds the slots, followed by the records.
  uint64_t* slots_;  // A slot is 0 if empty, or else 16 hash bits above a 48-bit record offset.
};

}  // namespace embserve
