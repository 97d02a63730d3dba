#pragma once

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
  explicit Bitmap(std::span<const uint64_t> words) : words_(words.begin(), words.end()) {}

  EMBSERVE_INLINE bool operator[](int64_t item) const {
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

  // `keep` and `remove` return false if they are sure that the set has lost no item.
  bool keep(const Bitmap& other) {
    const bool is_cut = words_.size() > other.words_.size();
    if (is_cut) words_.resize(other.words_.size());
    return combine(other, Combine::kKeep) || is_cut;
  }

  void add(const Bitmap& other) {
    words_.resize(std::max(words_.size(), other.words_.size()));
    combine(other, Combine::kAdd);
  }

  bool remove(const Bitmap& other) { return combine(other, Combine::kRemove); }

  int64_t count() const { return column_kernels().count_bits(words_.data(), std::ssize(words_)); }

  // Returns the items in rising order.
  std::vector<int32_t> items() const {
    std::vector<int32_t> all(count() + 2);
    column_kernels().list_bits(words_.data(), std::ssize(words_), all.data());
    all.resize(all.size() - 2);
    return all;
  }

  std::span<uint64_t> words() { return words_; }
  std::span<const uint64_t> words() const { return words_; }

 private:
  bool combine(const Bitmap& other, Combine how) {
    const size_t count = std::min(words_.size(), other.words_.size());
    return column_kernels().combine(how, words_.data(), other.words_.data(), count);
  }

  std::vector<uint64_t> words_;
};

}  // namespace embserve
