// A fragment is the part of a row that one GPU thread loads and sums. Tests also run it on the CPU.
#pragma once

#include <bit>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include "tables/row_format.h"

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
  *reinterpret_cast<float4*>(address) = float4{a, b, c, d};
#else
  *reinterpret_cast<Packet<float, 4>*>(address) = {{a, b, c, d}};
#endif
}

// Writes `sums` times `scale` as fragment `index` of the result `out`, which has `dim` elements.
template <int kWidth>
EMBSERVE_INLINE void store_fragment(const Packet<float, kWidth>& sums, float scale, float* out,
                                    int index, int dim) {
  out += index * kWidth;
  const int count = dim - index * kWidth;
  const auto scaled = [&](int i) { return sums.at[i] * scale; };
  if constexpr (kWidth % 4 == 0) {
    if (count >= kWidth && reinterpret_cast<uintptr_t>(out) % 16 == 0) {
      EMBSERVE_UNROLL
      for (int i = 0; i < kWidth; i += 4) {
        store_four(out + i, scaled(i), scaled(i + 1), scaled(i + 2), scaled(i + 3));
      }
      return;
    }
  }
  EMBSERVE_UNROLL
  for (int i = 0; i < kWidth; ++i) {
    if (i < count) out[i] = scaled(i);
  }
}

EMBSERVE_INLINE float widen_fp16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(bits));
#else
  return fp16_to_float(bits);
#endif
}

constexpr int kWidestFragment = 8;

// Returns how many elements of a row each thread takes: 8 codes, or 4 floats. If a float row's
// width isn't a multiple of 4, such loads would be misaligned, so a thread takes one.
EMBSERVE_INLINE constexpr int fragment_width(RowType type, int dim) {
  return is_quantized(type) ? kWidestFragment : dim % 4 == 0 ? 4 : 1;
}

EMBSERVE_INLINE int fragment_count(RowType type, int dim) {
  const int width = fragment_width(type, dim);
  return (dim + width - 1) >> ceil_log2(width);
}

template <RowType kType, int kElements>
class Fragment {
 public:
  static constexpr int kWidth = kElements;
  // How many rows a thread loads at once. More would not fit in its registers.
  static constexpr int kInFlight = bits_of(kType) == 16 ? 8 : 4;
  using Sums = Packet<float, kWidth>;

  EMBSERVE_INLINE void load(const uint8_t* row, int row_bytes, int index) {
    words_ = load_readonly<Words>(row + index * sizeof(Words));
    if constexpr (is_quantized(kType)) {
      affine_ = load_readonly<Affine>(row + row_bytes - sizeof(Affine));
    }
  }

  // Adds the weighted elements to `sums`. Biases go to `bias`, which `with_bias` adds at the end.
  EMBSERVE_INLINE void add_to(Sums& sums, float& bias, float weight) const {
    if constexpr (is_quantized(kType)) {
      bias += weight * affine_.bias;
      weight *= affine_.scale;
    }
    EMBSERVE_UNROLL
    for (int i = 0; i < kWidth; ++i) sums.at[i] += weight * element(i);
  }

  EMBSERVE_INLINE static Sums with_bias(const Sums& unbiased, float bias) {
    Sums sums = unbiased;
    if constexpr (is_quantized(kType)) {
      EMBSERVE_UNROLL
      for (float& sum : sums.at) sum += bias;
    }
    return sums;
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
EMBSERVE_INLINE void with_fragment_width(int dim, Use use) {
  constexpr int kWidth = fragment_width(kType, /*dim=*/4);
  if (fragment_width(kType, dim) == kWidth) {
    use(Fragment<kType, kWidth>{});
  } else if constexpr (!is_quantized(kType)) {
    use(Fragment<kType, 1>{});
  }
}

// Calls `use` with an empty fragment of the type that suits such rows.
template <class Use>
EMBSERVE_INLINE void with_fragment_type(RowType type, int dim, Use use) {
  switch (type) {
    case RowType::kFp32:
      return with_fragment_width<RowType::kFp32>(dim, use);
    case RowType::kFp16:
      return with_fragment_width<RowType::kFp16>(dim, use);
    case RowType::kBf16:
      return with_fragment_width<RowType::kBf16>(dim, use);
    case RowType::kInt8:
      return with_fragment_width<RowType::kInt8>(dim, use);
    case RowType::kInt4:
      return with_fragment_width<RowType::kInt4>(dim, use);
    case RowType::kInt2:
      return with_fragment_width<RowType::kInt2>(dim, use);
  }
}

}  // namespace embserve::cuda
