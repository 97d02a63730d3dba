#pragma once

#include <vector>

#include "base/tensor.h"

namespace embserve {

// The usual end of an `ids` stage, run natively: pick some columns of a tensor, make them integers,
// and do arithmetic with constants. Each list of constants has one for all, or one for each column.
struct IdRecipe {
  struct Step {
    enum Operation { kAdd, kMultiply, kRemainder };
    Operation operation;
    std::vector<int64_t> constants;
  };

  // Throws invalid_argument if its parts don't fit together.
  void check() const;

  // Throws a RequestError if the source's rows are too short.
  Shape shape_for(const TensorView& source) const;

  // An id outside its field becomes -1. Returns where the first such was, and what is wrong.
  std::optional<std::pair<int64_t, std::string>> apply(const TensorView& source,
                                                       int64_t* ids) const;

  std::vector<int64_t>
      columns;      // Of the source's flattened rows. Empty to take the source as it is.
  Shape row_shape;  // Of the picked columns.
  std::vector<Step> steps;
  // Where one table holds several fields, each id is checked against its own and then moved to it.
  std::vector<int64_t> field_starts;
  std::vector<int64_t> field_sizes;
};

}  // namespace embserve
