#pragma once

#include <algorithm>
#include <deque>
#include <unordered_map>

#include "telemetry/trace.h"

namespace embserve {

// Keeps the newest values by request id, up to a total cost and a maximum age. Not thread-safe.
template <class Value>
class ExpiringRing {
 public:
  ExpiringRing(size_t budget, Nanos max_age) : budget_(budget), max_age_(max_age) {}

  void add(RequestId id, Value value, size_t cost, Nanos now) {
    if (cost > budget_) {
      crowded_until_ = now;
      return;
    }
    expire(now);
    values_.emplace(id, Held{std::move(value), cost});
    order_.push_back({id, now});
    spent_ += cost;
    make_room();
  }

  // The ring must hold the id. It may then evict any value, that one too.
  void set_cost(RequestId id, size_t cost) {
    spent_ += cost - std::exchange(values_.at(id).cost, cost);
    make_room();
  }

  // Returns null if the id was never added, has expired or was evicted.
  Value* find(RequestId id, Nanos now) {
    expire(now);
    const auto found = values_.find(id);
    return found == values_.end() ? nullptr : &found->second.value;
  }

  template <class Use>
  void for_each(Nanos now, Use&& use) {
    expire(now);
    for (const Entry& entry : order_) use(values_.at(entry.id).value);
  }

  size_t spent(Nanos now) {
    expire(now);
    return spent_;
  }

  // Returns a time such that no value added after it has been evicted for lack of room.
  Nanos crowded_until() const { return crowded_until_; }

 private:
  struct Entry {
    RequestId id;
    Nanos added;
  };

  struct Held {
    Value value;
    size_t cost;
  };

  void make_room() {
    while (spent_ > budget_) {
      crowded_until_ = std::max(crowded_until_, order_.front().added);
      drop_oldest();
    }
  }

  void expire(Nanos now) {
    while (!order_.empty() && now - order_.front().added > max_age_) drop_oldest();
  }

  void drop_oldest() {
    spent_ -= values_.extract(order_.front().id).mapped().cost;
    order_.pop_front();
  }

  size_t budget_;
  Nanos max_age_;
  size_t spent_ = 0;
  Nanos crowded_until_ = -1;
  std::deque<Entry> order_;
  std::unordered_map<RequestId, Held, RequestId::Hash> values_;
};

}  // namespace embserve
