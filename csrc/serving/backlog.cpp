#include "serving/backlog.h"

#include <cmath>

namespace embserve {
namespace {

// Before decoding, a body's size is all that is known of its cost. Any request costs about as much
// as this many bytes do.
constexpr int64_t kWeightOfARequest = 8 << 10;

// Workers that begin together end together, so their first answers make them look like one worker.
constexpr size_t kLeastRounds = 3;

// These are shares of the bound.
constexpr double kAim = 0.7;  // The rest is room for errors and for the request's own run.
constexpr double kLeastEvidence = 0.025;  // A shorter spell says too little.
constexpr double kMemory = 0.25;          // How long the measured speed takes to fade.
constexpr double kLongestStep = 0.25;     // The most that one stall counts for.

}  // namespace

bool Backlog::has_room(Nanos now) const {
  return state_.with([&](const State& state) {
    if (state.count() <= workers_ || now - state.spell_began < kLeastEvidence * longest_wait_) {
      return true;
    }
    const bool can_predict = state.answers >= kLeastRounds * workers_;
    const double predicted = can_predict ? state.weight * state.time / state.answered : 0;
    return std::max<double>(predicted, now - state.last_answer) < kAim * longest_wait_;
  });
}

Backlog::Place Backlog::enter(std::weak_ptr<Exchange> exchange, size_t body_bytes, Nanos now) {
  std::list<Entry> own{{std::move(exchange), kWeightOfARequest + int64_t(body_bytes), 0}};
  const Place place = own.begin();
  state_.with([&](State& state) {
    if (state.count() == workers_) {
      state.spell_began = state.last_answer = now;
      state.time = state.answered = state.answers = 0;
    }
    place->since = state.clock;
    state.weight += place->weight;
    state.entries.splice(state.entries.end(), own);
  });
  return place;
}

void Backlog::leave(Place place, bool was_answered, Nanos now) {
  std::list<Entry> own;  // The entry is freed outside the lock.
  state_.with([&](State& state) {
    if (was_answered && state.count() > workers_) {
      const double step = std::clamp<double>(now - state.last_answer, 0, longest_wait_);
      const double kept = std::exp(-step / (kMemory * longest_wait_));
      state.time = state.time * kept + step;
      state.answered = state.answered * kept + place->weight;
      ++state.answers;
      state.clock += std::min(step, kLongestStep * longest_wait_);
      state.last_answer = std::max(state.last_answer, now);
    }
    state.weight -= place->weight;
    own.splice(own.end(), place->is_overdue ? state.overdue : state.entries, place);
  });
}

std::vector<std::weak_ptr<Exchange>> Backlog::take_overdue() {
  return state_.with([&](State& state) {
    std::vector<std::weak_ptr<Exchange>> found;
    while (!state.entries.empty() && state.clock - state.entries.front().since > longest_wait_) {
      state.entries.front().is_overdue = true;
      found.push_back(state.entries.front().exchange);
      state.overdue.splice(state.overdue.end(), state.entries, state.entries.begin());
    }
    return found;
  });
}

}  // namespace embserve
