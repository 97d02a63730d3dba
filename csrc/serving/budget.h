// Limits the memory of bodies, outputs and unsent replies. Any thread may use a budget.
#pragma once

#include <map>
#include <memory>

#include "base/error.h"
#include "base/synchronized.h"

namespace embserve {

// Counts bytes by owner. An owner is a model's name, or "" for all routes other than inference.
//
// Each owner may hold half of the budget, so that no owner starves the others. A single request
// that exceeds half is admitted only while other requests hold at most an eighth of the budget.
class Budget {
 public:
  explicit Budget(int64_t most_bytes) : most_(most_bytes), share_(most_bytes / 2) {}

  int64_t total() const {
    return state_.with([](const State& state) { return state.total; });
  }

 private:
  friend class Reservation;

  struct State {
    std::map<std::string, int64_t, std::less<>> held;
    int64_t total = 0;
    int64_t within_shares = 0;  // One owner's oversized request doesn't count against the others.
  };

  void add(State& state, int64_t& held, int64_t size) const {
    state.within_shares += std::min(held + size, share_) - std::min(held, share_);
    state.total += size;
    held += size;
  }

  const int64_t most_, share_;
  Synchronized<State> state_;
};

// The bytes that one request holds, until it is destroyed. One thread uses it at a time.
class Reservation {
 public:
  Reservation(std::shared_ptr<Budget> budget, std::string_view owner)
      : budget_(std::move(budget)), owner_(owner) {}
  Reservation(const Reservation&) = delete;
  ~Reservation() { release(); }

  void release() { charge(-bytes_); }

  // Takes `size` more bytes, or throws that the server is overloaded.
  void grow(int64_t size) {
    if (size <= 0) return;
    Budget& budget = *budget_;
    const bool fits = budget.state_.with([&](Budget::State& state) {
      int64_t& held = state.held[owner_];
      const bool fits =
          (held + size <= budget.share_ && state.within_shares + size <= budget.most_) ||
          state.total - bytes_ <= budget.most_ / 8;
      if (fits) budget.add(state, held, size);
      return fits;
    });
    if (!fits) throw overloaded("the server holds too many bytes of requests and replies");
    bytes_ += size;
  }

  // Counts bytes that are in memory already, and so can't be refused. A negative size frees bytes.
  void charge(int64_t size) {
    if (size == 0) return;
    budget_->state_.with([&](auto& state) { budget_->add(state, state.held[owner_], size); });
    bytes_ += size;
  }

 private:
  const std::shared_ptr<Budget> budget_;
  const std::string owner_;
  int64_t bytes_ = 0;
};

}  // namespace embserve
