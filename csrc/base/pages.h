#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <new>
#include <utility>

#include "base/bits.h"

namespace embserve {

// Memory that starts as zeros, and grows without a copy. Only the part that has been written takes
// up RAM. A large block asks for huge pages, since its users read it at random.
class Pages {
 public:
  Pages() = default;
  explicit Pages(size_t bytes) { reserve(bytes); }
  Pages(Pages&& other) noexcept { *this = std::move(other); }
  Pages& operator=(Pages&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Pages() {
    if (data_) munmap(data_, size_);
  }

  // Growing keeps the contents, but may move them.
  void reserve(size_t bytes) {
    if (bytes <= size_) return;
    bytes = std::max(bytes, size_ + size_ / 2);
    bytes = round_up(bytes, bytes < kLarge ? kPage : kHugePage);
    void* const grown =
        data_ ? mremap(data_, size_, bytes, MREMAP_MAYMOVE)
              : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (grown == MAP_FAILED) throw std::bad_alloc();
    if (bytes >= kLarge) madvise(grown, bytes, MADV_HUGEPAGE);
    data_ = grown;
    size_ = bytes;
  }

  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(data_);
  }

 private:
  static constexpr size_t kPage = 4 << 10, kHugePage = 2 << 20, kLarge = 2 * kHugePage;

  void* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace embserve
