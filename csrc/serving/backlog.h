// Bounds by time how long one version's requests wait. Any thread may call any method.
//
// Requests wait only while they outnumber the workers. During such a spell, the backlog measures
// how fast they end, and predicts from that how long a new one would wait. It keeps nothing from
// one spell to the next, so an earlier slow request can never get a later burst refused.
#pragma once

#include <list>
#include <memory>
#include <vector>

#include "base/clock.h"
#include "base/synchronized.h"

namespace embserve {

struct Exchange;

class Backlog {
  struct Entry {
    std::weak_ptr<Exchange> exchange;
    int64_t weight;
    Nanos since;  // On the backlog's own clock.
    bool is_overdue = false;
  };

 public:
  using Place = std::list<Entry>::iterator;

  Backlog(int workers, Nanos longest_wait) : workers_(workers), longest_wait_(longest_wait) {}

  // Returns whether a request that arrives now can expect to begin in time.
  bool has_room(Nanos now) const;

  Place enter(std::weak_ptr<Exchange> exchange, size_t body_bytes, Nanos now);
  void leave(Place place, bool was_answered, Nanos now);

  // Returns, once each, the requests that have been here for longer than the bound. The prediction
  // misses those of a sudden burst. A single stall, such as an update's pause, makes none overdue.
  std::vector<std::weak_ptr<Exchange>> take_overdue();

 private:
  struct State {
    std::list<Entry> entries, overdue;
    int64_t weight = 0;
    Nanos spell_began = 0;
    size_t answers = 0;     // In this spell.
    Nanos last_answer = 0;  // Or the start of the spell, if that is later.
    Nanos clock = 0;        // It moves only as requests are answered.
    // Two sums that fade together. Their ratio is the recent time for a unit of weight.
    double time = 0, answered = 0;

    size_t count() const { return entries.size() + overdue.size(); }
  };

  const size_t workers_;
  const Nanos longest_wait_;
  Synchronized<State> state_;
};

}  // namespace embserve
