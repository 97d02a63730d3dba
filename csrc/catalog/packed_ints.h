#pragma once

#include <cstdint>

#include "base/pages.h"

namespace embserve {

// A growable array of integers, each in the fewest of 1, 2, 4 or 8 bytes that all of them need.
// It can be read up to the next multiple of 64 elements.
class PackedInts {
 public:
  // Calls `use` with a pointer of the elements' present type.
  template <class Use>
  EMBSERVE_INLINE auto visit(Use&& use) const {
    if (width_ == 1) return use(pages_.data<int8_t>());
    if (width_ == 2) return use(pages_.data<int16_t>());
    if (width_ == 4) return use(pages_.data<int32_t>());
    return use(pages_.data<int64_t>());
  }

  int64_t size() const { return size_; }
  int width() const { return width_; }
  int64_t bytes() const { return size_ * width_; }
  int64_t highest() const { return INT64_MAX >> (64 - 8 * width_); }
  const std::byte* address(int64_t at) const { return pages_.data() + at * width_; }

  EMBSERVE_INLINE int64_t operator[](int64_t at) const {
    return visit([&](const auto* values) -> int64_t { return values[at]; });
  }

  void set(int64_t at, int64_t value) {
    while (value > highest() || value < ~highest()) widen();
    visit([&](auto* values) { values[at] = value; });
  }

  void push_back(int64_t value) {
    pages_.reserve((size_ + 64) * width_);
    set(size_++, value);
  }

 private:
  void widen() {
    PackedInts wider;
    wider.width_ = 2 * width_;
    wider.size_ = size_;
    wider.pages_.reserve((size_ + 64) * wider.width_);
    visit([&](const auto* from) { wider.visit([&](auto* to) { std::copy_n(from, size_, to); }); });
    *this = std::move(wider);
  }

  Pages pages_;
  int64_t size_ = 0;
  int width_ = 1;
};

}  // namespace embserve
