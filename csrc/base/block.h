#pragma once

#include <algorithm>
#include <span>
#include <utility>

#include "base/buffer.h"

namespace embserve {

// Bytes that grow at their end. Unlike a vector's, an append is inlined and initializes nothing.
class Block {
 public:
  // Appends room for `count` values, and returns its address, which is valid until the next call.
  template <class T>
  EMBSERVE_INLINE T* grow(size_t count) {
    const size_t end = size_ + count * sizeof(T);
    if (end > capacity_) reserve(std::max(end, 2 * capacity_));
    return reinterpret_cast<T*>(data() + std::exchange(size_, end));
  }

  // Appends a copy. It suits many short appends to many blocks in turn, whose ends the processor
  // would not keep in its cache by itself.
  EMBSERVE_INLINE void append(const std::byte* bytes, size_t size) {
    constexpr size_t kWord = 8, kLongestByWords = 128;
    std::byte* const end = grow<std::byte>(size);
    if (size % kWord || size > kLongestByWords) return void(std::copy_n(bytes, size, end));
    __builtin_prefetch(end + kLongestByWords, /*for writing*/ 1);
    for (size_t at = 0; at < size; at += kWord) {
      memcpy(end + at, bytes + at, kWord);
      asm("");  // This keeps the compiler from turning the loop back into a call.
    }
  }

  [[gnu::noinline]] void reserve(size_t capacity) {
    if (capacity <= capacity_) return;
    Buffer<std::byte> larger(capacity_ = capacity);
    std::copy_n(data(), size_, larger.data());
    memory_ = std::move(larger);
  }

  void shrink_to(size_t size) { size_ = size; }

  std::byte* data() const { return memory_.data(); }
  size_t size() const { return size_; }
  size_t capacity() const { return capacity_; }

  template <class T>
  std::span<const T> as() const {
    return {reinterpret_cast<const T*>(data()), size_ / sizeof(T)};
  }

 private:
  Buffer<std::byte> memory_;
  size_t size_ = 0, capacity_ = 0;
};

}  // namespace embserve
