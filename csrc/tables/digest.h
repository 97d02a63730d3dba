#pragma once

#include <cstdint>

namespace embserve {

// Writes a 64-bit hash of each row's bytes, by which a trainer finds the rows that have changed.
void digest_rows(const char* rows, int64_t count, int64_t row_bytes, uint64_t* digests,
                 int threads);

}  // namespace embserve
