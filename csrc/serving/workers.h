// The threads that decode and run the requests of all models. Any thread may call any method.
#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "base/synchronized.h"

namespace embserve {

// One kind of work of one version, such as its batches.
struct Lane {
  // Does one piece of work, and may use `threads` threads for it. If more work is waiting, it
  // offers the lane again before it starts. It returns the lane that it has made work for, if any.
  using Step = std::function<std::shared_ptr<Lane>(int threads)>;

  const Step step;
  const int most_running;
  // Only the workers use these two, under their lock.
  int running = 0;
  bool is_offered = false;
};

// Lanes take turns, and as many steps run at once as there are cores. A lane with no step running
// may start one beyond that, on a spare thread, so a slow or stuck model doesn't hold up the
// others.
class Workers {
 public:
  static constexpr int kSpareThreads = 3;

  explicit Workers(int cores) : cores_(cores) {}

  // This many threads must call `work`, which returns after `close`.
  int thread_count() const { return cores_ + kSpareThreads; }
  void work();
  void close();

  // Says that the lane has work.
  void offer(std::shared_ptr<Lane> lane);

 private:
  using Lanes = std::deque<std::shared_ptr<Lane>>;
  struct State {
    Lanes offered;
    int running = 0;
    bool closed = false;
  };

  static void add(State& state, std::shared_ptr<Lane> lane);
  Lanes::const_iterator next_in(const State& state) const;
  bool has_next(const State& state) const { return next_in(state) != state.offered.end(); }

  const int cores_;
  Synchronized<State> state_;
  std::condition_variable changed_;
};

}  // namespace embserve
