#pragma once

#include <functional>

namespace embserve {

// Runs `task(0)` to `task(count - 1)` on the caller and up to `threads - 1` helpers from a
// process-wide pool, and returns when all have ended. Any number of threads may call at once. The
// caller works too, so a busy pool slows a call but never blocks it. Rethrows a task's exception.
void parallel_for(int count, int threads, const std::function<void(int)>& task);

}  // namespace embserve
