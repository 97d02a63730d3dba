#include <nanobind/ndarray.h>

#include "bindings/bindings.h"
#include "protocol/call.h"
#include "telemetry/stores.h"

namespace embserve::bindings {
namespace {

// Handing over the GIL costs more than decoding or encoding less than this.
constexpr size_t kLeastBytesWithoutGil = 32 << 10;

using Described = std::tuple<std::string, std::string, std::vector<int64_t>, Address>;
using Array = nb::ndarray<nb::numpy>;

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

std::optional<Shape> row_shape_of(nb::handle spec) {
  const auto sizes = field<std::optional<std::vector<int64_t>>>(spec, "row_shape");
  return sizes ? std::optional(shape_from(*sizes)) : std::nullopt;
}

Source source_of(nb::handle feature, const char* name) {
  const auto [kind, index] = field<std::pair<std::string, int>>(feature, name);
  return {choice<Source::Kind>(kind, {"nothing", "input", "input_weights", "computed"}), index};
}

// The specs are the named tuples of `embserve.model.schema`.
std::shared_ptr<Schema> make_schema(const nb::list& input_specs, const nb::list& feature_specs,
                                    const nb::list& output_specs, int score, bool score_is_logit,
                                    nb::handle limits, ModelStats& stats) {
  std::vector<InputSpec> inputs;
  for (nb::handle in : input_specs) {
    inputs.push_back({field<std::string>(in, "name"), field<bool>(in, "bag"),
                      dtype_from(field<std::string>(in, "datatype")), row_shape_of(in),
                      field<bool>(in, "weighted"), field<bool>(in, "optional"),
                      field<bool>(in, "holds_ids"), field<bool>(in, "feeds_dense")});
  }
  std::vector<FeatureSpec> features;
  for (nb::handle f : feature_specs) {
    features.push_back(
        {field<std::string>(f, "name"), field<int>(f, "table"), field<int64_t>(f, "table_rows"),
         field<int64_t>(f, "dim"), pooling_named(field<std::string>(f, "pooling")),
         source_of(f, "ids"), source_of(f, "weights"), field<int>(f, "bag_input"),
         choice<UnknownIds>(field<std::string>(f, "unknown"), {"error", "skip", "default"}),
         field<int64_t>(f, "default_id"), field<int64_t>(f, "padding_id")});
  }
  std::vector<OutputSpec> outputs;
  for (nb::handle out : output_specs) {
    outputs.push_back({field<std::string>(out, "name"),
                       dtype_from(field<std::string>(out, "datatype")), row_shape_of(out)});
  }
  return std::make_shared<Schema>(
      std::move(inputs), std::move(features), std::move(outputs), score, score_is_logit,
      Limits{field<int64_t>(limits, "max_rows"), field<int64_t>(limits, "max_ids"),
             field<int64_t>(limits, "max_lookup_bytes"), field<int>(limits, "max_json_depth")},
      stats.shared_from_this());
}

Message message_of(std::vector<Described> tensors) {
  Message message;
  for (auto& [name, datatype, shape, address] : tensors) {
    const DType dtype = dtype_from(datatype);
    message.tensors.push_back({message.names.emplace_front(std::move(name)), dtype, dtype,
                               shape_from(shape), at<std::byte>(address)});
  }
  return message;
}

Array to_array(OwnedTensor tensor) {
  using Code = nb::dlpack::dtype_code;
  const Code code = is_float(tensor.dtype)     ? Code::Float
                    : is_integer(tensor.dtype) ? Code::Int
                                               : Code::Bool;
  const nb::dlpack::dtype dtype{static_cast<uint8_t>(code),
                                static_cast<uint8_t>(8 * size_of(tensor.dtype)), 1};
  const std::vector<size_t> shape(tensor.shape.begin(), tensor.shape.end());
  auto* owned = new OwnedTensor(std::move(tensor));
  const nb::capsule owner(owned, [](void* p) noexcept { delete static_cast<OwnedTensor*>(p); });
  return Array(owned->data.data(), shape.size(), shape.data(), owner, nullptr, dtype);
}

void decode(Call* self, const Schema& schema, const ContextGuard& guard, const nb::bytes& body,
            size_t json_bytes) {
  const std::string_view bytes(body.c_str(), body.size());
  std::optional<nb::gil_scoped_release> released;
  if (bytes.size() >= kLeastBytesWithoutGil) released.emplace();
  new (self) Call(schema.shared_from_this(), guard.context(), bytes, json_bytes);
}

void bind(Call& call, std::vector<Described> computed) {
  const Message message = message_of(std::move(computed));
  std::optional<nb::gil_scoped_release> released;
  if (call.input_bytes() >= 8 * kLeastBytesWithoutGil) released.emplace();
  call.bind(message.tensors);
}

nb::tuple reply(Call& call) {
  std::optional<nb::gil_scoped_release> released;
  if (call.request()->answer_bytes() >= kLeastBytesWithoutGil) released.emplace();
  const ReplyPlan::Reply encoded = call.reply();
  released.reset();
  return nb::make_tuple(nb::bytes(encoded.body.data(), encoded.body.size()),
                        encoded.binary ? encoded.json_bytes : 0);
}

}  // namespace

void bind_requests(nb::module_& module) {
  nb::class_<Schema>(module, "Schema").def(nb::new_(&make_schema));

  nb::class_<Call>(module, "Call")
      .def("__init__", decode)
      .def("__init__",
           [](Call* self, const Schema& schema, std::vector<Described> tensors) {
             new (self) Call(schema.shared_from_this(), std::make_shared<Context>(),
                             message_of(std::move(tensors)));
           })
      .def("input", [](const Call& call, int index,
                       bool weights) { return to_array(call.input(index, weights)); })
      .def("ran",
           [](const Call& call, const DescribedKernels& kernels) {
             BatchRecord alone;
             note(kernels, alone);
             call.context()->record.with(
                 [&](Context::Record& own) { own.trace.own_kernels = std::move(alone.kernels); });
           })
      .def("bind", bind)
      .def_prop_ro("rows", &Call::rows)
      .def_prop_ro("answer_bytes", [](const Call& call) { return call.request()->answer_bytes(); })
      .def_prop_ro("seconds_left",
                   [](const Call& call) -> std::optional<double> {
                     const Nanos deadline = call.request()->deadline;
                     if (deadline == INT64_MAX) return std::nullopt;
                     return static_cast<double>(deadline - monotonic_now()) * 1e-9;
                   })
      .def("reply", reply)
      .def("take_outputs",
           [](Call& call) {
             std::vector<Array> arrays;
             for (OwnedTensor& out : call.take_outputs())
               arrays.push_back(to_array(std::move(out)));
             return arrays;
           })
      .def("labelled_scores",
           [](const Call& call) -> nb::object {
             const Request& request = *call.request();
             if (request.labels.empty()) return nb::none();
             return nb::make_tuple(call.labelled_scores(), request.labels, request.label_weights);
           })
      .def("trace", [](const Call& call) {
        std::string out;
        JsonWriter json(out);
        call.context()->record.copy().trace.write(json);
        return out;
      });
}

}  // namespace embserve::bindings
