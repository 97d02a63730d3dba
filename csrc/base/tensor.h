// Tensor types, shapes and views for the Open Inference Protocol, and conversions between types.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "base/buffer.h"

namespace embserve {

// clang-format off
enum class DType : uint8_t {
  kBool, kUint8, kUint16, kUint32, kUint64, kInt8, kInt16, kInt32, kInt64,
  kFp16, kBf16, kFp32, kFp64, kBytes,
};
// clang-format on

const char* name_of(DType dtype);
std::optional<DType> dtype_named(std::string_view name);
int size_of(DType dtype);  // Bytes per element in memory. A BYTES element is a string_view.
constexpr bool is_integer(DType dtype) { return DType::kUint8 <= dtype && dtype <= DType::kInt64; }
constexpr bool is_float(DType dtype) { return DType::kFp16 <= dtype && dtype <= DType::kFp64; }

class Shape {
 public:
  static constexpr int kMaxRank = 8;

  Shape() = default;
  Shape(std::initializer_list<int64_t> dims) {
    for (int64_t dim : dims) append(dim);
  }

  void append(int64_t dim);  // Throws a RequestError if the rank would exceed kMaxRank.
  int rank() const { return rank_; }
  int64_t operator[](int axis) const { return dims_[axis]; }
  const int64_t* begin() const { return dims_.data(); }
  const int64_t* end() const { return dims_.data() + rank_; }
  bool operator==(const Shape&) const = default;

  // Returns the number of elements, or INT64_MAX if that number overflows.
  int64_t count() const;
  Shape without_rows() const;
  Shape with_rows(int64_t rows) const;
  std::string to_string() const;

 private:
  std::array<int64_t, kMaxRank> dims_{};
  int rank_ = 0;
};

// A tensor that doesn't own its data. The data is row-major and may be unaligned.
struct TensorView {
  std::string_view name;
  DType sent_as;
  DType dtype;  // The type of `data`. For numbers read from JSON, it may be wider than `sent_as`.
  Shape shape;
  const std::byte* data;

  int64_t count() const { return shape.count(); }

  std::span<const std::string_view> strings() const {
    return {reinterpret_cast<const std::string_view*>(data), static_cast<size_t>(count())};
  }

  TensorView slice(int64_t first, const Shape& part) const {
    return {name, sent_as, dtype, part, data + first * size_of(dtype)};
  }
};

struct OwnedTensor {
  DType dtype;
  Shape shape;
  Buffer<std::byte> data;

  OwnedTensor(DType dtype, const Shape& shape)
      : dtype(dtype), shape(shape), data(shape.count() * size_of(dtype)) {}
  int64_t bytes() const { return shape.count() * size_of(dtype); }
  int64_t row_bytes() const { return shape.without_rows().count() * size_of(dtype); }
};

// Copies a tensor to `out` as BOOL, INT32, INT64, FP32 or FP64. Floats must come from finite
// floats, and integers from integers that fit. If not, a RequestError names the tensor.
void convert(const TensorView& tensor, DType to, void* out);

// Converts to INT64, and also accepts floats that are whole and too small to have been rounded.
void convert_to_ids(const TensorView& tensor, int64_t* out);

// Copies numbers or booleans of any type to doubles. NaN and infinities are allowed.
void widen(const TensorView& tensor, double* out);

}  // namespace embserve
