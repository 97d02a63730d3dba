// Sums table rows of any row type. This file is compiled once for each instruction set.
#pragma once

#include "base/simd/vec.h"
#include "tables/row_format.h"

namespace embserve::EMBSERVE_ISA {

template <RowType kType>
struct Rows {
  static constexpr int kVectorBytes = kLanes * bits_of(kType) / 8;

  // Loads one vector of a float row's elements, or of a quantized row's codes.
  EMBSERVE_INLINE static Vec vector(const uint8_t* row, int index) {
    const uint8_t* address = row + index * kVectorBytes;
    if constexpr (kType == RowType::kFp32) {
      return load(address);
    } else if constexpr (kType == RowType::kFp16) {
      return load_fp16(address);
    } else if constexpr (kType == RowType::kBf16) {
      return load_bf16(address);
    } else {
      return load_codes<bits_of(kType)>(address);
    }
  }

  // Loads a row's last, partial vector. A quantized row's codes are followed by its padding, scale
  // and bias, so reading a whole vector stays inside the row.
  EMBSERVE_INLINE static Vec tail(const uint8_t* row, int index, int lanes) {
    if constexpr (is_quantized(kType)) {
      return vector(row, index);
    } else {
      const Vec bytes = load_bytes(row + index * kVectorBytes, lanes * bits_of(kType) / 8);
      return vector(reinterpret_cast<const uint8_t*>(&bytes), 0);
    }
  }

  // Returns the row's multiplier, and adds the row's bias to `bias`, which `result` applies once.
  EMBSERVE_INLINE static Vec factor(const uint8_t* row, int row_bytes, float weight, float& bias) {
    if constexpr (is_quantized(kType)) {
      const auto affine = read_unaligned<Affine>(row + row_bytes - sizeof(Affine));
      bias += weight * affine.bias;
      return splat(weight * affine.scale);
    } else {
      return splat(weight);
    }
  }

  EMBSERVE_INLINE static Vec result(Vec sum, float bias, float scale) {
    return (is_quantized(kType) ? sum + bias : sum) * scale;
  }
};

// Sums rows in registers. It serves the common widths, which are a whole number of vectors.
template <RowType kType, int kVectors>
class RegisterSum {
 public:
  static constexpr int kRowBytes = row_bytes_of(kType, kVectors* kLanes);

  EMBSERVE_INLINE RegisterSum(float* out, int /*dim*/) : out_(out) {
    EMBSERVE_UNROLL
    for (int i = 0; i < kVectors; ++i) sums_[i] = Vec{};
  }

  EMBSERVE_INLINE void add(const uint8_t* row, int row_bytes, float weight) {
    const Vec factor = Rows<kType>::factor(row, row_bytes, weight, bias_);
    EMBSERVE_UNROLL
    for (int i = 0; i < kVectors; ++i)
      sums_[i] = fma(Rows<kType>::vector(row, i), factor, sums_[i]);
  }

  EMBSERVE_INLINE void finish(float scale) {
    EMBSERVE_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      store(out_ + i * kLanes, Rows<kType>::result(sums_[i], bias_, scale));
    }
  }

 private:
  Vec sums_[kVectors];
  float bias_ = 0;
  float* out_;
};

// Sums rows of any width. Whole vectors accumulate in the output, which stays in the L1 cache.
template <RowType kType>
class InPlaceSum {
 public:
  static constexpr int kRowBytes = 0;  // The row size is known only at run time.

  EMBSERVE_INLINE InPlaceSum(float* out, int dim)
      : out_(out), vectors_(dim / kLanes), tail_lanes_(dim % kLanes) {}

  EMBSERVE_INLINE void add(const uint8_t* row, int row_bytes, float weight) {
    const Vec factor = Rows<kType>::factor(row, row_bytes, weight, bias_);
    for (int i = 0; i < vectors_; ++i) {
      store(out_ + i * kLanes, fma(Rows<kType>::vector(row, i), factor, sum(i)));
    }
    if (tail_lanes_) tail_ = fma(Rows<kType>::tail(row, vectors_, tail_lanes_), factor, tail_);
    started_ = true;
  }

  EMBSERVE_INLINE void finish(float scale) {
    for (int i = 0; i < vectors_; ++i) {
      store(out_ + i * kLanes, Rows<kType>::result(sum(i), bias_, scale));
    }
    if (tail_lanes_) {
      store_first(out_ + vectors_ * kLanes, Rows<kType>::result(tail_, bias_, scale), tail_lanes_);
    }
  }

 private:
  EMBSERVE_INLINE Vec sum(int i) const { return started_ ? load(out_ + i * kLanes) : Vec{}; }

  Vec tail_{};
  float* out_;
  int vectors_;
  int tail_lanes_;
  float bias_ = 0;
  bool started_ = false;
};

}  // namespace embserve::EMBSERVE_ISA
