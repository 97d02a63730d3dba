#pragma once

#include <string_view>
#include <vector>

#include "base/hash.h"
#include "catalog/packed_ints.h"

namespace embserve {

constexpr int32_t kAbsent = -1;

// A hash table of numbers, each of which stands for a key that the table's owner stores. `key_of`
// returns a number's key, as an integer or a string.
class NumberTable {
 public:
  template <class Key, class KeyOf>
  int32_t find(Key key, KeyOf key_of) const {
    return slots_.empty() ? kAbsent : slots_[slot_for(key, key_of)];
  }

  // Returns the number that had the same key, and that `number` has replaced, or kAbsent.
  template <class KeyOf>
  int32_t put(int32_t number, KeyOf key_of) {
    if (4 * ++puts_ > 3 * slots_.size()) reserve(puts_ + puts_ / 2, key_of);
    return std::exchange(slots_[slot_for(key_of(number), key_of)], number);
  }

  template <class KeyOf>
  void reserve(size_t count, KeyOf key_of) {
    std::vector<int32_t> old(count + count / 2 + 2, kAbsent);
    old.swap(slots_);
    for (const int32_t number : old) {
      if (number != kAbsent) slots_[slot_for(key_of(number), key_of)] = number;
    }
  }

  int64_t bytes() const { return std::ssize(slots_) * sizeof(int32_t); }

 private:
  static uint64_t hash_of(std::string_view key) { return xxh64(key, 0); }
  static uint64_t hash_of(int64_t key) {
    return xxh64({reinterpret_cast<const char*>(&key), sizeof key}, 0);
  }

  template <class Key, class KeyOf>
  size_t slot_for(Key key, KeyOf key_of) const {
    size_t slot = static_cast<__uint128_t>(hash_of(key)) * slots_.size() >> 64;
    while (slots_[slot] != kAbsent && key_of(slots_[slot]) != key) {
      if (++slot == slots_.size()) slot = 0;
    }
    return slot;
  }

  std::vector<int32_t> slots_;
  size_t puts_ = 0;
};

// Numbers distinct texts from 0, in the order in which they are added.
class Dictionary {
  auto texts() const {
    return [this](int32_t code) { return (*this)[code]; };
  }

 public:
  int64_t size() const { return ends_.size(); }
  int64_t bytes() const { return end_of(size() - 1) + ends_.bytes() + codes_.bytes(); }

  // The result is valid until the next `add`.
  EMBSERVE_INLINE std::string_view operator[](int64_t code) const {
    return {text_.data<char>() + end_of(code - 1), text_.data<char>() + end_of(code)};
  }

  void prefetch_place(int64_t code) const { __builtin_prefetch(ends_.address(code)); }

  int32_t find(std::string_view text) const { return codes_.find(text, texts()); }
  void reserve(size_t count) { codes_.reserve(count, texts()); }

  // Returns the text's code, whether or not the text is new.
  int32_t add(std::string_view text) {
    if (const int32_t known = find(text); known != kAbsent) return known;
    const int32_t code = static_cast<int32_t>(size());
    const int64_t start = end_of(code - 1);
    text_.reserve(start + text.size() + 1);
    ends_.push_back(start + text.copy(text_.data<char>() + start, text.size()));
    codes_.put(code, texts());
    return code;
  }

 private:
  EMBSERVE_INLINE int64_t end_of(int64_t code) const { return code < 0 ? 0 : ends_[code]; }

  Pages text_;
  PackedInts ends_;
  NumberTable codes_;
};

}  // namespace embserve
