// A fragment is the part of a row that one GPU thread loads and sums. Tests also run it on the CPU.
#pragma once

#include <type_traits>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include "tables/row_format.h"

namespace embserve::cuda {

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

EMBSERVE_INLINE void prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.L1 [%0];" ::"l"(address));
#endif
}

EMBSERVE_INLINE void store_four(float* address, float a, float b, float c, float d) {
#ifdef __CUDA_ARCH__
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
  return is_quantized(type) ? 8 : row_bytes % 16 == 0 ? 128 / bits_of(type) : 1;
}

constexpr int kWidestFragment = 8;

template <RowType kType, int kElements>
class Fragment {
 public:
  static constexpr int kWidth = kElements;

  EMBSERVE_INLINE void load(const uint8_t* row, int row_bytes, int index) {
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

}  // namespace embserve::cuda
