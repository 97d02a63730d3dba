#pragma once

#include <deque>

#include "batch/batch.h"

namespace embserve {

// Holds one model version's waiting requests. There is no timer: a free worker takes whatever is
// waiting. Any thread may call any method.
//
// The queue is also the tables' read-write lock. A request holds a read lease from when its first
// piece is taken until its last piece is done. `pause` takes the write side.
class Queue {
 public:
  // `repeats_shared` says that the batches' runner copies a shared row for each row, as a GPU does.
  Queue(Work batch_budget, Work capacity, bool repeats_shared = false)
      : budget_(batch_budget), capacity_(capacity), repeats_shared_(repeats_shared) {}

  // Returns false if the queue is full or closed; an empty queue takes a request of any size.
  // Wakes no worker, so that requests which arrive together can run together: call `wake` after.
  bool push(std::shared_ptr<Request> request, int64_t ticket);
  void wake() { changed_.notify_one(); }

  // Takes the oldest request, or as many of its rows as the budget allows, and later requests that
  // can merge with it. Drops expired and abandoned requests. Returns no pieces if nothing can run
  // and `wait` is false, or once the queue is closed and drained.
  std::vector<Piece> take(bool wait);
  // Acts as `take(false)`, but only if no batch is running and all waiting work fits in `most`.
  // Wakes a worker for any requests that are left in the queue.
  std::vector<Piece> take_if_within(Work most);
  // Call this once for each batch that was taken, when the batch no longer reads the tables.
  void done();

  // Lets no further request begin, and returns once the requests that have begun are done. Only one
  // thread may pause at a time, and that thread must then call `resume`.
  void pause();
  void resume();

  void close();
  size_t depth() const;
  // Returns how long the oldest request has waited to begin, ignoring expired and abandoned ones.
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
    int running = 0;  // The number of batches that were taken and are not done.
    bool paused = false;
    bool closed = false;

    // Only the oldest request is ever split.
    bool has_split_request() const { return !waiting.empty() && waiting.front().next_row > 0; }
    bool has_work() const { return paused ? has_split_request() : !waiting.empty(); }
    bool drained() const { return closed && waiting.empty(); }
  };

  static bool unwanted(const Waiting& waiting, Nanos now);
  static void release(State& state, Waiting& waiting, Work work);
  Work room_for(const Request& first) const;
  bool can_join(const Piece& first, const Request& request) const;
  std::vector<Piece> fill_batch(State& state) const;
  void tell_writer(const State& state);

  const Work budget_;
  const Work capacity_;
  const bool repeats_shared_;
  Synchronized<State> state_;
  std::condition_variable changed_;
  std::condition_variable lease_ended_;
};

}  // namespace embserve
