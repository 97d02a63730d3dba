#pragma once

#include <cstdint>

#include "tables/row_format.h"

namespace embserve {

// Quantizes `count` fp32 rows into `rows`, each with its own scale and bias. Returns the index of
// the first row that is not finite or whose range overflows fp32, or -1 if there is no such row.
int64_t quantize_rows(const float* values, int64_t count, int64_t dim, RowType type, uint8_t* rows,
                      int threads);

}  // namespace embserve
