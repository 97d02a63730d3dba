#include "protocol/message.h"

#include "base/error.h"
#include "protocol/json_reader.h"
#include "protocol/tensor_data.h"

namespace embserve {
namespace {

class MessageReader {
 public:
  MessageReader(std::string_view body, size_t json_bytes, const MessageLimits& limits)
      : json_(body.substr(0, json_bytes), limits.max_depth),
        binary_(body.substr(json_bytes)),
        limits_(limits) {}

  Message read() && {
    bool has_inputs = false;
    members([&](std::string_view key) {
      if (key == "inputs") {
        has_inputs = true;
        json_.array([&] { read_input(); });
      } else if (key == "outputs") {
        json_.array([&] { read_output(); });
      } else if (key == "parameters") {
        members([&](std::string_view name) { read_parameter(name); });
      } else if (key == "id") {
        message_.options.id = read_string("the request's id");
      } else {
        json_.skip();
      }
    });
    json_.finish();
    if (!has_inputs) bad_input("the request has no 'inputs'");
    if (!binary_.empty()) {
      bad_input("the body ends with ", binary_.size(), " bytes that no binary_data_size claims");
    }
    return std::move(message_);
  }

 private:
  // Clients write null for what they leave out.
  template <class Member>
  void members(Member&& member) {
    json_.object([&](std::string_view key) {
      if (json_.peek() != 'n' || !json_.literal("null")) member(key);
    });
  }

  std::string read_string(std::string_view what) {
    if (json_.peek() != '"') bad_input(what, " must be a string");
    return json_.string();
  }

  bool read_flag(std::string_view what) {
    if (json_.literal("true")) return true;
    if (!json_.literal("false")) bad_input(quote(what), " must be true or false");
    return false;
  }

  std::optional<int64_t> try_read_count() {
    if (!json_.at_number()) {
      json_.skip();
      return std::nullopt;
    }
    JsonNumber number = json_.number();
    if (!number.make_whole() || number.negative || number.magnitude > INT64_MAX)
      return std::nullopt;
    return static_cast<int64_t>(number.magnitude);
  }

  int64_t read_count(std::string_view what, int64_t lowest) {
    const std::optional<int64_t> count = try_read_count();
    if (!count || *count < lowest) {
      bad_input(quote(what), " must be a whole number, ", lowest, " or more");
    }
    return *count;
  }

  std::optional<Shape> try_read_shape() {
    if (json_.peek() != '[') {
      json_.skip();
      return std::nullopt;
    }
    std::optional<Shape> shape = Shape();
    json_.array([&] {
      const std::optional<int64_t> dim = try_read_count();
      if (shape && dim && shape->rank() < Shape::kMaxRank) {
        shape->append(*dim);
      } else {
        shape.reset();
      }
    });
    return shape;
  }

  // Ignoring these would give an answer other than the one asked for.
  void skip_unless_unsupported(std::string_view name) {
    if (name.starts_with("shared_memory_") || name == "classification") {
      bad_input("the parameter ", quote(name), " is not supported: remove it");
    }
    json_.skip();
  }

  void read_parameter(std::string_view name) {
    RequestOptions& options = message_.options;
    if (name == "binary_data_output") {
      options.binary_outputs = read_flag(name);
    } else if (name == "trace") {
      options.trace = read_flag(name);
    } else if (name == "timeout") {
      options.timeout_us = read_count(name, 0);
    } else if (name == "top_k") {
      options.top_k = read_count(name, 1);
    } else if (name == "top_k_by") {
      options.top_k_by = read_string("'top_k_by'");
    } else {
      skip_unless_unsupported(name);
    }
  }

  void read_output() {
    if (message_.options.outputs.size() == limits_.max_tensors) {
      bad_input("the request lists more outputs than the model has");
    }
    WantedOutput& output = message_.options.outputs.emplace_back();
    members([&](std::string_view key) {
      if (key == "name") {
        output.name = read_string("an output's name");
      } else if (key == "parameters") {
        members([&](std::string_view name) {
          if (name != "binary_data") return skip_unless_unsupported(name);
          output.binary = read_flag(name);
        });
      } else {
        json_.skip();
      }
    });
  }

  struct InputFields {
    std::string_view name;
    std::string datatype;
    std::optional<Shape> shape;
    std::optional<int64_t> binary_bytes;
    std::optional<JsonReader> data;  // Where to come back to, if the data came before the rest.
    std::optional<TensorView> read_at_once;
  };

  void read_input() {
    if (message_.tensors.size() == limits_.max_tensors) {
      bad_input("the request lists more inputs than the model takes");
    }
    InputFields input;
    members([&](std::string_view key) {
      if (key == "data") {
        input.data = json_;
        input.read_at_once.reset();
        if (input.name.empty() || input.datatype.empty() || !input.shape) return json_.skip();
        input.read_at_once = from_json(json_, describe(input));
        return;
      }
      if (key == "name") {
        input.name = message_.names.emplace_front(read_string("an input's name"));
      } else if (key == "datatype") {
        input.datatype = read_string("an input's datatype");
      } else if (key == "shape") {
        input.shape = try_read_shape();
      } else if (key == "parameters") {
        return members([&](std::string_view name) {
          if (name != "binary_data_size") return skip_unless_unsupported(name);
          input.binary_bytes = read_count(name, 0);
        });
      } else {
        return json_.skip();
      }
      input.read_at_once.reset();  // A repeated key replaces the earlier one.
    });
    message_.tensors.push_back(complete(input));
  }

  static TensorView describe(const InputFields& input) {
    if (input.name.empty()) bad_input("every input needs a 'name'");
    const std::optional<DType> dtype = dtype_named(input.datatype);
    if (!dtype) {
      bad_input("input ", quote(input.name), " needs a 'datatype' such as INT64 or FP32",
                input.datatype.empty() ? "" : ", not " + quote(input.datatype));
    }
    if (!input.shape) {
      bad_input("input ", quote(input.name), " needs a 'shape': an array of up to ",
                Shape::kMaxRank, " whole numbers, none negative");
    }
    return {input.name, *dtype, *dtype, *input.shape, nullptr};
  }

  TensorView complete(InputFields& input) {
    const TensorView tensor = input.read_at_once ? *input.read_at_once : describe(input);
    if (input.data && input.binary_bytes && tensor.count() > 0) {
      bad_input("input ", quote(input.name), " has both data and binary_data_size: send one");
    }
    if (input.binary_bytes) return from_binary(tensor, *input.binary_bytes);
    if (input.read_at_once) return tensor;
    if (input.data) return from_json(*input.data, tensor);
    if (tensor.count() > 0) bad_input("input ", quote(input.name), " has no 'data'");
    return tensor;
  }

  TensorView from_json(JsonReader& json, TensorView tensor) {
    message_.numbers.push_back(read_tensor_data(json, tensor, limits_.max_integers));
    return tensor;
  }

  TensorView from_binary(TensorView tensor, int64_t bytes) {
    if (bytes > std::ssize(binary_)) {
      bad_input("input ", quote(tensor.name), " has a binary_data_size of ", bytes, ", but only ",
                binary_.size(), " bytes are left after Inference-Header-Content-Length");
    }
    const int size = size_of(tensor.dtype);
    if (size && (bytes % size != 0 || bytes / size != tensor.count())) {
      bad_input("input ", quote(tensor.name), " is ", name_of(tensor.dtype), " of shape ",
                tensor.shape.to_string(), ", which doesn't match its binary_data_size of ", bytes);
    }
    tensor.data = reinterpret_cast<const std::byte*>(binary_.data());
    binary_.remove_prefix(bytes);
    return tensor;
  }

  JsonReader json_;
  std::string_view binary_;  // What no tensor has claimed yet.
  const MessageLimits& limits_;
  Message message_;
};

}  // namespace

Message read_message(std::string_view body, size_t json_bytes, const MessageLimits& limits) {
  if (json_bytes > body.size()) {
    throw RequestError(400, "malformed",
                       text("Inference-Header-Content-Length is ", json_bytes,
                            ", but the body has only ", body.size(), " bytes"));
  }
  return MessageReader(body, json_bytes, limits).read();
}

}  // namespace embserve
