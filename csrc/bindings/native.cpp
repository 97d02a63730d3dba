// Defines the module `embserve._native`, and turns C++ errors into their Python counterparts.
#include "base/error.h"
#include "bindings/bindings.h"
#include "dense/ops.h"

NB_MODULE(_native, module) {
  using namespace embserve::bindings;
  // Worker threads may still hold objects when the interpreter exits.
  nb::set_leak_warnings(false);

  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const embserve::RequestError& error) {
      const nb::module_ errors = nb::module_::import_("embserve.errors");
      const nb::object type = errors.attr("RequestError");
      const nb::object kind = errors.attr("ErrorKind")(name_of(error.kind));
      // The message may quote strings from a binary request, which may not be valid UTF-8.
      const nb::object message =
          nb::bytes(error.what()).attr("decode")("utf-8", "backslashreplace");
      PyErr_SetObject(type.ptr(), type(message, kind).ptr());
    } catch (const embserve::ops::BadIndex& error) {
      const nb::object type = nb::module_::import_("embserve.errors").attr("BadIndexError");
      PyErr_SetObject(type.ptr(), type(error.node, error.what()).ptr());
    }
  });

  bind_tables(module);
  bind_dense(module);
  bind_telemetry(module);
  bind_schema(module);
  bind_catalog(module);
  bind_retrieval(module);
  bind_requests(module);
  bind_batches(module);
  bind_cluster(module);
  bind_recommendations(module);
  bind_experiments(module);
  bind_link(module);
  bind_serving(module);
}
