#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <new>

#include "base/bits.h"

namespace embserve {

// A growable array of uninitialized memory, aligned to a cache line.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t size) { reserve(size); }

  // Makes room for `size` elements and returns their address. Growing discards the contents.
  T* reserve(size_t size) {
    if (size > capacity_ || !block_) {
      // `data` aligns the address by hand, because glibc's aligned malloc skips its thread cache.
      block_ = std::make_unique_for_overwrite<std::byte[]>(size * sizeof(T) + kAlignment);
      capacity_ = size;
    }
    return data();
  }

  // Frees a very large block, so that one unusual request doesn't hold scratch memory forever.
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
