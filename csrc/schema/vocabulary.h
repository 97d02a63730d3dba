#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>

#include "base/pages.h"
#include "base/synchronized.h"

namespace embserve {

// A hash map from strings to ids, which any thread may use. Each stored entry takes 18 bytes
// besides its string. A lookup has two cache misses, for the slot and the record, so `find`
// prefetches for many values at once.
class Vocabulary {
 public:
  static constexpr int64_t kAbsent = -1;

  // Copies the entries, which are concatenated in `text`. Throws invalid_argument if the lengths
  // and ids don't match the text, or if an entry appears twice.
  Vocabulary(std::string_view text, std::span<const int32_t> lengths, std::span<const int64_t> ids);

  // Maps the digits of `keys[i]` to i, and leaves out each kNoKey. Throws like the constructor.
  static constexpr int64_t kNoKey = INT64_MAX;
  static std::shared_ptr<Vocabulary> of_keys(std::span<const int64_t> keys);

  void find(std::span<const std::string_view> values, int64_t* ids) const;

  // Gives an id to a value that has no stored entry, as a row update with a new key does.
  void add(std::string_view value, int64_t id);
  // Visits the stored entries in their order, and then the added ones.
  void for_each(const std::function<void(std::string_view, int64_t)>& visit) const;

 private:
  size_t home_of(uint64_t hash) const;
  size_t next_match(size_t slot, uint64_t hash) const;
  size_t probe(size_t slot, uint64_t hash, std::string_view value) const;
  const char* record_in(size_t slot) const;

  const size_t slot_count_;
  Pages memory_;  // Holds the slots, followed by the records.
  size_t bytes_;
  uint64_t* slots_;  // A slot is 0 if empty, or else 16 hash bits above a 48-bit record offset.
  // Only a value that has no stored entry takes this lock, and only once an entry has been added.
  Synchronized<std::map<std::string, int64_t, std::less<>>> added_;
  std::atomic<bool> has_added_{false};
};

}  // namespace embserve
