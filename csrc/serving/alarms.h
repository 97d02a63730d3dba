// Calls functions at their deadlines, on one thread. Any thread may call any method.
#pragma once

#include <functional>
#include <map>

#include "base/clock.h"
#include "base/synchronized.h"
#include "serving/survive.h"

namespace embserve {

class Alarms {
 public:
  // A time on the monotonic clock, and an address that tells the alarms of one time apart.
  using Key = std::pair<Nanos, const void*>;

  void set(Key key, std::function<void()> action) {
    const bool is_sooner = state_.with([&](State& state) {
      state.actions.emplace(key, std::move(action));
      return key.first < std::exchange(state.wake_at, std::min(state.wake_at, key.first));
    });
    if (is_sooner) changed_.notify_one();
  }

  // The thread still wakes at that time, so requests that end in time cause no wake-up each.
  void cancel(Key key) {
    state_.with([&](State& state) { return state.actions.extract(key); });
  }

  // One thread must call this. It returns after `close`.
  void work() {
    for (;;) {
      std::function<void()> due;
      const bool closed = state_.at(
          changed_, [](const State& state) { return state.wake_at; },
          [&](State& state) {
            auto& actions = state.actions;
            if (!actions.empty() && actions.begin()->first.first <= monotonic_now()) {
              due = std::move(actions.extract(actions.begin()).mapped());
            }
            state.wake_at = actions.empty() ? kNever : actions.begin()->first.first;
            return state.closed;
          });
      if (closed) return;
      if (due) survive(due);
    }
  }

  void close() {
    state_.with([](State& state) {
      state.closed = true;
      state.wake_at = 0;
    });
    changed_.notify_one();
  }

 private:
  struct State {
    std::map<Key, std::function<void()>> actions;
    Nanos wake_at = kNever;
    bool closed = false;
  };

  Synchronized<State> state_;
  std::condition_variable changed_;
};

}  // namespace embserve
