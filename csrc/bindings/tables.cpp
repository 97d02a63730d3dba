// Python bindings for the CPU lookup, and for quantizing and hashing rows.
#include "bindings/bindings.h"
#include "bindings/torch_exchange.h"
#include "tables/cpu/lookup.h"
#include "tables/digest.h"
#include "tables/plan.h"
#include "tables/quantize.h"

namespace embserve::bindings {
namespace {

int lookup(const LookupPlan& plan, int64_t batch, Address ids, bool wide_ids, int64_t id_count,
           Address offsets, bool wide_offsets, Address weights, Address out, int64_t out_stride,
           int threads) {
  const LookupCall call{.features = plan.features().data(),
                        .feature_count = static_cast<int32_t>(plan.features().size()),
                        .batch = batch,
                        .slots = nullptr,
                        .ids = {at<void>(ids), wide_ids},
                        .id_count = id_count,
                        .spare_ids = false,
                        .offsets = {at<void>(offsets), wide_offsets},
                        .weights = at<float>(weights),
                        .out = at<float>(out),
                        .out_stride = out_stride};
  return static_cast<int>(lookup_on_cpu(call, default_isa(), threads));
}

// The fast path for a pooled lookup on the CPU. It returns None for an unusual argument or a bad id
// or offset, and Python then takes the general path.
nb::object pool_plain(const LookupPlan& plan, const TorchExchange& torch, nb::handle id_tensor,
                      nb::handle offset_tensor, int threads) {
  const auto are_integers = [](const std::optional<TorchExchange::Flat>& flat) {
    return flat && (flat->holds<int32_t>() || flat->holds<int64_t>());
  };
  const auto ids = torch.flat(id_tensor), offsets = torch.flat(offset_tensor);
  if (!are_integers(ids) || !are_integers(offsets)) return nb::none();
  const auto [batch, extra] = std::div(offsets->count - 1, std::ssize(plan.features()));
  if (extra || batch < 1) return nb::none();

  Buffer<float> out(batch * plan.width());
  int fault;
  {
    const nb::gil_scoped_release released;
    fault = lookup(plan, batch, Address(ids->data), ids->holds<int64_t>(), ids->count,
                   Address(offsets->data), offsets->holds<int64_t>(), 0, Address(out.data()),
                   plan.width(), threads);
  }
  return fault ? nb::none() : torch.matrix(std::move(out), batch, plan.width());
}

}  // namespace

void bind_tables(nb::module_& module) {
  module.def("isa", [] { return name_of(default_isa()); });
  module.def("supported_isas", [] {
    return convert_all(supported_isas(), [](Isa isa) { return Text(name_of(isa)); });
  });
  module.def("row_bytes", [](std::string_view type, int64_t dim) {
    return row_bytes_of(row_type_named(type), dim);
  });
  module.def(
      "quantize_rows",
      [](Address values, int64_t count, int64_t dim, std::string_view type, Address rows,
         int threads) {
        return quantize_rows(at<float>(values), count, dim, row_type_named(type), at<uint8_t>(rows),
                             threads);
      },
      WithoutGil());
  module.def(
      "digest_rows",
      [](Address rows, int64_t count, int64_t row_bytes, Address digests, int threads) {
        digest_rows(at<char>(rows), count, row_bytes, at<uint64_t>(digests), threads);
      },
      WithoutGil());

  nb::class_<TorchExchange>(module, "TorchExchange").def(nb::init<nb::handle>());
  nb::class_<LookupPlan>(module, "LookupPlan")
      .def(nb::init<>())
      .def("add",
           [](LookupPlan& plan, Address rows, int64_t row_count, int64_t dim, std::string_view type,
              std::string_view pooling) {
             plan.add(at<void>(rows), row_count, dim, row_type_named(type), pooling_named(pooling));
           })
      .def("packed",
           [](const LookupPlan& plan) {
             return nb::bytes(plan.features().data(), plan.features().size() * sizeof(Feature));
           })
      .def("pool_plain", pool_plain,
           nb::sig("def pool_plain(self, exchange: TorchExchange, ids: torch.Tensor, offsets: "
                   "torch.Tensor, threads: int, /) -> torch.Tensor | None"))
      .def("lookup", lookup, WithoutGil());
}

}  // namespace embserve::bindings
