#pragma once

#include <vector>

#include "base/tensor.h"

namespace embserve {

// Runs the usual last steps of an `ids` stage without torch: it picks columns of a tensor, converts
// them to integers, and does arithmetic with constants.
struct IdRecipe {
  struct Step {
    enum Operation { kAdd, kMultiply, kRemainder };
    Operation operation;
    std::vector<int64_t> constants;  // One for all columns, or one for each column.
  };

  // Throws invalid_argument if the recipe's members contradict each other.
  void check() const;

  // Returns the shape of the ids. Throws a RequestError if the source's rows are too short.
  Shape shape_for(const TensorView& source) const;

  // Writes the ids, with -1 for an id outside its field. Returns the index of the first such id and
  // a message about it, if there is one.
  std::optional<std::pair<int64_t, std::string>> apply(const TensorView& source,
                                                       int64_t* ids) const;

  std::vector<int64_t> columns;  // Indices into a flattened source row. Empty means the whole row.
  Shape row_shape;               // The shape that the picked columns have in each row.
  std::vector<Step> steps;
  // For a table with several fields: an id is checked against its field's size, then offset to it.
  std::vector<int64_t> field_starts;
  std::vector<int64_t> field_sizes;
};

}  // namespace embserve
