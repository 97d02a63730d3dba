#include "batch/queue.h"

namespace embserve {
namespace {

// The most requests that a worker skips while it fills a batch. This bounds its time in the lock.
constexpr size_t kMostPassedOver = 64;

bool fits(Work work, Work room) { return work.rows <= room.rows && work.ids <= room.ids; }
Work minus(Work a, Work b) { return {a.rows - b.rows, a.ids - b.ids}; }

// Returns the end of the longest piece from `begin` that fits in `room`. It has at least one row.
int64_t end_of_piece(const Request& request, int64_t begin, Work room) {
  int64_t low = begin + 1, high = std::min(request.rows, begin + room.rows);
  while (low < high) {
    const int64_t middle = high - (high - low) / 2;
    fits(request.work(begin, middle), room) ? low = middle : high = middle - 1;
  }
  return low;
}

}  // namespace

bool Queue::unwanted(const Waiting& waiting, Nanos now) {
  return waiting.request->context->abandoned || now >= waiting.request->deadline;
}

void Queue::release(State& state, Waiting& waiting, Work work) {
  state.held = minus(state.held, work);
  waiting.left = minus(waiting.left, work);
}

void Queue::tell_writer(const State& state) {
  if (state.paused) lease_ended_.notify_one();
}

bool Queue::push(std::shared_ptr<Request> request, int64_t ticket) {
  if (request->rows == 0) throw std::invalid_argument("a request with no rows has nothing to run");
  const Work work = request->work(0, request->rows);
  const Nanos now = monotonic_now();
  return state_.with([&](State& state) {
    const auto full = [&] {
      return !state.waiting.empty() && !fits(work, minus(capacity_, state.held));
    };
    while (full() && unwanted(state.waiting.front(), now)) {
      release(state, state.waiting.front(), state.waiting.front().left);
      state.waiting.pop_front();
      tell_writer(state);
    }
    if (full()) return false;
    state.waiting.push_back({std::move(request), ticket, now, 0, work});
    state.held = {state.held.rows + work.rows, state.held.ids + work.ids};
    return true;
  });
}

Work Queue::room_for(const Request& first) const {
  const int64_t copied = repeats_shared_ ? first.shared_sequence_ids() : 0;
  return {copied ? std::clamp<int64_t>(budget_.ids / copied, 1, budget_.rows) : budget_.rows,
          budget_.ids};
}

bool Queue::can_join(const Piece& first, const Request& request) const {
  if (!request.merges_with(*first.request)) return false;
  if (!request.has_shared_rows()) return true;
  // A request that runs in pieces keeps its shared work to itself. In a merged batch, each row has
  // unused room for the shared sequences, so long ones run alone.
  return !repeats_shared_ && first.end - first.begin == first.request->rows &&
         request.shared_sequence_ids() <= budget_.ids / budget_.rows;
}

std::vector<Piece> Queue::fill_batch(State& state) const {
  const Nanos now = monotonic_now();
  std::vector<Piece> pieces;
  Work room = budget_;
  for (size_t at = 0; at < std::min(state.waiting.size(), kMostPassedOver) && room.rows > 0;) {
    Waiting& next = state.waiting[at];
    const Request& request = *next.request;
    if (state.paused && next.next_row == 0) break;
    if (unwanted(next, now)) {
      release(state, next, next.left);
    } else if (pieces.empty() || (fits(next.left, room) && can_join(pieces[0], request))) {
      if (pieces.empty()) room = room_for(request);
      const bool whole = fits(next.left, room);
      const int64_t end = whole ? request.rows : end_of_piece(request, next.next_row, room);
      const Work taken = whole ? next.left : request.work(next.next_row, end);
      if (next.next_row == 0) {
        request.context->spent(kQueue, next.since);
        request.context->has_begun = true;
      }
      pieces.push_back({next.request, next.ticket, std::exchange(next.next_row, end), end});
      release(state, next, taken);
      room = minus(room, taken);
    }
    if (next.left.rows == 0) {
      state.waiting.erase(state.waiting.begin() + at);
    } else {
      ++at;
    }
  }
  state.running += !pieces.empty();
  return pieces;
}

std::vector<Piece> Queue::take() {
  return state_.with([&](State& state) {
    std::vector<Piece> pieces = fill_batch(state);
    tell_writer(state);
    return pieces;
  });
}

std::vector<Piece> Queue::take_if_within(Work most) {
  return state_.with([&](State& state) {
    const bool may_take = state.running == 0 && !state.paused && fits(state.held, most);
    return may_take ? fill_batch(state) : std::vector<Piece>();
  });
}

void Queue::done() {
  state_.with([&](State& state) {
    --state.running;
    tell_writer(state);
  });
}

void Queue::pause() {
  state_.with([](State& state) { state.paused = true; });
  state_.when(
      lease_ended_,
      [](const State& state) { return state.running == 0 && !state.has_split_request(); },
      [](State&) {});
}

void Queue::resume() {
  state_.with([](State& state) { state.paused = false; });
}

bool Queue::has_work() const {
  return state_.with([](const State& state) { return state.has_work(); });
}

size_t Queue::depth() const {
  return state_.with([](const State& state) { return state.waiting.size(); });
}

}  // namespace embserve
