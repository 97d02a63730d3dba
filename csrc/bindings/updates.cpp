#include <nanobind/ndarray.h>

#include "bindings/bindings.h"
#include "wire/row_update.h"

namespace embserve::bindings {
namespace {

auto ids_and_rows_in(const nb::bytes& body, size_t json_bytes, int max_depth) {
  const std::string_view bytes(body.c_str(), body.size());
  std::optional<nb::gil_scoped_release> released(std::in_place);
  auto* update = new RowUpdate(read_row_update(bytes, json_bytes, max_depth));
  released.reset();
  const nb::capsule owner(update, [](void* p) noexcept { delete static_cast<RowUpdate*>(p); });
  const size_t count = update->ids.size();
  return std::pair(
      nb::ndarray<nb::numpy, int64_t>(update->ids.data(), {count}, owner),
      nb::ndarray<nb::numpy, float>(update->values.data(), {count, update->width}, owner));
}

}  // namespace

void bind_updates(nb::module_& module) { module.def("read_row_update", ids_and_rows_in); }

}  // namespace embserve::bindings
