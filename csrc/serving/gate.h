// Holds requests back before they are decoded, while an update changes what decoding reads.
//
// A request is decoded before it is queued. Pausing the queue alone would therefore let ids from
// the old weights meet the new rows, and would let a decode read a catalog while it changes.
#pragma once

#include <memory>
#include <vector>

#include "base/synchronized.h"

namespace embserve {

struct Exchange;

// Any thread may enter and leave. Only one thread at a time may shut the gate and open it again.
class Gate {
 public:
  using Waiting = std::vector<std::weak_ptr<Exchange>>;

  // Returns whether the request is inside. If it isn't, `open` returns `waiter`, unless that is
  // null.
  bool enter(const std::shared_ptr<Exchange>& waiter = nullptr) {
    return state_.with([&](State& state) {
      if (state.is_shut && waiter) state.waiting.push_back(waiter);
      state.inside += !state.is_shut;
      return !state.is_shut;
    });
  }

  void leave() {
    if (state_.with([](State& state) { return --state.inside == 0 && state.is_shut; })) {
      emptied_.notify_one();
    }
  }

  // Returns once no request is inside.
  void shut() {
    state_.with([](State& state) { state.is_shut = true; });
    state_.when(emptied_, [](const State& state) { return state.inside == 0; }, [](State&) {});
  }

  Waiting open() {
    return state_.with([](State& state) {
      state.is_shut = false;
      return std::exchange(state.waiting, {});
    });
  }

 private:
  struct State {
    Waiting waiting;
    int inside = 0;
    bool is_shut = false;
  };

  Synchronized<State> state_;
  std::condition_variable emptied_;
};

}  // namespace embserve
