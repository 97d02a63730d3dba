#pragma once

#include <cstdint>

#include "tables/row_format.h"

namespace embserve {

// Writes `count` rows of a quantized type, each spread over its own range. Returns the index of the
// first row that is not finite, or whose range overflows fp32, and -1 if there is none.
int64_t quantize_rows(const float* values, int64_t count, int64_t dim, RowType type, uint8_t* rows,
                      int threads);

}  // namespace embserve
