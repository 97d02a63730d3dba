#include "serving/workers.h"

#include <algorithm>

#include "serving/survive.h"

namespace embserve {

void Workers::add(State& state, std::shared_ptr<Lane> lane) {
  if (!std::exchange(lane->is_offered, true)) state.offered.push_back(std::move(lane));
}

Workers::Lanes::const_iterator Workers::next_in(const State& state) const {
  return std::ranges::find_if(state.offered, [&](const auto& lane) {
    return lane->running == 0 || (lane->running < lane->most_running && state.running < cores_);
  });
}

void Workers::offer(std::shared_ptr<Lane> lane) {
  const bool can_start = state_.with([&](State& state) {
    if (lane->is_offered) return false;
    add(state, lane);
    return has_next(state);
  });
  if (can_start) changed_.notify_one();
}

void Workers::work() {
  for (;;) {
    std::shared_ptr<Lane> lane;
    int threads = 1;
    const bool has_more = state_.when(
        changed_, [&](const State& state) { return state.closed || has_next(state); },
        [&](State& state) {
          if (state.closed) return false;
          const auto next = next_in(state);
          lane = *next;
          state.offered.erase(next);
          lane->is_offered = false;
          ++lane->running;
          // Twice a fair share lets a long step use the cores that shorter ones leave.
          threads = std::clamp(2 * cores_ / ++state.running, 1, cores_);
          return has_next(state);
        });
    if (!lane) return;
    if (has_more) changed_.notify_one();
    // This thread is about to be free, so it wakes no other for the work that follows.
    std::shared_ptr<Lane> following;
    survive([&] { following = lane->step(threads); });
    state_.with([&](State& state) {
      --lane->running;
      --state.running;
      if (following) add(state, following);
    });
  }
}

void Workers::close() {
  state_.with([](State& state) { state.closed = true; });
  changed_.notify_all();
}

}  // namespace embserve
