// Python bindings for the log, each model's statistics, and the stores of traces and predictions.
#include "bindings/bindings.h"
#include "telemetry/log.h"
#include "telemetry/stores.h"

namespace embserve::bindings {
namespace {

void bind_log(nb::module_& module) {
  module.def("start_log", [](int file_descriptor, bool as_json, uint8_t least) {
    log::start(file_descriptor, as_json ? log::Format::kJson : log::Format::kText,
               static_cast<log::Level>(least));
  });
  // Python passes text as UTF-8 bytes, so that Python decides how to encode lone surrogates.
  module.def("write_log", [](uint8_t level, const nb::bytes& logger, const nb::bytes& message,
                             const nb::typed<nb::dict, nb::str, nb::any>& named) {
    std::vector<log::Field> fields;
    for (const auto [key, value] : named) {
      log::Field& field = fields.emplace_back(log::Field{nb::cast<std::string_view>(key), {}});
      if (nb::isinstance<nb::bytes>(value)) {
        field.value = view(nb::borrow<nb::bytes>(value));
      } else if (nb::isinstance<nb::float_>(value)) {
        field.value = nb::cast<double>(value);
      } else {
        field.value = nb::cast<int64_t>(value);
      }
    }
    log::write(static_cast<log::Level>(level), view(logger), view(message), fields);
  });
  module.def("flush_log", [](double seconds) { return log::flush(nanos(seconds)); }, WithoutGil());
  module.def("dropped_log_records", log::dropped);
}

// Returns each input and column, with its counts by kind and its sum.
auto input_counts(const ModelStats& stats) {
  std::vector<std::tuple<Text, Text, std::map<Text, uint64_t>, std::optional<double>>> all;
  for (const auto& [input, columns] : stats.input_counts()) {
    for (const InputCounts& own : columns) {
      std::map<Text, uint64_t> counts{{"all", own.all},
                                      {"missing", own.missing},
                                      {"zero", own.zero},
                                      {"clipped", own.clipped},
                                      {"unknown", own.unknown}};
      all.emplace_back(input, own.column, counts,
                       own.has_sum ? std::optional(own.sum) : std::nullopt);
    }
  }
  return all;
}

void bind_stats(nb::module_& module) {
  nb::class_<Histogram>(module, "Histogram")
      .def_prop_ro("bounds",
                   [](const Histogram& h) { return std::vector(h.bounds.begin(), h.bounds.end()); })
      .def_ro("counts", &Histogram::counts)
      .def_ro("sum", &Histogram::sum);

  nb::class_<Totals>(module, "Totals")
      .def_ro("requests_by_status", &Totals::requests_by_status)
      .def_prop_ro("stage_seconds",
                   [](const Totals& totals) {
                     std::map<Text, Histogram> stages;
                     for (int i = 0; i < kStageCount; ++i) {
                       stages.emplace(kStageNames[i], totals.stage_seconds[i]);
                     }
                     for (const auto& [name, own] : totals.step_seconds) stages.emplace(name, own);
                     return stages;
                   })
      .def_ro("failed_ns", &Totals::failed_time)
      .def_ro("last_answer_ns", &Totals::last_answer)
      .def_ro("rows_answered", &Totals::rows_answered)
      .def_ro("batch_rows", &Totals::batch_rows)
      .def_ro("scores", &Totals::scores)
      .def_prop_ro("kernel_calls",
                   [](const Totals& totals) {
                     std::vector<std::tuple<Text, Text, Text, uint64_t>> calls;
                     for (const auto& [kernel, count] : totals.kernel_calls) {
                       const std::string& dtype = kernel.rows.empty() ? kernel.output : kernel.rows;
                       calls.emplace_back(kernel.op, kernel.device, dtype, count);
                     }
                     return calls;
                   })
      .def_ro("ids_by_table", &Totals::ids_by_table)
      .def_ro("busy_ns", &Totals::busy_time);

  nb::class_<ModelStats>(module, "ModelStats")
      .def(nb::new_([](std::string model, std::string version, std::vector<std::string> tables) {
        return std::make_shared<ModelStats>(std::move(model), std::move(version),
                                            std::move(tables));
      }))
      .def_ro("serial", &ModelStats::serial)
      .def_ro("model", &ModelStats::model)
      .def_ro("version", &ModelStats::version)
      .def_ro("tables", &ModelStats::tables)
      .def("add_busy_ns", &ModelStats::add_busy_time)
      .def("totals", &ModelStats::totals)
      .def("item_counts",
           [](const ModelStats& stats) {
             return std::map<Text, uint64_t>{{"recommendations", stats.items.recommendations},
                                             {"items_searched", stats.items.searched},
                                             {"short_results", stats.items.short_results},
                                             {"unknown_keys", stats.items.unknown_keys},
                                             {"items_left_out", stats.items.left_out}};
           })
      .def("input_counts", input_counts)
      .def("unknown_ids", [](const ModelStats& stats) {
        std::vector<uint64_t> counts;
        for (int i = 0; i < std::ssize(stats.tables); ++i) counts.push_back(stats.unknown_ids(i));
        return counts;
      });
}

void bind_stores(nb::module_& module) {
  nb::class_<Stores>(module, "Stores")
      .def(nb::new_([](size_t traces, double trace_seconds, double slow_seconds,
                       size_t prediction_bytes, double prediction_seconds, bool access_log) {
             return std::make_shared<Stores>(StoreSettings{traces, nanos(trace_seconds),
                                                           nanos(slow_seconds), prediction_bytes,
                                                           nanos(prediction_seconds), access_log});
           }),
           nb::arg("traces"), nb::arg("trace_seconds"), nb::arg("slow_seconds"),
           nb::arg("prediction_bytes"), nb::arg("prediction_seconds"), nb::arg("access_log"))
      .def("open_contexts", &Stores::open_contexts)
      .def("prediction_bytes", &Stores::prediction_bytes)
      .def("trace",
           [](Stores& stores, std::string_view request_id) {
             const std::optional<RequestId> id = RequestId::parse(request_id);
             return id ? stores.trace(*id) : std::nullopt;
           })
      .def("list_traces", &Stores::recent_slow_and_failed_traces, WithoutGil())
      .def("prediction", &Stores::prediction)
      .def("set_labels",
           [](Stores& stores, std::string_view request_id, const Labels& labels) {
             stores.set_labels(RequestId::parse(request_id).value(), labels);
           })
      .def("may_have_been_shown", [](Stores& stores, std::string_view request_id) {
        const std::optional<RequestId> id = RequestId::parse(request_id);
        return id && !stores.was_never_shown(*id);
      });

  nb::class_<Labels>(module, "Labels")
      .def(nb::init<std::vector<float>, std::vector<float>, Nanos>())
      .def_ro("values", &Labels::values)
      .def_ro("weights", &Labels::weights)
      .def_ro("counted_at_ns", &Labels::counted_at);

  using Prediction = Stores::Prediction;
  nb::class_<Prediction>(module, "Prediction")
      .def_prop_ro("serial", [](const Prediction& p) { return p.model->serial; })
      .def_prop_ro("model", [](const Prediction& p) { return p.model->model; })
      .def_prop_ro("version", [](const Prediction& p) { return p.model->version; })
      .def_prop_ro("rows", [](const Prediction& p) { return p.shown.rows; })
      .def_prop_ro("scores", [](const Prediction& p) { return p.shown.scores; })
      .def_prop_ro("items", [](const Prediction& p) { return p.shown.items; })
      .def_prop_ro("labels",
                   [](const Prediction& p) {
                     return p.shown.labels ? std::optional(*p.shown.labels) : std::nullopt;
                   })
      .def_static("digest", Shown::digest);

  const auto hex_bytes = [](RequestId id) { return nb::bytes(id.hex().data(), 32); };
  module.def("new_request_id", [=] { return hex_bytes(RequestId::next()); });

  nb::class_<ContextHandle>(module, "Context");
  nb::class_<ContextGuard>(module, "ContextGuard")
      .def("__init__",
           [](ContextGuard* self, Stores& stores, ModelStats& model, const nb::bytes& traceparent) {
             new (self) ContextGuard(stores.shared_from_this(), model.shared_from_this(),
                                     view(traceparent));
           })
      .def_prop_ro("request_id",
                   [=](const ContextGuard& guard) { return hex_bytes(guard.context()->id); })
      .def("close", [](ContextGuard& guard, int status,
                       std::string_view cause) { guard.close(status, cause); })
      .def("__enter__", [](nb::handle_t<ContextGuard> self) { return self; })
      .def("__exit__", [](ContextGuard& guard, nb::args) { guard.close_unanswered(); });
}

}  // namespace

void bind_telemetry(nb::module_& module) {
  bind_log(module);
  bind_stats(module);
  bind_stores(module);
}

}  // namespace embserve::bindings
