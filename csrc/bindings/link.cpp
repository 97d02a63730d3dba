// Python bindings for the transport's end of a link. `serving/link.py` is their only user.
#include "link/link.h"

#include "bindings/bindings.h"
#include "bindings/http_reply.h"
#include "wire/grpc_request.h"

namespace embserve::bindings {
namespace {

nb::bytes as_bytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }

class TransportEnd {
 public:
  explicit TransportEnd(const LinkFiles& files) : link(files, Link::kTransport) {
    link.await_frames();
  }

  // Takes up to `most` frames. It sends the replies that it can to the requests in `direct`, and
  // removes those. Returns their number, and each other frame as a ticket and a reply, or None for
  // "go on".
  std::pair<size_t, nb::list> receive(size_t most, nb::dict direct) {
    nb::list frames;
    std::vector<std::pair<nb::object, nb::object>> messages;
    messages.reserve(most);
    link.receive([&](const Link::Piece& piece) {
      const Frame& frame = piece.frame;
      const nb::int_ ticket(frame.ticket);
      if (frame.kind == Frame::kGoOn) {
        frames.append(nb::make_tuple(ticket, nb::none()));
      } else if (nb::object message = format(direct, ticket, piece); !message.is_none()) {
        messages.emplace_back(direct[ticket], std::move(message));
        nb::del(direct[ticket]);
      } else if (assemble(piece)) {
        const auto [id, cause, model, version] = frame.texts;
        frames.append(nb::make_tuple(
            ticket,
            nb::make_tuple(cause, as_bytes(id), model, as_bytes(version),
                           std::exchange(body_, nb::none()), frame.json_bytes, frame.size)));
      }
      return frames.size() + messages.size() < most;
    });
    // A write may call back into the link, so the writes wait until the ring has been read.
    for (const auto& [request, message] : messages) http_.send(request, message);
    return {messages.size(), frames};
  }

  Link link;

 private:
  nb::object format(nb::handle direct, nb::handle ticket, const Link::Piece& piece) {
    const nb::handle request = PyDict_GetItem(direct.ptr(), ticket.ptr());
    if (!request || !piece.is_first() || !piece.is_last()) return nb::none();
    try {
      return http_.format(request, piece.frame);
    } catch (const std::exception&) {
      return nb::none();  // Memory has run out, which Python's path reports.
    }
  }

  // Returns whether the reply is whole. If there is no memory for its body, that is None.
  bool assemble(const Link::Piece& piece) {
    if (piece.is_first()) {
      PyObject* const bytes = PyBytes_FromStringAndSize(nullptr, piece.total);
      if (!bytes) PyErr_Clear();
      body_ = bytes ? nb::steal(bytes) : nb::none();
    }
    const std::string_view part = piece.frame.payload;
    if (!body_.is_none()) part.copy(PyBytes_AS_STRING(body_.ptr()) + piece.offset, part.size());
    return piece.is_last();
  }

  HttpReplies http_;
  nb::object body_ = nb::none();
};

void ask(TransportEnd& end, uint64_t ticket, uint8_t operation, const nb::bytes& model,
         const nb::bytes& version, const nb::bytes& traceparent, int64_t size, int64_t json_bytes,
         const std::optional<nb::bytes>& body) {
  end.link.send({{Frame::kAsk, Operation{operation}, body.has_value(), 0, ticket, size, json_bytes},
                 {view(model), view(version), view(traceparent)},
                 body ? view(*body) : ""});
}

}  // namespace

void bind_link(nb::module_& module) {
  nb::class_<LinkFiles>(module, "LinkFiles")
      .def("__init__",
           [](LinkFiles* self, int memory, int transport_bell, int engine_bell) {
             new (self) LinkFiles{memory, {transport_bell, engine_bell}};
           })
      .def_static("create", LinkFiles::create)
      .def_prop_ro("descriptors", [](const LinkFiles& files) {
        return std::tuple(files.memory, files.bells[0], files.bells[1]);
      });

  nb::class_<TransportEnd>(module, "TransportEnd")
      .def(nb::init<const LinkFiles&>())
      .def("ask", ask, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none())
      .def(
          "more",
          [](TransportEnd& end, uint64_t ticket, const nb::bytes& body, bool ends_body) {
            end.link.send(
                {{.kind = Frame::kMore, .ends_body = ends_body, .ticket = ticket}, {}, view(body)});
          })
      .def("abort",
           [](TransportEnd& end, uint64_t ticket, int status, std::string_view cause) {
             end.link.send({{.kind = Frame::kAbort, .status = status, .ticket = ticket}, {cause}});
           })
      .def("refuse",
           [](TransportEnd& end, uint64_t ticket, int status, std::string_view cause,
              const nb::bytes& traceparent) {
             end.link.send({{.kind = Frame::kRefuse, .status = status, .ticket = ticket},
                            {cause, view(traceparent)}});
           })
      .def("hold",
           [](TransportEnd& end, std::string_view model, int64_t size) {
             end.link.send({{.kind = Frame::kHold, .size = size}, {model}});
           })
      .def("flush", [](TransportEnd& end) { end.link.flush(); })
      .def("receive", &TransportEnd::receive,
           nb::sig("def receive(self, most: int, direct: object, /) -> tuple[int, list[tuple[int, "
                   "tuple[str, bytes, str, bytes, bytes | None, int, int] | None]]]"))
      .def("await_frames", [](TransportEnd& end) { return end.link.await_frames(); })
      .def("stop_awaiting", [](TransportEnd& end) { end.link.stop_awaiting(); })
      .def("silence_bell", [](const TransportEnd& end) { end.link.silence_bell(); })
      .def_prop_ro("bell", [](const TransportEnd& end) { return end.link.bell(); });

  module.def("grpc_target", [](const nb::bytes& request) {
    const auto [model, version] = grpc_target(view(request));
    return std::pair(as_bytes(model), as_bytes(version));
  });
}

}  // namespace embserve::bindings
