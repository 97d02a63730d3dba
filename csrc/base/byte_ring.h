#pragma once

#include <atomic>
#include <cstring>
#include <string_view>

#include "base/bits.h"

namespace embserve {

// A lock-free ring buffer of variable-size records, for one writer thread and one reader thread.
// It holds no pointer, so two processes can share it.
class ByteRing {
 public:
  static constexpr size_t kCapacity = 1 << 19;
  static constexpr size_t kLargestRecord = 1 << 16;

  // The writer calls this. `fill` writes the record's `size` bytes. Returns false if out of room.
  template <class Fill>
  bool push(size_t size, Fill&& fill) {
    const uint64_t start = written_.load(std::memory_order_relaxed);
    const uint64_t end = start + footprint(size);
    if (end - read_as_last_seen_ > kCapacity) {
      read_as_last_seen_ = read_.load(std::memory_order_acquire);
    }
    if (end - read_as_last_seen_ > kCapacity || size > kLargestRecord) return false;
    char* record = &bytes_[start % kCapacity];
    // Prefetches the next records' cache lines, which are slow to get back from the reader's core.
    __builtin_prefetch(&bytes_[(start + 256) % kCapacity], /*rw=*/1);
    __builtin_prefetch(&bytes_[(start + 320) % kCapacity], /*rw=*/1);
    memcpy(record, &size, sizeof size);
    fill(record + sizeof size);
    written_.store(end, std::memory_order_release);
    return true;
  }

  // The reader calls this. It passes waiting records to `use`, and frees them, until `use` is
  // false.
  template <class Use>
  void drain(Use&& use) {
    const uint64_t end = written_.load(std::memory_order_acquire);
    uint64_t at = read_.load(std::memory_order_relaxed);
    for (bool goes_on = true; goes_on && at != end;) {
      const char* record = &bytes_[at % kCapacity];
      const auto size = read_unaligned<size_t>(record);
      goes_on = use(std::string_view(record + sizeof size, size));
      at += footprint(size);
    }
    read_.store(at, std::memory_order_release);
  }

  // The reader calls this.
  bool empty() const {
    return written_.load(std::memory_order_acquire) == read_.load(std::memory_order_relaxed);
  }

 private:
  static size_t footprint(size_t size) { return round_up(sizeof size + size, sizeof size); }

  // The array has spare room at its end, so that no record has to wrap around.
  char bytes_[kCapacity + sizeof(size_t) + kLargestRecord];

  // Each side's cursor has a cache line to itself.
  alignas(64) std::atomic<uint64_t> written_{0};
  uint64_t read_as_last_seen_ = 0;
  alignas(64) std::atomic<uint64_t> read_{0};
};

}  // namespace embserve
