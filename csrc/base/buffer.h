#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <new>

#include "base/bits.h"

namespace embserve {

// Uninitialized memory that starts on a cache line.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t size) { reserve(size); }

  // Growing discards the contents.
  T* reserve(size_t size) {
    if (size > capacity_ || !block_) {
      // Aligned by hand, since glibc's aligned allocation skips its per-thread cache.
      block_ = std::make_unique_for_overwrite<std::byte[]>(size * sizeof(T) + kAlignment);
      capacity_ = size;
    }
    return data();
  }

  // For scratch memory, which one unusual request must not leave huge for good.
  void release_if_huge() {
    if (capacity_ * sizeof(T) > kHugeBytes) *this = {};
  }

  T* data() const {
    return reinterpret_cast<T*>(round_up(reinterpret_cast<uintptr_t>(block_.get()), kAlignment));
  }

 private:
  static constexpr uintptr_t kAlignment = 64;
  static constexpr size_t kHugeBytes = 16 << 20;

  std::unique_ptr<std::byte[]> block_;
  size_t capacity_ = 0;
};

}  // namespace embserve
