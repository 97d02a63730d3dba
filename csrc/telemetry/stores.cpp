#include "telemetry/stores.h"

#include "base/error.h"
#include "telemetry/log.h"

namespace embserve {
namespace {

// The bytes that the ring's bookkeeping and the allocator take for each prediction.
constexpr size_t kPredictionOverhead = 208, kLabelsOverhead = 96;

size_t cost_of(const Shown& shown) {
  const size_t labels = shown.labels ? kLabelsOverhead + 2 * shown.rows * sizeof(float) : 0;
  return kPredictionOverhead + shown.scores.capacity() * sizeof(float) +
         shown.items.capacity() * sizeof(uint64_t) + labels;
}

void log_access(const Trace& trace, log::Level level) {
  const std::array<char, 32> id = trace.id.hex();
  std::array<log::Field, 9> fields{{{"request_id", std::string_view(id.data(), id.size())},
                                    {"model", trace.model},
                                    {"version", trace.version},
                                    {"status", int64_t{trace.status}},
                                    {"rows", trace.rows},
                                    {"duration_us", trace.stages[kTotal] / 1000}}};
  size_t count = 6;
  if (!trace.cause.empty()) fields[count++] = {"cause", trace.cause};
  if (!trace.caller_id.empty()) fields[count++] = {"id", trace.caller_id};
  if (!trace.traceparent.empty()) fields[count++] = {"traceparent", trace.traceparent};
  log::write(level, "embserve.access", "inference", std::span(fields.data(), count));
}

}  // namespace

Stores::Stores(const StoreSettings& settings)
    : settings_(settings),
      traces_({TraceRing(settings.traces, settings.trace_age),
               TraceRing(settings.traces / 8, settings.trace_age)}),
      predictions_({settings.prediction_bytes, settings.prediction_age}) {}

size_t Stores::open_contexts() const {
  return open_.with([](const auto& open) { return open.size(); });
}

size_t Stores::prediction_bytes() {
  return predictions_.with([](auto& ring) { return ring.spent(monotonic_now()); });
}

std::shared_ptr<const Trace> Stores::find_trace(RequestId id) {
  std::shared_ptr<const Trace> found = traces_.with([&](Traces& traces) {
    const auto* kept = traces.recent.find(id, monotonic_now());
    if (!kept) kept = traces.notable.find(id, monotonic_now());
    return kept ? *kept : nullptr;
  });
  if (found) return found;
  const std::shared_ptr<Context> context = open_.with([&](auto& open) {
    const auto entry = open.find(id);
    return entry == open.end() ? nullptr : entry->second;
  });
  return context ? std::make_shared<Trace>(context->record.copy().trace) : nullptr;
}

std::optional<std::string> Stores::trace(RequestId id) {
  const std::shared_ptr<const Trace> found = find_trace(id);
  if (!found) return std::nullopt;
  std::string out;
  JsonWriter json(out);
  found->write(json);
  return out;
}

std::string Stores::recent_slow_and_failed_traces(size_t limit) {
  std::vector<std::shared_ptr<const Trace>> held;
  traces_.with([&](Traces& traces) {
    const Nanos now = monotonic_now();
    traces.recent.for_each(now, [&](const auto& trace) { held.push_back(trace); });
    traces.notable.for_each(now, [&](const auto& trace) {
      if (!traces.recent.find(trace->id, now)) held.push_back(trace);
    });
  });

  std::string out;
  JsonWriter json(out);
  const auto list = [&](const char* key, auto rank) {
    std::ranges::sort(held, std::greater(), [&](const auto& trace) { return rank(*trace); });
    json.key(key).array([&] {
      for (size_t i = 0; i < std::min(limit, held.size()); ++i) held[i]->write(json);
    });
  };
  json.object([&] {
    list("recent", [](const Trace& trace) { return trace.started; });
    list("slow", [](const Trace& trace) { return trace.stages[kTotal]; });
    std::erase_if(held, [](const auto& trace) { return !trace->failed(); });
    list("failed", [](const Trace& trace) { return trace.started; });
  });
  return out;
}

Stores::Prediction Stores::prediction(std::string_view request_id) {
  const std::optional<RequestId> id = RequestId::parse(request_id);
  std::optional<Prediction> found = predictions_.with([&](auto& ring) {
    const Prediction* kept = id ? ring.find(*id, monotonic_now()) : nullptr;
    return kept ? std::optional(*kept) : std::nullopt;
  });
  if (found) return std::move(*found);
  throw RequestError(ErrorKind::kNotFound, text("no prediction waits under ", quote(request_id),
                                                ": ", why_no_prediction(id)));
}

void Stores::set_labels(RequestId id, Labels labels) {
  auto shared = std::make_shared<const Labels>(std::move(labels));
  predictions_.with([&](auto& ring) {
    Prediction* const kept = ring.find(id, monotonic_now());
    if (!kept) return;
    kept->shown.labels = std::move(shared);
    ring.set_cost(id, cost_of(kept->shown));
  });
}

bool Stores::was_never_shown(RequestId id) {
  const std::shared_ptr<const Trace> trace = find_trace(id);
  return trace && (trace->status == 0 || trace->failed() || trace->rows == 0);
}

std::string Stores::why_no_prediction(std::optional<RequestId> id) {
  if (!id) return "send the reply's X-Request-Id, which has 32 hexadecimal digits";
  const std::optional<Nanos> made_at = id->made_at();
  if (!made_at) {
    return "this server did not issue that id; send feedback to the replica that answered, "
           "before it restarts";
  }
  if (!settings_.prediction_bytes) return "the server keeps none, since --feedback-bytes is 0";
  const std::shared_ptr<const Trace> trace = find_trace(*id);
  if (trace && trace->status == 0) return "that request has not been answered yet";
  if (trace && trace->failed()) return text("that request failed with ", trace->status);
  if (trace && trace->rows == 0) return "that request had no rows";
  if (monotonic_now() - *made_at > settings_.prediction_age) {
    return "it has expired; send feedback sooner, or raise --feedback-seconds";
  }
  if (*made_at <= predictions_.with([](const auto& ring) { return ring.crowded_until(); })) {
    return "it was dropped for lack of room; send feedback sooner, or raise --feedback-bytes";
  }
  return "that request was no inference, or got no rows";
}

ContextGuard::ContextGuard(std::shared_ptr<Stores> stores, std::shared_ptr<ModelStats> model,
                           std::string_view traceparent)
    : stores_(std::move(stores)), context_(std::make_shared<Context>()) {
  context_->record.with([&](Context::Record& record) {
    record.trace.id = context_->id;
    record.trace.started = context_->started;
    record.trace.model = model->model;
    record.trace.version = model->version;
    record.model = std::move(model);
    record.trace.traceparent = valid_traceparent(traceparent);
  });
  // This comes last, because an exception after it would skip the destructor and leak the entry.
  stores_->open_.with([&](auto& open) { open.emplace(context_->id, context_); });
}

void ContextGuard::count_for(std::shared_ptr<ModelStats> model) const {
  context_->record.with([&](Context::Record& record) {
    record.trace.version = model->version;
    record.model.swap(model);
  });
}

std::shared_ptr<const ModelStats> ContextGuard::close(int status, std::string_view cause) {
  const std::shared_ptr<Stores> stores = std::move(stores_);
  if (!stores) return nullptr;
  const RequestId id = context_->id;
  stores->open_.with([&](auto& open) { open.erase(id); });
  context_->abandoned = true;

  const Nanos now = monotonic_now();
  Context::Record record = context_->record.with([](auto& own) { return std::exchange(own, {}); });
  record.trace.status = status;
  record.trace.cause = cause;
  record.trace.stages[kTotal] = now - context_->opened;
  record.model->add_request(record.trace, record.shown.scores);
  log_access(record.trace, stores->settings_.access_log ? log::Level::kInfo : log::Level::kDebug);

  if (!record.trace.failed() && record.shown.rows && stores->settings_.prediction_bytes) {
    if (!record.labelled) record.shown.labels.reset();
    const size_t cost = cost_of(record.shown);
    stores->predictions_.with(
        [&](auto& ring) { ring.add(id, {record.model, std::move(record.shown)}, cost, now); });
  }
  if (stores->settings_.traces) {
    const auto trace = std::make_shared<const Trace>(std::move(record.trace));
    stores->traces_.with([&](Stores::Traces& traces) {
      traces.recent.add(id, trace, 1, now);
      if (trace->failed() || trace->stages[kTotal] >= stores->settings_.slow) {
        traces.notable.add(id, trace, 1, now);
      }
    });
  }
  return std::move(record.model);
}

}  // namespace embserve
