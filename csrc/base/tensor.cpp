#include "base/tensor.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "base/bits.h"
#include "base/error.h"

namespace embserve {
namespace {

constexpr std::pair<const char*, int> kNamesAndSizes[] = {
    {"BOOL", 1},   {"UINT8", 1},
    {"UINT16", 2}, {"UINT32", 4},
    {"UINT64", 8}, {"INT8", 1},
    {"INT16", 2},  {"INT32", 4},
    {"INT64", 8},  {"FP16", 2},
    {"BF16", 2},   {"FP32", 4},
    {"FP64", 8},   {"BYTES", sizeof(std::string_view)}};

template <class To, class From>
void copy_integers(const TensorView& tensor, To* out) {
  const std::byte* data = tensor.data;
  for (int64_t i = 0, count = tensor.count(); i < count; ++i) {
    const From value = read_unaligned<From>(data + i * sizeof(From));
    if (!std::in_range<To>(value)) {
      bad_input("input ", quote(tensor.name), " holds ", value, ", which doesn't fit in a signed ",
                8 * sizeof(To), "-bit integer");
    }
    out[i] = static_cast<To>(value);
  }
}

template <class To>
void convert_integers(const TensorView& tensor, To* out) {
  switch (tensor.dtype) {
    case DType::kUint8:
      return copy_integers<To, uint8_t>(tensor, out);
    case DType::kUint16:
      return copy_integers<To, uint16_t>(tensor, out);
    case DType::kUint32:
      return copy_integers<To, uint32_t>(tensor, out);
    case DType::kUint64:
      return copy_integers<To, uint64_t>(tensor, out);
    case DType::kInt8:
      return copy_integers<To, int8_t>(tensor, out);
    case DType::kInt16:
      return copy_integers<To, int16_t>(tensor, out);
    case DType::kInt32:
      return copy_integers<To, int32_t>(tensor, out);
    case DType::kInt64:
      return copy_integers<To, int64_t>(tensor, out);
    default:
      bad_input("input ", quote(tensor.name), " is ", name_of(tensor.sent_as),
                ", but must hold integers: send it as INT32 or INT64");
  }
}

template <class From, class To, class Decode = std::identity>
void copy_floats(const TensorView& tensor, To* out, Decode decode = {}) {
  const std::byte* data = tensor.data;
  for (int64_t i = 0, count = tensor.count(); i < count; ++i) {
    out[i] = static_cast<To>(decode(read_unaligned<From>(data + i * sizeof(From))));
  }
}

template <class To>
void cast_floats(const TensorView& tensor, To* out) {
  switch (tensor.dtype) {
    case DType::kFp16:
      return copy_floats<uint16_t>(tensor, out, [](uint16_t x) { return fp16_to_float(x); });
    case DType::kBf16:
      return copy_floats<uint16_t>(tensor, out, [](uint16_t x) { return bf16_to_float(x); });
    case DType::kFp32:
      return copy_floats<float>(tensor, out);
    case DType::kFp64:
      return copy_floats<double>(tensor, out);
    default:
      bad_input("input ", quote(tensor.name), " is ", name_of(tensor.sent_as),
                ", but must hold floats: send it as FP32");
  }
}

template <class To>
void convert_floats(const TensorView& tensor, To* out) {
  cast_floats(tensor, out);
  const int64_t count = tensor.count();
  int bad = 0;
  for (int64_t i = 0; i < count; ++i) bad |= !(std::abs(out[i]) <= std::numeric_limits<To>::max());
  if (bad) {
    const auto index = std::find_if(out, out + count, [](To x) { return !std::isfinite(x); }) - out;
    bad_input("input ", quote(tensor.name), " is not finite at element ", index,
              ": replace NaN, null, infinities and numbers too large for FP", 8 * sizeof(To));
  }
}

void convert_flags(const TensorView& tensor, uint8_t* out) {
  if (tensor.dtype != DType::kBool) {
    bad_input("input ", quote(tensor.name), " is ", name_of(tensor.sent_as), ": send it as BOOL");
  }
  std::transform(tensor.data, tensor.data + tensor.count(), out,
                 [](std::byte flag) { return flag != std::byte{0}; });
}

}  // namespace

const char* name_of(DType dtype) { return kNamesAndSizes[static_cast<int>(dtype)].first; }
int size_of(DType dtype) { return kNamesAndSizes[static_cast<int>(dtype)].second; }

std::optional<DType> dtype_named(std::string_view name) {
  for (int i = std::ssize(kNamesAndSizes) - 1; i >= 0; --i) {
    if (name == kNamesAndSizes[i].first) return static_cast<DType>(i);
  }
  return std::nullopt;
}

void Shape::append(int64_t dim) {
  if (rank_ == kMaxRank) bad_input("a shape may have at most ", kMaxRank, " dimensions");
  dims_[rank_++] = dim;
}

int64_t Shape::count() const {
  int64_t product = 1;
  for (int64_t dim : *this) {
    if (__builtin_mul_overflow(product, dim, &product)) product = INT64_MAX;
  }
  return product;
}

Shape Shape::without_rows() const {
  Shape rest;
  for (int axis = 1; axis < rank_; ++axis) rest.append(dims_[axis]);
  return rest;
}

Shape Shape::with_rows(int64_t rows) const {
  Shape whole{rows};
  for (int64_t dim : *this) whole.append(dim);
  return whole;
}

std::string Shape::to_string() const {
  std::string list;
  for (int64_t dim : *this) list += text(list.empty() ? "" : ", ", std::max<int64_t>(dim, -1));
  return text("[", list, "]");
}

void convert(const TensorView& tensor, DType to, void* out) {
  if (tensor.count() == 0) return;  // An empty tensor is accepted whatever its type.
  switch (to) {
    case DType::kBool:
      return convert_flags(tensor, static_cast<uint8_t*>(out));
    case DType::kInt32:
      return convert_integers(tensor, static_cast<int32_t*>(out));
    case DType::kInt64:
      return convert_integers(tensor, static_cast<int64_t*>(out));
    case DType::kFp32:
      return convert_floats(tensor, static_cast<float*>(out));
    case DType::kFp64:
      return convert_floats(tensor, static_cast<double*>(out));
    default:
      throw std::invalid_argument(text("a model can't take ", name_of(to), " inputs"));
  }
}

void convert_to_ids(const TensorView& tensor, int64_t* out) {
  if (!is_float(tensor.dtype)) return convert(tensor, DType::kInt64, out);
  constexpr int kSignificantBits[] = {11, 8, 24, 53};
  const int bits =
      kSignificantBits[static_cast<int>(tensor.dtype) - static_cast<int>(DType::kFp16)];
  const int64_t limit = int64_t{1} << bits;
  std::vector<double> numbers(tensor.count());
  cast_floats(tensor, numbers.data());
  for (const double number : numbers) {
    if (!(std::abs(number) < static_cast<double>(limit)) || number != std::trunc(number)) {
      bad_input("input ", quote(tensor.name), " holds ", number, " where an id belongs: as ",
                name_of(tensor.sent_as), ", ids must be whole and below ", limit,
                bits < 53 ? "; send larger ones as FP64" : "");
    }
    *out++ = static_cast<int64_t>(number);
  }
}

void widen(const TensorView& tensor, double* out) {
  if (tensor.dtype == DType::kBool) {
    return copy_floats<uint8_t>(tensor, out, [](uint8_t flag) { return flag != 0; });
  }
  if (tensor.count() == 0) return;
  if (!is_integer(tensor.dtype)) return cast_floats(tensor, out);
  std::vector<int64_t> integers(tensor.count());
  convert_integers(tensor, integers.data());
  std::ranges::copy(integers, out);
}

}  // namespace embserve
