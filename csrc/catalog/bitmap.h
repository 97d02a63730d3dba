#pragma once

#include <bit>
#include <span>
#include <vector>

#include "base/bits.h"
#include "catalog/kernel.h"

namespace embserve {

inline const ColumnKernels& column_kernels() {
  return EMBSERVE_FOR_ISA(default_isa(), kColumnKernels);
}

// A set of items, as one bit for each. It holds no item beyond its last word.
class Bitmap {
 public:
  Bitmap() = default;
  explicit Bitmap(int64_t room) : words_(ceil_div<int64_t>(room, 64)) {}

  bool operator[](int64_t item) const {
    return static_cast<size_t>(item) / 64 < words_.size() && words_[item / 64] >> item % 64 & 1;
  }

  void set(int64_t item, bool is_in = true) {
    if (item / 64 >= std::ssize(words_)) {
      if (!is_in) return;
      words_.resize(item / 64 + 1);
    }
    uint64_t& word = words_[item / 64];
    word = (word & ~(uint64_t{1} << item % 64)) | uint64_t{is_in} << item % 64;
  }

  void keep(const Bitmap& other) {
    words_.resize(std::min(words_.size(), other.words_.size()));
    combine(other, [](uint64_t own, uint64_t others) { return own & others; });
  }

  void add(const Bitmap& other) {
    words_.resize(std::max(words_.size(), other.words_.size()));
    combine(other, [](uint64_t own, uint64_t others) { return own | others; });
  }

  void remove(const Bitmap& other) {
    combine(other, [](uint64_t own, uint64_t others) { return own & ~others; });
  }

  int64_t count() const { return column_kernels().count_bits(words_.data(), std::ssize(words_)); }

  // Returns the items in rising order.
  std::vector<int32_t> items() const {
    std::vector<int32_t> all(count());
    int32_t* next = all.data();
    for (int32_t first = 0; uint64_t word : words_) {
      for (; word; word &= word - 1) *next++ = first + std::countr_zero(word);
      first += 64;
    }
    return all;
  }

  std::span<uint64_t> words() { return words_; }
  std::span<const uint64_t> words() const { return words_; }

 private:
  template <class Combine>
  void combine(const Bitmap& other, Combine both) {
    uint64_t* const own = words_.data();
    const uint64_t* const others = other.words_.data();
    const size_t count = std::min(words_.size(), other.words_.size());
    for (size_t i = 0; i < count; ++i) own[i] = both(own[i], others[i]);
  }

  std::vector<uint64_t> words_;
};

}  // namespace embserve
