// Python bindings for decoding inference requests and row updates, and for encoding replies.
#include "bindings/bindings.h"
#include "bindings/borrowing.h"
#include "runtime/ids_program.h"
#include "telemetry/stores.h"
#include "wire/call.h"
#include "wire/row_update.h"

namespace embserve::bindings {
namespace {

using Described = std::tuple<std::string, std::string, std::vector<int64_t>, Address>;
using Floats = std::vector<float>;

// A BYTES tensor's address points to an 8-byte size, followed by that many bytes of packed strings.
Message message_of(std::vector<Described> tensors) {
  Message message;
  for (auto& [name, datatype, shape, address] : tensors) {
    const DType dtype = dtype_from(datatype);
    TensorView tensor{message.texts.emplace_front(std::move(name)), dtype, dtype, shape_from(shape),
                      at<std::byte>(address)};
    if (dtype == DType::kBytes) {
      message.unpack_strings(tensor,
                             {at<char>(address + 8), read_unaligned<uint64_t>(tensor.data)});
    }
    message.tensors.push_back(tensor);
  }
  return message;
}

void decode(Call* self, const Schema& schema, const ContextGuard& guard, const nb::bytes& body,
            std::optional<size_t> json_bytes, const Catalog* catalog) {
  const std::string_view bytes = view(body);
  std::optional<nb::gil_scoped_release> released;
  if (bytes.size() >= kLeastBytesWithoutGil) released.emplace();
  new (self)
      Call(schema.shared_from_this(), guard.context(),
           {json_bytes ? Body::kInfer : Body::kPredict, bytes, json_bytes.value_or(0)}, catalog);
}

void bind(Call& call, std::vector<Described> computed) {
  const Message message = message_of(std::move(computed));
  std::optional<nb::gil_scoped_release> released;
  // A small request may have had millions of ids computed.
  const size_t bytes = call.input_bytes() + message.tensor_bytes();
  if (bytes >= 8 * kLeastBytesWithoutGil) released.emplace();
  call.bind(message.tensors);
}

bool bind_by(const IdsProgram& program, Call& call) {
  std::optional<nb::gil_scoped_release> released;
  if (call.input_bytes() >= kLeastBytesWithoutGil) released.emplace();
  return program.bind(call);
}

EncodedReply reply(Call& call) {
  std::optional<nb::gil_scoped_release> released;
  if (call.request()->answer_bytes() >= kLeastBytesWithoutGil) released.emplace();
  const ReplyPlan::Reply encoded = call.reply();
  released.reset();
  return {nb::bytes(encoded.body.data(), encoded.body.size()), encoded.json_bytes};
}

auto ids_and_rows_in(const nb::bytes& body, size_t json_bytes, int max_depth) {
  const std::string_view bytes = view(body);
  std::optional<nb::gil_scoped_release> released(std::in_place);
  auto* update = new RowUpdate(read_row_update(bytes, json_bytes, max_depth));
  released.reset();
  const nb::capsule owner(update, [](void* p) noexcept { delete static_cast<RowUpdate*>(p); });
  const size_t count = update->count();
  return std::tuple(
      nb::ndarray<nb::numpy, int64_t>(update->ids.data(), {update->ids.size()}, owner),
      update->keys,
      nb::ndarray<nb::numpy, float>(update->values.data(), {count, update->width}, owner));
}

}  // namespace

void bind_requests(nb::module_& module) {
  module.def("read_row_update", ids_and_rows_in);
  module.def("map_ids", [](const IdMapping& mapping, Described values, Address ids) {
    const Message message = message_of({std::move(values)});
    const nb::gil_scoped_release released;
    mapping.apply(message.tensors[0], at<int64_t>(ids));
  });

  nb::class_<IdsProgram>(module, "IdsProgram")
      .def("__init__",
           [](IdsProgram* self, const DenseProgram& program, std::vector<int> inputs) {
             new (self) IdsProgram{program.shared_from_this(), std::move(inputs)};
           })
      .def("bind", bind_by);

  nb::class_<Call>(module, "Call")
      .def("__init__", decode, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none())
      .def(
          "__init__",
          [](Call* self, const Schema& schema, std::vector<Described> tensors, bool raw,
             const Catalog* catalog) {
            Message message = message_of(std::move(tensors));
            message.raw = raw;
            std::optional<nb::gil_scoped_release> released;
            if (message.tensor_bytes() >= kLeastBytesWithoutGil) released.emplace();
            new (self) Call(schema.shared_from_this(), std::make_shared<Context>(),
                            std::move(message), catalog);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def_static(
          "borrowing",
          [](const Schema& schema, const nb::dict& tensors, nb::handle tensor_type, bool raw,
             const Catalog* catalog) -> std::unique_ptr<Call> {
            std::optional<Message> message = borrow(tensors, tensor_type);
            if (!message) return nullptr;
            message->raw = raw;
            return std::make_unique<Call>(schema.shared_from_this(), std::make_shared<Context>(),
                                          std::move(*message), catalog);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("input", [](const Call& call, int index,
                       bool weights) { return to_array(call.input(index, weights)); })
      .def("ran",
           [](const Call& call, const DescribedKernels& kernels) {
             call.context()->record.with(
                 [&](Context::Record& own) { count_kernels(own.trace.own_kernels, kernels); });
           })
      .def("bind", bind)
      .def_prop_ro("rows", &Call::rows)
      .def_prop_ro("expected_bytes", &Call::expected_bytes)
      .def("reply", reply)
      .def("take_outputs",
           [](Call& call) {
             return convert_all(call.take_outputs(),
                                [](OwnedTensor& out) { return to_array(std::move(out)); });
           })
      .def("labelled_scores",
           [](const Call& call) -> std::optional<std::tuple<Floats, Floats, Floats>> {
             const Request& request = *call.request();
             if (request.labels.empty()) return std::nullopt;
             return std::tuple(call.labelled_scores(), request.labels, request.label_weights);
           })
      .def("mark_labelled",
           [](const Call& call) {
             call.context()->record.with([](Context::Record& own) { own.labelled = true; });
           })
      .def("trace", [](const Call& call) {
        std::string out;
        JsonWriter json(out);
        call.context()->record.copy().trace.write(json);
        return out;
      });
}

}  // namespace embserve::bindings
