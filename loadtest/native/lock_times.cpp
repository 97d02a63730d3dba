// Preloaded into a process, this adds up how long each mutex is held. The totals are in the file
// that LOCK_TIMES names, which the benchmark sizes and reads: for each slot, a mutex's address, its
// nanoseconds and its count. The GIL is no mutex, so the benchmark measures Python's share itself.
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "base/clock.h"

namespace {

using embserve::monotonic_now;
using embserve::Nanos;

struct Slot {
  std::atomic<uintptr_t> mutex;
  std::atomic<Nanos> time;
  std::atomic<int64_t> count;
};

constexpr size_t kSlots = 1 << 20;
// A longer hold means that the thread was preempted, which it wouldn't be with a core of its own.
constexpr Nanos kLongestHold = 50'000;
constexpr int kMostNested = 16;

Slot* const slots = [] {
  const int file = open(getenv("LOCK_TIMES"), O_RDWR);
  unsetenv("LD_PRELOAD");  // The HTTP workers share no lock.
  return static_cast<Slot*>(
      mmap(nullptr, kSlots * sizeof(Slot), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
}();

thread_local struct {
  const void* mutex;
  Nanos since;
} held[kMostNested];
thread_local int depth = 0;

int taken(const void* mutex, int result) {
  if (depth < kMostNested) held[depth++] = {mutex, monotonic_now()};
  return result;
}

void released(const void* mutex) {
  if (depth == 0 || held[depth - 1].mutex != mutex) return void(depth = 0);
  const Nanos time = monotonic_now() - held[--depth].since;
  if (!slots || time > kLongestHold) return;
  const auto address = reinterpret_cast<uintptr_t>(mutex);
  Slot& slot = slots[address * 0x9e3779b97f4a7c15 >> 44];
  slot.mutex = address;
  slot.time += time;
  ++slot.count;
}

}  // namespace

#define REAL(name) \
  static const auto real = reinterpret_cast<decltype(&name)>(dlsym(RTLD_NEXT, #name))

#pragma GCC visibility push(default)
extern "C" {

int pthread_mutex_lock(pthread_mutex_t* mutex) noexcept {
  REAL(pthread_mutex_lock);
  return taken(mutex, real(mutex));
}

int pthread_mutex_unlock(pthread_mutex_t* mutex) noexcept {
  REAL(pthread_mutex_unlock);
  released(mutex);
  return real(mutex);
}

int pthread_cond_wait(pthread_cond_t* condition, pthread_mutex_t* mutex) {
  REAL(pthread_cond_wait);
  released(mutex);
  return taken(mutex, real(condition, mutex));
}
}
#pragma GCC visibility pop
