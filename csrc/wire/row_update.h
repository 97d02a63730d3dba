// Parses the body of a row update request, without knowing the model.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace embserve {

struct RowUpdate {
  std::vector<int64_t> ids;
  std::vector<float> values;  // Holds `width` values for each id.
  size_t width = 0;
};

// The body is either {"ids": [...], "rows": [[...]]}, or an inference request with the inputs `ids`
// and `rows`, which may be binary. Throws a RequestError if the body is invalid.
RowUpdate read_row_update(std::string_view body, size_t json_bytes, int max_depth);

}  // namespace embserve
