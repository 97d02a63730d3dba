#include "tables/digest.h"

#include <algorithm>

#include "base/hash.h"
#include "base/thread_pool.h"

namespace embserve {

void digest_rows(const char* rows, int64_t count, int64_t row_bytes, uint64_t* digests,
                 int threads) {
  constexpr int64_t kBytesPerTask = 1 << 20;
  const int64_t per_task = ceil_div(kBytesPerTask, row_bytes);
  parallel_for(static_cast<int>(ceil_div(count, per_task)), threads, [&](int task) {
    for (int64_t i = task * per_task; i < std::min(count, (task + 1) * per_task); ++i) {
      digests[i] = xxh64(std::string_view(rows + i * row_bytes, row_bytes), 0);
    }
  });
}

}  // namespace embserve
