#pragma once

#include <deque>

#include "batch/batch.h"

namespace embserve {

// One model version's waiting requests. There is no timer: a free worker takes what is waiting.
// Any thread may call anything.
class Queue {
 public:
  Queue(Work batch_budget, Work capacity) : budget_(batch_budget), capacity_(capacity) {}

  // Returns false if the queue is full or closed; an empty queue takes a request of any size.
  // Wakes no worker, so that requests which arrive together can run together: call `wake` after.
  bool push(std::shared_ptr<Request> request, int64_t ticket);
  void wake() { changed_.notify_one(); }

  // The oldest request, or as many of its rows as the budget allows, with like requests behind it.
  // Expired and abandoned ones are dropped. Empty if nothing waits and `wait` is false, or once the
  // queue is closed and drained.
  std::vector<Piece> take(bool wait);

  void close();
  size_t depth() const;

 private:
  struct Waiting {
    std::shared_ptr<Request> request;
    int64_t ticket;
    Nanos since;
    int64_t next_row;
    Work left;
  };
  struct State {
    std::deque<Waiting> waiting;
    Work held;
    bool closed = false;
  };

  static bool unwanted(const Waiting& waiting, Nanos now);
  static void release(State& state, Waiting& waiting, Work work);
  std::vector<Piece> fill_batch(State& state) const;

  const Work budget_;
  const Work capacity_;
  Synchronized<State> state_;
  std::condition_variable changed_;
};

}  // namespace embserve
