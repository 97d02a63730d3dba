#include "catalog/kernel.h"

#include "base/simd/vec.h"

namespace embserve::EMBSERVE_ISA {
namespace {

// Takes 64 bytes that are each 0 or -1.
EMBSERVE_INLINE uint64_t packed(const int8_t* flags) {
#if defined(EMBSERVE_ISA_AVX2) || defined(EMBSERVE_ISA_AVX512)
  // The compiler stores the flags 32 at a time, and a wider load would wait for those stores.
  const uint32_t low = _mm256_movemask_epi8(read_unaligned<__m256i>(flags));
  const uint32_t high = _mm256_movemask_epi8(read_unaligned<__m256i>(flags + 32));
  return uint64_t{high} << 32 | low;
#else
  uint64_t word = 0;
  for (int at = 0; at < 64; at += 8) {
    const uint64_t ones = read_unaligned<uint64_t>(flags + at) & 0x0101010101010101;
    word |= (ones * 0x0102040810204080 >> 56) << at;  // The product gathers them in its top byte.
  }
  return word;
#endif
}

template <class Int>
void mark_range_of(const void* values, Int low, Int high, uint64_t* words, int64_t count) {
  const Int* next = static_cast<const Int*>(values);
  for (int64_t word = 0; word < count; ++word, next += 64) {
    int8_t flags[64];
    for (int i = 0; i < 64; ++i) flags[i] = -((next[i] >= low) & (next[i] <= high));
    words[word] |= packed(flags);
  }
}

void mark_range(const void* values, int width, int64_t low, int64_t high, uint64_t* words,
                int64_t count) {
  const auto as = [&]<class Int>(Int) { mark_range_of<Int>(values, low, high, words, count); };
  width == 1 ? as(int8_t{}) : width == 2 ? as(int16_t{}) : width == 4 ? as(int32_t{}) : as(low);
}

int64_t count_bits(const uint64_t* words, int64_t count) {
  int64_t total = 0;
#pragma GCC unroll 8
  for (int64_t word = 0; word < count; ++word) total += __builtin_popcountll(words[word]);
  return total;
}

// Few words of a narrow filter have more than two bits, so most need no branch that depends on
// them.
void list_bits(const uint64_t* words, int64_t count, int32_t* numbers) {
  for (int32_t at = 0; at < count; ++at) {
    uint64_t word = words[at];
    int32_t* next = numbers;
    numbers += __builtin_popcountll(word);
    do {
      for (int i = 0; i < 2; ++i, word &= word - 1) {
        *next++ = 64 * at + __builtin_ctzll(word | uint64_t{1} << 63);
      }
    } while (word);
  }
}

void floats_of_codes(const int32_t* __restrict codes, int64_t count, float* __restrict floats) {
  for (int64_t i = 0; i < count; ++i) {
    floats[i] = float_from_bits(__builtin_abs(codes[i]) | (codes[i] & INT32_MIN));
  }
}

bool combine(Combine how, uint64_t* words, const uint64_t* others, int64_t count) {
  uint64_t changed = 0;
  const auto each = [&](auto both) {
    for (int64_t i = 0; i < count; ++i) {
      const uint64_t before = words[i];
      changed |= before ^ (words[i] = both(before, others[i]));
    }
  };
  if (how == Combine::kKeep) each([](uint64_t own, uint64_t other) { return own & other; });
  if (how == Combine::kAdd) each([](uint64_t own, uint64_t other) { return own | other; });
  if (how == Combine::kRemove) each([](uint64_t own, uint64_t other) { return own & ~other; });
  return changed;
}

}  // namespace

const ColumnKernels kColumnKernels{mark_range, count_bits, list_bits, floats_of_codes, combine};

}  // namespace embserve::EMBSERVE_ISA
