#pragma once

#include <functional>

namespace embserve {

// Runs `task(0)` to `task(count - 1)` on the calling thread and up to `threads - 1` threads from a
// process-wide pool, waits for all tasks, and rethrows a task's exception. Any number of threads
// may call it at once. The caller runs tasks too, so a busy pool can slow a call but not block it.
void parallel_for(int count, int threads, const std::function<void(int)>& task);

}  // namespace embserve
