#include "schema/id_recipe.h"

#include <algorithm>

#include "base/buffer.h"
#include "base/error.h"
#include "base/whole_number.h"

namespace embserve {
namespace {

// Calls `change(id, column)` for each id. The column is the id's index modulo `period`.
template <class Change>
void for_each_id(std::span<int64_t> ids, size_t period, Change change) {
  for (size_t i = 0, column = 0; i < ids.size(); ++i) {
    change(ids[i], column);
    if (++column == period) column = 0;
  }
}

// The result wraps around on overflow, as torch's integers do.
int64_t compute(IdRecipe::Step::Operation operation, int64_t id, int64_t constant) {
  if (operation == IdRecipe::Step::kRemainder) return WholeNumber::of(id).remainder(constant);
  const auto a = static_cast<uint64_t>(id), b = static_cast<uint64_t>(constant);
  return static_cast<int64_t>(operation == IdRecipe::Step::kAdd ? a + b : a * b);
}

}  // namespace

void IdRecipe::check() const {
  const auto fits = [](const Step& step) {
    return !step.constants.empty() &&
           (step.operation != Step::kRemainder || std::ranges::min(step.constants) > 0);
  };
  if (!std::ranges::all_of(steps, fits) ||
      (!columns.empty() &&
       (std::ranges::min(columns) < 0 || row_shape.count() != std::ssize(columns))) ||
      field_starts.size() != field_sizes.size()) {
    throw std::invalid_argument("the ids stage was folded wrongly");
  }
}

Shape IdRecipe::shape_for(const TensorView& source) const {
  if (columns.empty()) return source.shape;
  if (const int64_t last = std::ranges::max(columns);
      source.shape.rank() == 0 || source.shape.without_rows().count() <= last) {
    bad_input("input ", quote(source.name), " needs at least ", last + 1, " values in each row");
  }
  return row_shape.with_rows(source.shape[0]);
}

std::optional<std::pair<int64_t, std::string>> IdRecipe::apply(const TensorView& source,
                                                               int64_t* out) const {
  TensorView picked = source;
  Buffer<std::byte> memory;
  if (!columns.empty()) {
    const int size = size_of(source.dtype);
    const int64_t width = source.shape.without_rows().count();
    picked.shape = shape_for(source);
    std::byte* next = memory.reserve(picked.count() * size);
    picked.data = next;
    for (int64_t row = 0; row < source.shape[0]; ++row) {
      for (int64_t column : columns) {
        next = std::copy_n(source.data + (row * width + column) * size, size, next);
      }
    }
  }
  convert_to_ids(picked, out);

  const std::span ids(out, picked.count());
  for (const Step& step : steps) {
    for_each_id(ids, step.constants.size(), [&](int64_t& id, size_t column) {
      id = compute(step.operation, id, step.constants[column]);
    });
  }
  std::optional<std::pair<int64_t, std::string>> fault;
  if (field_starts.empty()) return fault;
  for_each_id(ids, field_starts.size(), [&](int64_t& id, size_t field) {
    const bool inside = 0 <= id && id < field_sizes[field];
    if (!inside && !fault) {
      fault = {&id - out, text("id ", id, " is out of range; ",
                               field_sizes.size() > 1 ? text("field ", field) : "its field",
                               " has ids 0 to ", field_sizes[field] - 1)};
    }
    id = inside ? id + field_starts[field] : -1;
  });
  return fault;
}

}  // namespace embserve
