// Everything that a server keeps by request id: the contexts of open requests, the traces of
// finished requests, and the predictions that wait for feedback. Any thread may use the Stores.
#pragma once

#include "telemetry/context.h"
#include "telemetry/expiring_ring.h"
#include "telemetry/model_stats.h"

namespace embserve {

struct StoreSettings {
  size_t traces;
  Nanos trace_age;
  Nanos slow;  // Traces of failed requests, and of requests this slow, also go in a second ring.
  size_t prediction_bytes;
  Nanos prediction_age;
  bool access_log;
};

class Stores : public std::enable_shared_from_this<Stores> {
 public:
  explicit Stores(const StoreSettings& settings);

  size_t open_contexts() const;
  size_t prediction_bytes();

  // These two return JSON. The trace of an open request shows its progress so far.
  std::optional<std::string> trace(RequestId id);
  std::string recent_slow_and_failed_traces(size_t limit);

  struct Prediction {
    std::shared_ptr<const ModelStats> model;  // The version that answered.
    Shown shown;                              // Its labels are those that have been counted.
  };

  // Returns a copy of the prediction. If there is none, throws a kNotFound error that says why.
  Prediction prediction(std::string_view request_id);
  void set_labels(RequestId id, Labels labels);
  // Returns whether this server knows that the request never got a reply with rows.
  bool was_never_shown(RequestId id);

 private:
  friend class ContextGuard;

  using TraceRing = ExpiringRing<std::shared_ptr<const Trace>>;
  struct Traces {
    TraceRing recent;
    TraceRing notable;
  };

  std::shared_ptr<const Trace> find_trace(RequestId id);
  std::string why_no_prediction(std::optional<RequestId> id);

  const StoreSettings settings_;
  Synchronized<std::unordered_map<RequestId, std::shared_ptr<Context>, RequestId::Hash>> open_;
  Synchronized<Traces> traces_;
  Synchronized<ExpiringRing<Prediction>> predictions_;
};

// Nothing but this guard adds to the Stores. Its constructor opens a request's context. Closing or
// destroying the guard removes the context, and moves its record into the model's totals and the
// rings of traces and predictions. A guard is not thread-safe.
class ContextGuard {
 public:
  ContextGuard(std::shared_ptr<Stores> stores, std::shared_ptr<ModelStats> model,
               std::string_view traceparent);
  ContextGuard(const ContextGuard&) = delete;
  ~ContextGuard() { close_unanswered(); }

  // Makes the request count for another version. Unlike the other methods, any thread may call it.
  void count_for(std::shared_ptr<ModelStats> model) const;

  // Records the outcome under the transport's own `status`. `cause` is the name of the error's
  // kind, or is empty for a request that was answered. Only the first call counts, and it
  // returns the version that the request has counted for.
  std::shared_ptr<const ModelStats> close(int status, std::string_view cause);
  // Closes a request whose transport failed before it could report an outcome.
  void close_unanswered() { close(500, "internal"); }

  const std::shared_ptr<Context>& context() const { return context_; }

 private:
  std::shared_ptr<Stores> stores_;  // Null once closed.
  const std::shared_ptr<Context> context_;
};

}  // namespace embserve
