#pragma once

#include <deque>

#include "batch/batch.h"

namespace embserve {

// One model version's waiting requests. There is no timer: a free worker takes what is waiting.
// Any thread may call anything.
//
// It is also the tables' lock. A request holds a read lease from when its first piece is taken
// until its last is done, at no cost beyond the queue's own mutex, and `pause` takes the write
// side.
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
  // The same without waiting, but only if no batch is running and all that waits is within `most`.
  // It wakes a worker for whatever it leaves.
  std::vector<Piece> take_if_within(Work most);
  // Once for each batch that was taken, when it no longer reads the tables.
  void done();

  // Lets no further request begin, and returns once all that have begun are done. One thread at a
  // time may pause, and must then resume.
  void pause();
  void resume();

  void close();
  size_t depth() const;
  // How long the oldest request that is still wanted has waited to begin.
  Nanos longest_wait() const;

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
    int running = 0;  // Batches that are taken and not done.
    bool paused = false;
    bool closed = false;

    // Only the oldest request is ever split.
    bool has_split_request() const { return !waiting.empty() && waiting.front().next_row > 0; }
    bool has_work() const { return paused ? has_split_request() : !waiting.empty(); }
    bool drained() const { return closed && waiting.empty(); }
  };

  static bool unwanted(const Waiting& waiting, Nanos now);
  static void release(State& state, Waiting& waiting, Work work);
  std::vector<Piece> fill_batch(State& state) const;
  void tell_writer(const State& state);

  const Work budget_;
  const Work capacity_;
  Synchronized<State> state_;
  std::condition_variable changed_;
  std::condition_variable lease_ended_;
};

}  // namespace embserve
