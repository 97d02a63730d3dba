// The layout of a table's rows, which is the same on disk, in host memory and on the GPU.
//
// A float row holds only its elements. A quantized row holds unsigned codes (the first in the low
// bits), padding to a multiple of 8 bytes, an fp32 scale and an fp32 bias. The value of an element
// is code * scale + bias.
#pragma once

#include <cstdint>

#include "base/bits.h"

namespace embserve {

enum class RowType : int32_t { kFp32, kFp16, kBf16, kInt8, kInt4, kInt2 };
constexpr int kRowTypeCount = 6;

inline const char* name_of(RowType type) {
  constexpr const char* kNames[] = {"fp32", "fp16", "bf16", "int8", "int4", "int2"};
  return kNames[static_cast<int>(type)];
}

struct alignas(8) Affine {
  float scale;
  float bias;
};

EMBSERVE_INLINE constexpr bool is_quantized(RowType type) { return type >= RowType::kInt8; }

EMBSERVE_INLINE constexpr int bits_of(RowType type) {
  switch (type) {
    case RowType::kFp32:
      return 32;
    case RowType::kInt8:
      return 8;
    case RowType::kInt4:
      return 4;
    case RowType::kInt2:
      return 2;
    default:
      return 16;
  }
}

EMBSERVE_INLINE constexpr int64_t row_bytes_of(RowType type, int64_t dim) {
  const int64_t bits = dim * bits_of(type);
  return is_quantized(type) ? ceil_div<int64_t>(bits, 64) * 8 + int64_t{sizeof(Affine)} : bits / 8;
}

}  // namespace embserve
