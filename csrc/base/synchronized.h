#pragma once

#include <condition_variable>
#include <mutex>
#include <type_traits>
#include <utility>

#include "base/clock.h"

namespace embserve {

// A value that can be reached only while its mutex is held. A callback must not keep a pointer into
// the value, and must not lock the same object again.
template <class T>
class Synchronized {
 public:
  Synchronized() = default;
  explicit Synchronized(T value) : value_(std::move(value)) {}

  template <class Use>
  auto with(Use&& use) {
    refuse_escape<std::invoke_result_t<Use, T&>>();
    std::lock_guard lock(mutex_);
    return use(value_);
  }

  template <class Use>
  auto with(Use&& use) const {
    refuse_escape<std::invoke_result_t<Use, const T&>>();
    std::lock_guard lock(mutex_);
    return use(value_);
  }

  // Waits on `changed` until `ready(value)` is true, then calls `use(value)` under the lock.
  template <class Ready, class Use>
  auto when(std::condition_variable& changed, Ready&& ready, Use&& use) {
    refuse_escape<std::invoke_result_t<Use, T&>>();
    std::unique_lock lock(mutex_);
    changed.wait(lock, [&] { return ready(std::as_const(value_)); });
    return use(value_);
  }

  // Waits on `changed` until the monotonic clock reaches `time(value)`, then calls `use(value)`.
  template <class Time, class Use>
  auto at(std::condition_variable& changed, Time&& time, Use&& use) {
    refuse_escape<std::invoke_result_t<Use, T&>>();
    constexpr Nanos kLongestWait = 3'600'000'000'000;  // A much longer one would overflow.
    std::unique_lock lock(mutex_);
    for (Nanos left; (left = time(std::as_const(value_)) - monotonic_now()) > 0;) {
      changed.wait_for(lock, std::chrono::nanoseconds(std::min(left, kLongestWait)));
    }
    return use(value_);
  }

  T copy() const {
    return with([](const T& value) { return value; });
  }

 private:
  template <class Result>
  static constexpr void refuse_escape() {
    static_assert(!std::is_reference_v<Result> && !std::is_pointer_v<Result>,
                  "return a copy: a pointer or reference would outlive the lock");
  }

  mutable std::mutex mutex_;
  T value_{};
};

}  // namespace embserve
