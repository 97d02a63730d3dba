// The body of a request that replaces rows of a table, read without reference to any model.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace embserve {

struct RowUpdate {
  std::vector<int64_t> ids;
  std::vector<float> values;  // `width` for each id.
  size_t width = 0;
};

// The body is {"ids": [...], "rows": [[...]]}, or an inference request's with the inputs `ids` and
// `rows`, either of which may be binary. Every fault is a RequestError.
RowUpdate read_row_update(std::string_view body, size_t json_bytes, int max_depth);

}  // namespace embserve
