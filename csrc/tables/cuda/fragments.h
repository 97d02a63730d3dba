// A fragment is the part of a row that one GPU thread loads and sums. Tests also run it on the CPU.
#pragma once

#include <bit>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include "tables/row_format.h"

#ifndef TUNE_K
#define TUNE_K 4
#endif
#ifndef TUNE_HALF
#define TUNE_HALF 8
#endif
#ifndef TUNE_PREFETCH
#define TUNE_PREFETCH 1
#endif
#ifndef TUNE_STREAM
#define TUNE_STREAM 0
#endif
#ifndef TUNE_NOALLOC
#define TUNE_NOALLOC 0
#endif
namespace embserve::cuda {

// Returns the exponent of the smallest power of two that is at least `value`, which is positive.
template <class T>
EMBSERVE_INLINE int ceil_log2(T value) {
#ifdef __CUDA_ARCH__
  return sizeof(T) == 8 ? 64 - __clzll(value - 1) : 32 - __clz(value - 1);
#else
  return static_cast<int>(std::bit_width(static_cast<uint64_t>(value - 1)));
#endif
}

// Holds `kCount` elements, aligned to their total size so that one instruction moves them all.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Packet {
  T at[kCount];
};

// Loads through the read-only cache. No thread of the launch may write to that memory.
template <class T>
EMBSERVE_INLINE T load_readonly(const void* address) {
#ifdef __CUDA_ARCH__
  using Word = std::conditional_t<
      sizeof(T) == 16, uint4,
      std::conditional_t<sizeof(T) == 8, uint2,
                         std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>>>;
  const Word word = __ldg(static_cast<const Word*>(address));
  return read_unaligned<T>(&word);
#else
  return *static_cast<const T*>(address);  // A typed load lets UBSan check the alignment.
#endif
}

EMBSERVE_INLINE void store_four(float* address, float a, float b, float c, float d) {
#ifdef __CUDA_ARCH__
  if (TUNE_STREAM) __stcs(reinterpret_cast<float4*>(address), float4{a, b, c, d}); else
  *reinterpret_cast<float4*>(address) = float4{a, b, c, d};
#else
  *reinterpret_cast<Packet<float, 4>*>(address) = {{a, b, c, d}};
#endif
}

EMBSERVE_INLINE float widen_fp16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  return fp16_to_float(bits);
#endif
}

// Returns how many elements of a row each thread takes: 16 bytes of floats, or 8 codes. If a float
// row's size isn't a multiple of 16 bytes, such loads would be misaligned, so a thread takes one.
EMBSERVE_INLINE constexpr int fragment_width(RowType type, int row_bytes) {
  return is_quantized(type) ? 8 : row_bytes % 16 == 0 ? (type == RowType::kFp32 ? 4 : TUNE_HALF) : 1;
}

EMBSERVE_INLINE int fragment_count(RowType type, int dim, int row_bytes) {
  const int width = fragment_width(type, row_bytes);
  return (dim + width - 1) >> ceil_log2(width);
}

#ifndef TUNE_WIDEST
#define TUNE_WIDEST 8
#endif
constexpr int kWidestFragment = TUNE_WIDEST;

template <RowType kType, int kElements>
class Fragment {
 public:
  static constexpr int kWidth = kElements;
  static constexpr bool kHasBias = is_quantized(kType);
  static constexpr int kInFlight = TUNE_K;

  EMBSERVE_INLINE void load(const uint8_t* row, int row_bytes, int index) {
#if defined(__CUDA_ARCH__) && TUNE_NOALLOC
    if constexpr (sizeof(Words) == 16) {
      asm("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(words_.at[0]), "=r"(words_.at[1]), "=r"(words_.at[2]), "=r"(words_.at[3]) : "l"(row + index * sizeof(Words)));
    } else if constexpr (sizeof(Words) == 8) {
      asm("ld.global.nc.L1::no_allocate.v2.u32 {%0,%1}, [%2];" : "=r"(words_.at[0]), "=r"(words_.at[1]) : "l"(row + index * sizeof(Words)));
    } else
#endif
    words_ = load_readonly<Words>(row + index * sizeof(Words));
    if constexpr (is_quantized(kType)) {
      affine_ = load_readonly<Affine>(row + row_bytes - sizeof(Affine));
    }
  }

  // Adds the weighted elements to `sums`. Biases go to `bias`, which the caller adds at the end.
  EMBSERVE_INLINE void add_to(float (&sums)[kWidth], float& bias, float weight) const {
    if constexpr (is_quantized(kType)) {
      bias += weight * affine_.bias;
      weight *= affine_.scale;
    }
    EMBSERVE_UNROLL
    for (int i = 0; i < kWidth; ++i) sums[i] += weight * element(i);
  }

 private:
  static constexpr int kBits = bits_of(kType);
  using Word = std::conditional_t<kBits * kWidth == 16, uint16_t, uint32_t>;
  static constexpr int kPerWord = 8 * sizeof(Word) / kBits;
  using Words = Packet<Word, kWidth / kPerWord>;

  EMBSERVE_INLINE float element(int i) const {
    const uint32_t bits = uint32_t{words_.at[i / kPerWord]} >> i % kPerWord * kBits;
    if constexpr (kType == RowType::kFp32) {
      return float_from_bits(bits);
    } else if constexpr (kType == RowType::kFp16) {
      return widen_fp16(static_cast<uint16_t>(bits));
    } else if constexpr (kType == RowType::kBf16) {
      return float_from_bits(bits << 16);
    } else {
      // Converting an integer is slow, so build the float 2^23 + code from bits and subtract 2^23.
      return float_from_bits((bits & ((1 << kBits) - 1)) | 0x4b000000) - 0x1p23f;
    }
  }

  Words words_;
  Affine affine_;
};

template <RowType kType, class Use>
EMBSERVE_INLINE void with_fragment_width(int row_bytes, Use use) {
  constexpr int kWidth = fragment_width(kType, /*row_bytes=*/16);
  if (fragment_width(kType, row_bytes) == kWidth) {
    use(Fragment<kType, kWidth>{});
  } else if constexpr (!is_quantized(kType)) {
    use(Fragment<kType, 1>{});
  }
}

// Calls `use` with an empty fragment of the type that suits such rows.
template <class Use>
EMBSERVE_INLINE void with_fragment_type(RowType type, int row_bytes, Use use) {
  switch (type) {
    case RowType::kFp32:
      return with_fragment_width<RowType::kFp32>(row_bytes, use);
    case RowType::kFp16:
      return with_fragment_width<RowType::kFp16>(row_bytes, use);
    case RowType::kBf16:
      return with_fragment_width<RowType::kBf16>(row_bytes, use);
    case RowType::kInt8:
      return with_fragment_width<RowType::kInt8>(row_bytes, use);
    case RowType::kInt4:
      return with_fragment_width<RowType::kInt4>(row_bytes, use);
    case RowType::kInt2:
      return with_fragment_width<RowType::kInt2>(row_bytes, use);
  }
}

}  // namespace embserve::cuda
