// The queue of one version's recommendations. Any thread may call any method.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "base/bits.h"
#include "base/synchronized.h"

namespace embserve {

struct Exchange;

struct QueuedJob {
  std::weak_ptr<Exchange> exchange;
  std::shared_ptr<void> job;  // What `Helper::decode_question` has made.
};

// `done`, `pause` and `resume` mean what they do in `batch/queue.h`.
class JobQueue {
 public:
  void push(QueuedJob job) {
    state_.with([&](State& state) { state.waiting.push_back(std::move(job)); });
  }

  // Takes one worker's share of the waiting jobs, but at most `most`.
  std::vector<QueuedJob> take(int workers, size_t most) {
    return state_.with([&](State& state) {
      const size_t free_workers = std::max(1, workers - state.running);
      const size_t share = state.paused ? 0 : ceil_div(state.waiting.size(), free_workers);
      const auto first = state.waiting.begin(), last = first + std::min(share, most);
      std::vector<QueuedJob> taken(std::make_move_iterator(first), std::make_move_iterator(last));
      state.waiting.erase(first, last);
      state.running += !taken.empty();
      return taken;
    });
  }

  void done() {
    if (state_.with([](State& state) { return --state.running == 0 && state.paused; })) {
      ended_.notify_one();
    }
  }

  void pause() {
    state_.with([](State& state) { state.paused = true; });
    state_.when(ended_, [](const State& state) { return state.running == 0; }, [](State&) {});
  }

  void resume() {
    state_.with([](State& state) { state.paused = false; });
  }

  bool has_work() const {
    return state_.with([](const State& state) { return !state.paused && !state.waiting.empty(); });
  }

  size_t depth() const {
    return state_.with([](const State& state) { return state.waiting.size(); });
  }

 private:
  struct State {
    std::deque<QueuedJob> waiting;
    int running = 0;
    bool paused = false;
  };

  Synchronized<State> state_;
  std::condition_variable ended_;
};

}  // namespace embserve
