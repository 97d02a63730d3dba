// Sends the usual reply to an HTTP request without running any Python. `DirectRequest` in
// serving/link.py describes the request's object. Everything here needs the GIL.
#pragma once

#include "bindings/bindings.h"
#include "link/frame.h"

namespace embserve::bindings {

class HttpReplies {
 public:
  // Returns the whole HTTP message for a frame that holds all of a reply. Returns None if Python
  // has more to do than to send a success.
  nb::object format(nb::handle request, const Frame& frame) {
    const auto [request_id, cause, model, version] = frame.texts;
    const auto is_set = [&](const nb::object& name) { return nb::cast<bool>(request.attr(name)); };
    if (!cause.empty() || frame.size || !is_set(keep_alive_) || is_set(disconnected_) ||
        is_set(has_follower_)) {
      return nb::none();
    }
    message_ = "HTTP/1.1 200 OK\r\n";
    for (const nb::handle header : nb::cast<nb::list>(request.attr(default_headers_))) {
      add(view(nb::cast<nb::bytes>(header[0])), view(nb::cast<nb::bytes>(header[1])));
    }
    add("content-type", frame.json_bytes ? "application/octet-stream" : "application/json");
    if (frame.json_bytes) add("inference-header-content-length", std::to_string(frame.json_bytes));
    add("content-length", std::to_string(frame.payload.size()));
    add("x-request-id", request_id);
    add("x-model-version", version);
    message_.append("\r\n").append(frame.payload);
    return nb::bytes(message_.data(), message_.size());
  }

  // If the write fails, this ends only that request's connection.
  void send(nb::handle request, nb::handle message) const {
    try {
      request.attr(transport_).attr(write_)(message);
      request.attr(response_complete_) = true;
    } catch (nb::python_error& error) {
      request.attr("fail")(error.value());
    }
  }

 private:
  static nb::object name(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }

  void add(std::string_view header, std::string_view value) {
    message_.append(header).append(": ").append(value).append("\r\n");
  }

  std::string message_;
  const nb::object keep_alive_ = name("keep_alive"), disconnected_ = name("disconnected"),
                   has_follower_ = name("has_follower"), default_headers_ = name("default_headers"),
                   transport_ = name("transport"), write_ = name("write"),
                   response_complete_ = name("response_complete");
};

}  // namespace embserve::bindings
