#pragma once

#include <atomic>

#include "base/synchronized.h"
#include "telemetry/trace.h"

namespace embserve {

// The record of one request that is under way. The ContextGuard, the request and its batches share
// ownership and write here directly. Only the guard adds to the Stores, so a worker that finishes
// after the request has ended can't bring its entry back.
struct Context {
  struct Record {
    Trace trace;
    std::vector<float> scores;  // The probabilities in the reply, in its order.
    bool labelled = false;      // Whether the request came with labels, which were counted.
  };

  // Adds the time since `since` to a stage.
  void spent(Stage stage, Nanos since) {
    const Nanos time = monotonic_now() - since;
    record.with([&](Record& r) { r.trace.stages[stage] += time; });
  }

  // Counts the time up to `now` as receiving the body, and as waiting for a thread to decode it.
  void begin_decoding(Nanos now) {
    const Nanos received = arrived ? arrived : now;
    record.with([&](Record& r) {
      r.trace.stages[kReceive] = received - opened;
      r.trace.stages[kQueue] += now - received;
    });
  }

  // Adds the trace of a call that has run on this request's behalf. Returns its batches' time.
  Nanos take_over(Context& part) {
    const Trace trace = part.record.with([](Record& r) { return std::exchange(r.trace, {}); });
    record.with([&](Record& r) { r.trace.add(trace); });
    return trace.stages[kMerge] + trace.stages[kLookup] + trace.stages[kDense];
  }

  // Set for a call that runs on a recommendation's behalf, whose worker counts the time itself.
  bool is_part = false;
  const RequestId id = RequestId::next();
  const Nanos opened = monotonic_now();
  Nanos arrived = 0;  // When the body was whole, if that is known.
  Synchronized<Record> record;
  // Set when a worker has taken the request, or its first rows, from a queue.
  std::atomic<bool> has_begun{false};
  // Set when nobody waits for the answer any longer. Work that hasn't started is then dropped.
  std::atomic<bool> abandoned{false};
};

}  // namespace embserve
