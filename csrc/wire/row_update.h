// Parses the body of a row update request, without knowing the model.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace embserve {

struct RowUpdate {
  size_t count() const { return keys ? keys->size() : ids.size(); }

  std::vector<int64_t> ids;
  std::vector<float> values;  // Holds `width` values for each id.
  size_t width = 0;
  std::optional<std::vector<std::string>> keys = {};  // If set, they stand in place of the ids.
};

// The body is either {"ids": [...], "rows": [[...]]}, or an inference request with the inputs `ids`
// and `rows`, which may be binary. Either may have `keys` in place of `ids`. Throws a RequestError
// if the body is invalid.
RowUpdate read_row_update(std::string_view body, size_t json_bytes, int max_depth);

}  // namespace embserve
