#pragma once

#include <atomic>

#include "base/synchronized.h"
#include "telemetry/trace.h"

namespace embserve {

// One request's own record. Its guard, its request and any batch it is in share ownership, and
// write here directly. Only the guard ever touches a store, so a worker that finishes after the
// request has ended can't bring an entry back.
struct Context {
  struct Record {
    Trace trace;
    std::vector<float> scores;  // The probabilities in the reply, in its order.
    bool labelled = false;      // Its labels came with it, and were counted.
  };

  // Adds the time since `since` to a stage.
  void spent(Stage stage, Nanos since) {
    const Nanos time = monotonic_now() - since;
    record.with([&](Record& r) { r.trace.stages[stage] += time; });
  }

  const RequestId id = RequestId::next();
  const Nanos opened = monotonic_now();
  Synchronized<Record> record;
  // Once set, nobody is waiting for an answer, and what hasn't run yet is dropped.
  std::atomic<bool> abandoned{false};
};

}  // namespace embserve
