// Python bindings for decoding inference requests and row updates, and for encoding replies.
#include "bindings/bindings.h"
#include "bindings/borrowing.h"
#include "dense/execution.h"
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
  new (self) Call(schema.shared_from_this(), guard.context(), bytes, json_bytes, catalog);
}

void bind(Call& call, std::vector<Described> computed) {
  const Message message = message_of(std::move(computed));
  std::optional<nb::gil_scoped_release> released;
  if (call.input_bytes() >= 8 * kLeastBytesWithoutGil) released.emplace();
  call.bind(message.tensors);
}

// Binds the ids that `program` computes from these inputs. Returns false, and does nothing, if the
// request shares one of the inputs, or has lengths that the program isn't made for.
bool bind_by(Call& call, const DenseProgram& program, const std::vector<int>& indices) {
  std::optional<nb::gil_scoped_release> released;
  if (call.input_bytes() >= kLeastBytesWithoutGil) released.emplace();
  const auto inputs = convert_all(indices, [&](int index) { return call.input(index, false); });
  const std::vector<Feed> feeds = convert_all(inputs, [&](const OwnedTensor& own) {
    return Feed{own.shape.without_rows(), own.shape[0] != call.rows(), own.data.data(),
                own.row_bytes()};
  });
  const auto ids = call.rows() ? run_alone(program, feeds, call.rows()) : std::nullopt;
  if (!ids) return false;
  call.context()->record.with([&](Context::Record& record) {
    for (const DenseProgram::Phase& phase : program.phases) {
      for (const auto& [kernel, calls] : phase.kernels) {
        count_kernel(record.trace.own_kernels, kernel, calls);
      }
    }
  });
  call.bind(convert_all(*ids, [](const OwnedTensor& own) {
    return TensorView{"", own.dtype, own.dtype, own.shape, own.data.data()};
  }));
  return true;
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

  // Reads the timeout of a request that has to wait before it is decoded.
  module.def(
      "seconds_left",
      [](const Schema& schema, const ContextGuard& guard, const nb::bytes& body,
         std::optional<size_t> json_bytes) {
        const std::string_view json = view(body).substr(0, json_bytes.value_or(SIZE_MAX));
        std::optional<nb::gil_scoped_release> released;
        if (json.size() >= kLeastBytesWithoutGil) released.emplace();
        return seconds_until(deadline_in(json, schema.limits.json_depth, guard.context()->opened));
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().none());

  nb::class_<Call>(module, "Call")
      .def("__init__", decode, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none())
      .def(
          "__init__",
          [](Call* self, const Schema& schema, std::vector<Described> tensors, bool raw,
             const Catalog* catalog) {
            Message message = message_of(std::move(tensors));
            message.raw = raw;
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
      .def("bind_by", bind_by)
      .def_prop_ro("rows", &Call::rows)
      .def_prop_ro("answer_bytes", [](const Call& call) { return call.request()->answer_bytes(); })
      .def_prop_ro("expected_bytes", &Call::expected_bytes)
      .def_prop_ro("seconds_left",
                   [](const Call& call) { return seconds_until(call.request()->deadline); })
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
