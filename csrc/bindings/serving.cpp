// Python bindings for the engine's side of serving, and the calls that it makes back into Python.
#include "bindings/bindings.h"
#include "serving/port.h"

namespace embserve::bindings {
namespace {

using Acquired = nb::gil_scoped_acquire;

// Takes a status, a cause and a body.
Outcome outcome_from(nb::handle triple) {
  const auto [status, cause, body] = nb::cast<std::tuple<int, Text, nb::bytes>>(triple);
  return {status, cause, Text(view(body))};
}

// Calls the methods of `serving/helper.py`.
class PythonHelper : public Helper {
 public:
  explicit PythonHelper(nb::object helper) : helper_(held(std::move(helper))) {}

  void bind(const std::shared_ptr<Call>& call) override {
    const Acquired acquired;
    helper_->attr("bind")(call);
  }

  std::vector<int64_t> run(Batch batch) override {
    const Acquired acquired;
    return nb::cast<std::vector<int64_t>>(helper_->attr("run")(std::move(batch)));
  }

  DecodedQuestion decode_question(const std::shared_ptr<Context>& context,
                                  std::string_view body) override {
    const Acquired acquired;
    const nb::object job = helper_->attr("decode_question")(ContextHandle{context},
                                                            nb::bytes(body.data(), body.size()));
    const nb::object asked = job.attr("asked");
    return {held(job), field<Nanos>(asked, "deadline_ns"), field<int64_t>(asked, "expected_bytes")};
  }

  std::vector<Outcome> recommend(std::vector<std::shared_ptr<void>> jobs) override {
    const Acquired acquired;
    nb::list own;
    for (const auto& job : std::exchange(jobs, {}))
      own.append(*static_cast<nb::object*>(job.get()));
    return convert_all(nb::cast<nb::list>(helper_->attr("recommend")(own)), outcome_from);
  }

  void count_labels(const std::shared_ptr<Call>& call) override {
    const Acquired acquired;
    helper_->attr("count_labels")(call);
  }

  void suspect() override {
    const Acquired acquired;
    helper_->attr("suspect")();
  }

 private:
  const std::shared_ptr<nb::object> helper_;
};

Commons::Explain explain_by(nb::callable explain) {
  return [explain = held(std::move(explain))](std::exception_ptr thrown, RequestId id,
                                              const Text& model) {
    const Acquired acquired;
    nb::object error;
    try {
      std::rethrow_exception(thrown);
    } catch (const nb::python_error& raised) {
      error = nb::borrow(raised.value());
    } catch (const std::bad_alloc&) {
      error = nb::handle(PyExc_MemoryError)();
    } catch (const std::exception& other) {
      error = nb::handle(PyExc_RuntimeError)(
          nb::bytes(other.what()).attr("decode")("utf-8", "replace"));
    }
    return outcome_from((*explain)(error, nb::bytes(id.hex().data(), 32), model));
  };
}

// Python holds these by value, so that native threads can drop their own pointers without the GIL.
struct CommonsHandle {
  std::shared_ptr<Commons> commons;
};
struct RoutesHandle {
  std::shared_ptr<Routes> routes;
};

void make_commons(CommonsHandle* self, Stores& stores, int64_t most_bytes, int cores, int answered,
                  const std::map<Text, int>& statuses, nb::callable explain, LogQueue* log) {
  Statuses codes{answered, {}};
  for (std::string_view kind : kErrorKindNames) codes.by_kind.push_back(statuses.at(Text(kind)));
  new (self) CommonsHandle{std::shared_ptr<Commons>(
      new Commons{stores.shared_from_this(), std::make_shared<Budget>(most_bytes), codes,
                  explain_by(std::move(explain)), Workers(cores), shared_or_null(log)})};
}

// `forms` is empty, or has those of the version's inferences and of its recommendations.
std::shared_ptr<Version> make_version(const CommonsHandle& own, ModelStats& stats, Queue& queue,
                                      int workers, int most_open, double longest_wait,
                                      size_t most_jobs, bool runs_on_port,
                                      std::vector<const LogForm*> forms) {
  forms.resize(2);
  return std::make_shared<Version>(
      own.commons, stats.shared_from_this(), queue.shared_from_this(),
      Version::Settings{workers, most_open, nanos(longest_wait), most_jobs, runs_on_port,
                        shared_or_null(forms[0]), shared_or_null(forms[1])});
}

// Each arm is a salt, a share, and the version that answers.
void set_routes(const RoutesHandle& own, const Text& name, const std::map<Text, Version*>& versions,
                const std::vector<std::tuple<Text, double, Version*>>& arms, Text by, Text text) {
  Routes::Model model;
  for (const auto& [number, version] : versions)
    model.versions[number] = version->shared_from_this();
  Split split{{}, std::move(by), std::move(text)};
  for (const auto& [salt, share, version] : arms) {
    split.arms.emplace_back(salt, share);
    model.arms.push_back(version->shared_from_this());
  }
  if (!arms.empty()) model.split = std::make_shared<const Split>(std::move(split));
  own.routes->set(name, std::move(model));
}

void use(Version& version, const Schema& schema, const Catalog* catalog, double growth,
         bool has_ids_stage, std::optional<IdsProgram> ids_program, nb::object pipeline,
         nb::object helper) {
  const Pipeline* const native = pipeline.is_none() ? nullptr : nb::cast<Pipeline*>(pipeline);
  version.use(std::make_shared<Version::Means>(
      Version::Means{schema.shared_from_this(),
                     shared_or_null(catalog),
                     growth,
                     has_ids_stage,
                     std::move(ids_program),
                     {held(pipeline), native},
                     std::make_shared<PythonHelper>(std::move(helper))}));
}

void bind_commons(nb::module_& module) {
  nb::class_<CommonsHandle>(module, "Commons")
      .def("__init__", make_commons, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg().none())
      .def_prop_ro("worker_count",
                   [](const CommonsHandle& own) { return own.commons->workers.thread_count(); })
      .def_prop_ro("held_bytes",
                   [](const CommonsHandle& own) { return own.commons->budget->total(); })
      .def(
          "work", [](const CommonsHandle& own) { own.commons->workers.work(); }, WithoutGil())
      .def(
          "keep_deadlines", [](const CommonsHandle& own) { own.commons->alarms.work(); },
          WithoutGil())
      .def("close", [](const CommonsHandle& own) {
        own.commons->workers.close();
        own.commons->alarms.close();
      });

  nb::class_<Reservation>(module, "Reservation")
      .def("__init__",
           [](Reservation* self, const CommonsHandle& own) {
             new (self) Reservation(own.commons->budget, "");
           })
      .def("grow", &Reservation::grow)
      .def("__enter__", [](nb::handle_t<Reservation> self) { return self; })
      .def("__exit__", [](Reservation& reservation, nb::args) { reservation.release(); });
}

}  // namespace

void bind_serving(nb::module_& module) {
  bind_commons(module);

  nb::class_<Version>(module, "Version")
      .def(nb::new_(&make_version))
      .def("use", use, nb::arg("schema"), nb::arg("catalog").none(), nb::arg("growth"),
           nb::arg("has_ids_stage"), nb::arg("ids_program").none(), nb::arg("pipeline").none(),
           nb::arg("helper"))
      .def("free_means", [](Version& version) { version.use(nullptr); })
      .def("pause", &Version::pause, WithoutGil())
      .def("resume", &Version::resume)
      .def_prop_ro("open", &Version::open)
      .def_prop_ro("depth", &Version::depth);

  nb::class_<RoutesHandle>(module, "Routes")
      .def("__init__",
           [](RoutesHandle* self, nb::callable explain) {
             new (self) RoutesHandle{std::make_shared<Routes>(
                 [explain = held(std::move(explain))](auto model, auto version) {
                   const Acquired acquired;
                   (*explain)(nb::bytes(model.data(), model.size()),
                              nb::bytes(version.data(), version.size()));
                 })};
           })
      .def("set", set_routes)
      .def_prop_ro("unrouted", [](const RoutesHandle& own) { return own.routes->unrouted; });

  nb::class_<Port>(module, "Port")
      .def("__init__",
           [](Port* self, const CommonsHandle& commons, const RoutesHandle& routes,
              const LinkFiles& files) { new (self) Port(commons.commons, routes.routes, files); })
      .def("pump", &Port::pump, WithoutGil())
      .def("serve", &Port::serve, WithoutGil())
      .def("stop", &Port::stop)
      .def(
          "abandon",
          [](Port& port, int status, const Text& cause) { port.abandon({status, cause, ""}); },
          WithoutGil())
      .def("silence_bell", [](Port& port) { port.link().silence_bell(); })
      .def_prop_ro("bell", [](Port& port) { return port.link().bell(); });
}

}  // namespace embserve::bindings
