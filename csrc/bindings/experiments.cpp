// Python bindings for the prediction log's queue, which `experiments/log/writer.py` drains.
#include "bindings/bindings.h"
#include "experiments/log_queue.h"

namespace embserve::bindings {
namespace {

// Moves a column's arrays to Python: its validity, levels of offsets, offsets of text, and values.
auto arrays_of(LogColumn& column) {
  const auto offsets = [](std::vector<int32_t>& own) { return to_array(std::move(own)); };
  return std::tuple(to_array(std::move(column.is_valid)), convert_all(column.levels, offsets),
                    offsets(column.text_offsets), to_array(std::move(column.values)));
}

}  // namespace

void bind_experiments(nb::module_& module) {
  nb::class_<LogForm>(module, "LogForm")
      .def(nb::new_(
               [](const Schema* main, const Schema* query, bool recommends, const LogQueue& queue) {
                 if (!main && !query) throw std::invalid_argument("a form needs a model");
                 return std::make_shared<LogForm>(main, query, recommends, queue.omitted);
               }),
           nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg())
      .def_ro("model", &LogForm::model)
      .def_ro("version", &LogForm::version)
      .def_prop_ro("fields", [](const LogForm& form) {
        return convert_all(form.fields, [](const LogField& field) {
          return std::tuple(field.name, Text(name_of(field.dtype)), field.depth);
        });
      });

  nb::class_<LogTable>(module, "LogTable")
      .def_prop_ro("form", [](const LogTable& table) { return table.form; })
      .def_ro("requests", &LogTable::requests)
      .def_ro("rows", &LogTable::rows)
      .def("take_columns", [](LogTable& table) { return convert_all(table.columns, arrays_of); });

  nb::class_<LogQueue>(module, "LogQueue")
      .def(nb::new_([](size_t most_bytes, double sample, const std::vector<Text>& omitted) {
        return std::make_shared<LogQueue>(most_bytes, sample,
                                          LogForm::Names(omitted.begin(), omitted.end()));
      }))
      .def(
          "take",
          [](LogQueue& queue, double seconds) {
            return queue.take(monotonic_now() + nanos(seconds));
          },
          WithoutGil())
      .def("close", &LogQueue::close)
      .def_prop_ro("has_ended", &LogQueue::has_ended)
      .def_prop_ro("dropped", &LogQueue::dropped);
}

}  // namespace embserve::bindings
