#pragma once

#include <deque>

#include "batch/batch.h"

namespace embserve {

// Holds one model version's waiting requests. There is no timer: a free worker takes whatever is
// waiting. Any thread may call any method.
//
// The queue is also the tables' read-write lock. A request holds a read lease from when its first
// piece is taken until its last piece is done. `pause` takes the write side.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  // `repeats_shared` says that the batches' runner copies a shared row for each row, as a GPU does.
  Queue(Work batch_budget, Work capacity, bool repeats_shared = false)
      : budget_(batch_budget), capacity_(capacity), repeats_shared_(repeats_shared) {}

  // Returns false if the queue is full. An empty queue takes a request of any size.
  bool push(std::shared_ptr<Request> request, int64_t ticket);

  // Takes the oldest request, or as many of its rows as the budget allows, and later requests that
  // can merge with it. Drops expired and abandoned requests. Returns no pieces if nothing can run.
  std::vector<Piece> take();
  // Acts as `take`, but only if no batch is running and all waiting work fits in `most`.
  std::vector<Piece> take_if_within(Work most);
  // Call this once for each batch that was taken, when the batch no longer reads the tables.
  void done();

  // Lets no further request begin, and returns once the requests that have begun are done. Only one
  // thread may pause at a time, and that thread must then call `resume`.
  void pause();
  void resume();

  bool has_work() const;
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
    int running = 0;  // The number of batches that were taken and are not done.
    bool paused = false;

    // Only the oldest request is ever split.
    bool has_split_request() const { return !waiting.empty() && waiting.front().next_row > 0; }
    bool has_work() const { return paused ? has_split_request() : !waiting.empty(); }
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
  std::condition_variable lease_ended_;
};

}  // namespace embserve
