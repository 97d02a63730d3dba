// An input's values row by row, for the code that logs, explains and counts them.
#pragma once

#include <vector>

#include "base/bits.h"
#include "base/tensor.h"
#include "base/whole_number.h"

namespace embserve {

// Where a row's value came from.
enum class Origin : uint8_t { kRequest, kDefault, kCatalog };

// It borrows all of its memory.
struct InputRows {
  // Returns the index in `values` at which a row starts. Row `count` starts at their end.
  int64_t start(int64_t row) const {
    if (!offsets.empty()) return offsets[row] - offsets[0];
    return row ? row * (values.count() / count) : 0;
  }

  Origin origin(int64_t row) const {
    return row < std::ssize(origins) ? origins[row] : Origin::kRequest;
  }

  TensorView values;
  int64_t count;
  std::span<const int64_t> offsets = {};  // Empty if all rows are equally long.
  std::span<const Origin> origins = {};   // It may end early, where the request sent the rest.
  const TensorView* weights = nullptr;
};

// Calls `use` with each value's text, which for a whole number is its digits. Throws a RequestError
// for any other number.
template <class Use>
void for_each_text(const TensorView& values, Use&& use) {
  WholeNumber::Digits digits;
  if (values.dtype == DType::kBytes) {
    for (const std::string_view text : values.strings()) use(text);
  } else if (values.dtype == DType::kUint64 || values.dtype == DType::kInt64) {
    for (int64_t i = 0, count = values.count(); i < count; ++i) {
      const auto bits = read_unaligned<uint64_t>(values.data + 8 * i);
      use((values.dtype == DType::kInt64 ? WholeNumber::of(bits) : WholeNumber{false, bits})
              .write(digits));
    }
  } else {
    std::vector<int64_t> numbers(values.count());
    convert_to_ids(values, numbers.data());
    for (const int64_t number : numbers) use(WholeNumber::of(number).write(digits));
  }
}

}  // namespace embserve
