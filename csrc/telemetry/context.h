#pragma once

#include <atomic>

#include "base/hash.h"
#include "base/synchronized.h"
#include "telemetry/model_stats.h"
#include "telemetry/trace.h"

namespace embserve {

class LogEntry;

// A label and a weight for each row of a reply.
struct Labels {
  std::vector<float> values, weights;
  Nanos counted_at = 0;  // When live quality first counted the reply, on the monotonic clock.
};

// What feedback needs to know of a reply. Each list is in the reply's order, or is empty.
struct Shown {
  static uint64_t digest(std::string_view key) { return xxh64(key, 0) | 1; }

  int64_t rows = 0;
  std::vector<float> scores;    // The click probabilities.
  std::vector<uint64_t> items;  // The digest of each row's key, or 0 if the row has none.
  std::shared_ptr<const Labels> labels;
};

// The record of one request that is under way. The ContextGuard, the request and its batches share
// ownership and write here directly. Only the guard adds to the Stores, so a worker that finishes
// after the request has ended can't bring its entry back.
struct Context {
  struct Record {
    Trace trace;
    std::shared_ptr<ModelStats> model;  // The version that the request counts for.
    Shown shown;
    bool labelled = false;  // Whether the labels that came with the request were counted.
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
  // Set for a caller's request, but not for the checks and the parts that a server runs itself.
  bool is_served = false;
  // Null unless the request is to be logged. Only the thread that has the request may use it.
  std::shared_ptr<LogEntry> log_entry;
  const RequestId id = RequestId::next();
  const Nanos opened = monotonic_now();
  const Nanos started = wall_now();
  Nanos arrived = 0;  // When the body was whole, if that is known.
  Synchronized<Record> record;
  // Set when a worker has taken the request, or its first rows, from a queue.
  std::atomic<bool> has_begun{false};
  // Set when nobody waits for the answer any longer. Work that hasn't started is then dropped.
  std::atomic<bool> abandoned{false};
};

}  // namespace embserve
