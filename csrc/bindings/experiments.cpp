// Python bindings for the prediction log's queue, which `experiments/log/writer.py` drains.
#include "bindings/bindings.h"
#include "experiments/log_queue.h"

namespace embserve::bindings {
namespace {

// A field's name, datatype and depth, and whether it holds times.
using DescribedField = std::tuple<Text, Text, int, bool>;

void open_file(parquet::File* self, int descriptor, const std::vector<DescribedField>& fields) {
  new (self) parquet::File(descriptor, convert_all(fields, [](const DescribedField& field) {
                             const auto& [name, datatype, depth, is_time] = field;
                             return parquet::Field{name, dtype_from(datatype), depth, is_time};
                           }));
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
      .def_prop_ro("fields", [](const LogForm& form) {
        return convert_all(form.fields, [](const parquet::Field& field) {
          return DescribedField(field.name, name_of(field.dtype), field.depth, field.is_time);
        });
      });

  nb::class_<parquet::File>(module, "ParquetFile")
      .def("__init__", open_file)
      .def_prop_ro("size", &parquet::File::bytes)
      .def("finish", &parquet::File::finish, WithoutGil());

  nb::class_<LogTable>(module, "LogTable")
      .def_prop_ro("form", [](const LogTable& table) { return table.form; })
      .def_ro("requests", &LogTable::requests)
      .def_ro("rows", &LogTable::rows)
      .def_ro("earliest_ns", &LogTable::earliest)
      .def_prop_ro(
          "labels",
          [](const LogTable& own) { return nb::bytes(own.labels.data(), own.labels.size()); })
      .def(
          "write_to",
          [](LogTable& table, parquet::File& file, const std::vector<size_t>& places) {
            table.write_to(file, places);
          },
          WithoutGil());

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
