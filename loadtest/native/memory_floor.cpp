// Measures the least that a lookup could cost, by only prefetching and touching each row's cache
// lines. The caller computes the addresses beforehand, and nothing is written.
#include <cstdint>

extern "C" [[gnu::visibility("default")]] uint64_t touch_rows(const uintptr_t* rows, int64_t count,
                                                              int64_t row_bytes, int64_t ahead) {
  constexpr uintptr_t kLine = 64;
  uint64_t sum = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (i + ahead < count) {
      const uintptr_t next = rows[i + ahead];
      for (uintptr_t line = next & -kLine; line < next + row_bytes; line += kLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(line));
      }
    }
    const auto* row = reinterpret_cast<const uint8_t*>(rows[i]);
    for (int64_t offset = 0; offset < row_bytes; offset += kLine) sum += row[offset];
    sum += row[row_bytes - 1];
  }
  return sum;
}
