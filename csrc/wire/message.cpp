#include "wire/message.h"

#include <algorithm>

#include "base/error.h"
#include "wire/tensor_data.h"

namespace embserve {
namespace {

// Reads an object and skips its null members, since clients write null for fields they leave out.
template <class Member>
void members(JsonReader& json, Member&& member) {
  json.object([&](std::string_view key) {
    if (json.peek() != 'n' || !json.literal("null")) member(key);
  });
}

std::string read_string(JsonReader& json, std::string_view what) {
  if (json.peek() != '"') bad_input(what, " must be a string");
  return json.string();
}

std::optional<int64_t> try_read_count(JsonReader& json) {
  const bool unquoted = json.at_number();
  const std::optional<WholeNumber> number = json.whole_number();
  if (!unquoted || !number || number->negative || !number->fits_int64()) return std::nullopt;
  return static_cast<int64_t>(number->magnitude);
}

void skip_unless_unsupported(JsonReader& json, std::string_view name) {
  require_ignorable(name);
  json.skip();
}

class MessageReader {
 public:
  MessageReader(std::string_view body, size_t json_bytes, const MessageLimits& limits)
      : json_(body.substr(0, json_bytes), limits.max_depth),
        binary_(body.substr(json_bytes)),
        limits_(limits) {}

  Message read() && {
    bool has_inputs = false;
    members(json_, [&](std::string_view key) {
      if (key == "inputs") {
        has_inputs = true;
        json_.array([&] { read_input(); });
      } else if (key == "outputs") {
        json_.array([&] { read_output(); });
      } else if (key == "parameters") {
        read_parameters(json_, message_.options);
      } else if (key == "id") {
        message_.options.id = read_string(json_, "the request's id");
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
  std::optional<Shape> try_read_shape() {
    if (json_.peek() != '[') {
      json_.skip();
      return std::nullopt;
    }
    std::optional<Shape> shape = Shape();
    json_.array([&] {
      const std::optional<int64_t> dim = try_read_count(json_);
      if (shape && dim && shape->rank() < Shape::kMaxRank) {
        shape->append(*dim);
      } else {
        shape.reset();
      }
    });
    return shape;
  }

  void read_output() {
    if (message_.options.outputs.size() == limits_.max_tensors) {
      bad_input("the request lists more outputs than the model has");
    }
    WantedOutput& output = message_.options.outputs.emplace_back();
    members(json_, [&](std::string_view key) {
      if (key == "name") {
        output.name = read_string(json_, "an output's name");
      } else if (key == "parameters") {
        members(json_, [&](std::string_view name) {
          if (name != "binary_data") return skip_unless_unsupported(json_, name);
          output.binary = read_flag(json_, name);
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
    std::optional<JsonReader> data;          // Where the data starts, so that it can be read later.
    std::optional<TensorView> read_at_once;  // Set if the name, type and shape preceded the data.
  };

  void read_input() {
    if (message_.tensors.size() == limits_.max_tensors) {
      bad_input("the request lists more inputs than the model takes");
    }
    InputFields input;
    members(json_, [&](std::string_view key) {
      if (key == "data") {
        input.data = json_;
        input.read_at_once.reset();
        if (input.name.empty() || input.datatype.empty() || !input.shape) return json_.skip();
        input.read_at_once = read_tensor_data(json_, describe(input), limits_.max_ids, message_);
        return;
      }
      if (key == "name") {
        input.name = message_.texts.emplace_front(read_string(json_, "an input's name"));
      } else if (key == "datatype") {
        input.datatype = read_string(json_, "an input's datatype");
      } else if (key == "shape") {
        input.shape = try_read_shape();
      } else if (key == "parameters") {
        return members(json_, [&](std::string_view name) {
          if (name != "binary_data_size") return skip_unless_unsupported(json_, name);
          input.binary_bytes = read_count(json_, name, 0);
        });
      } else {
        return json_.skip();
      }
      input.read_at_once.reset();  // A repeated key replaces the earlier one.
    });
    message_.tensors.push_back(complete(input));
  }

  static TensorView describe(const InputFields& input) {
    return describe_input(input.name, input.datatype, input.shape);
  }

  TensorView complete(InputFields& input) {
    const TensorView tensor = input.read_at_once ? *input.read_at_once : describe(input);
    if (input.data && input.binary_bytes && tensor.count() > 0) {
      bad_input("input ", quote(input.name), " has both data and binary_data_size: send one");
    }
    if (input.binary_bytes) return from_binary(tensor, *input.binary_bytes);
    if (input.read_at_once) return tensor;
    if (input.data) return read_tensor_data(*input.data, tensor, limits_.max_ids, message_);
    if (tensor.count() > 0) bad_input("input ", quote(input.name), " has no 'data'");
    return tensor;
  }

  TensorView from_binary(TensorView tensor, int64_t bytes) {
    if (bytes > std::ssize(binary_)) {
      bad_input("input ", quote(tensor.name), " has a binary_data_size of ", bytes, ", but only ",
                binary_.size(), " bytes are left after Inference-Header-Content-Length");
    }
    message_.take_binary(tensor, binary_.substr(0, bytes), limits_.max_ids);
    binary_.remove_prefix(bytes);
    return tensor;
  }

  JsonReader json_;
  std::string_view binary_;  // The binary data that no tensor has claimed yet.
  const MessageLimits& limits_;
  Message message_;
};

}  // namespace

TensorView describe_input(std::string_view name, std::string_view datatype,
                          const std::optional<Shape>& shape) {
  if (name.empty()) bad_input("every input needs a 'name'");
  const std::optional<DType> dtype = dtype_named(datatype);
  if (!dtype) {
    bad_input("input ", quote(name), " needs a 'datatype' such as INT64 or FP32",
              datatype.empty() ? "" : ", not " + quote(datatype));
  }
  if (!shape) {
    bad_input("input ", quote(name), " needs a 'shape': an array of up to ", Shape::kMaxRank,
              " whole numbers, none negative");
  }
  return {name, *dtype, *dtype, *shape, nullptr};
}

void require_ignorable(std::string_view name) {
  if (name.starts_with("shared_memory_") || name == "classification") {
    bad_input("the parameter ", quote(name), " is not supported: remove it");
  }
}

bool read_flag(JsonReader& json, std::string_view what) {
  if (json.literal("true")) return true;
  if (!json.literal("false")) bad_input(quote(what), " must be true or false");
  return false;
}

int64_t read_count(JsonReader& json, std::string_view what, int64_t lowest) {
  const std::optional<int64_t> count = try_read_count(json);
  if (!count || *count < lowest) {
    bad_input(quote(what), " must be a whole number, ", lowest, " or more");
  }
  return *count;
}

Nanos deadline_for(const RequestOptions& options, Nanos opened) {
  constexpr int64_t kLongestTimeoutUs = int64_t{86'400} * 1'000'000;
  return options.timeout_us ? opened + std::min(options.timeout_us, kLongestTimeoutUs) * 1000
                            : INT64_MAX;
}

bool read_parameter(JsonReader& json, std::string_view name, RequestOptions& options) {
  if (name == "binary_data_output") {
    options.binary_outputs = read_flag(json, name);
  } else if (name == "trace") {
    options.trace = read_flag(json, name);
  } else if (name == "explain") {
    options.explain = read_flag(json, name);
  } else if (name == "timeout") {
    options.timeout_us = read_count(json, name, 0);
  } else if (name == "top_k") {
    options.top_k = read_count(json, name, 1);
  } else if (name == "top_k_by") {
    options.top_k_by = read_string(json, "'top_k_by'");
  } else {
    return false;
  }
  return true;
}

void read_parameters(JsonReader& json, RequestOptions& options) {
  members(json, [&](std::string_view name) {
    if (!read_parameter(json, name, options)) skip_unless_unsupported(json, name);
  });
}

RequestOptions read_options(std::string_view body, int json_depth, bool at_top) {
  RequestOptions options;
  try {
    JsonReader json(body, json_depth);
    members(json, [&](std::string_view name) {
      if (name == "parameters") return read_parameters(json, options);
      if (!at_top || !read_parameter(json, name, options)) json.skip();
    });
  } catch (const RequestError&) {
    // Decoding the request will report the error.
  }
  return options;
}

size_t Message::tensor_bytes() const {
  size_t bytes = 0;
  for (const TensorView& tensor : tensors) bytes += tensor.count() * size_of(tensor.dtype);
  return bytes;
}

const std::byte* Message::keep(std::span<const std::byte> bytes) {
  std::ranges::copy(bytes, buffers.emplace_back(bytes.size()).data());
  return buffers.back().data();
}

std::string_view Message::keep_text(std::string_view text) {
  if (spare_text.size() < text.size()) {
    const size_t size = text.size() + 1024;
    spare_text = {reinterpret_cast<char*>(buffers.emplace_back(size).data()), size};
  }
  char* const first = spare_text.data();
  spare_text = spare_text.subspan(text.copy(first, text.size()));
  return {first, text.size()};
}

std::string_view Message::read_text(JsonReader& json) {
  std::string unescaped;
  const std::string_view read = json.string(unescaped);
  return unescaped.empty() ? read : std::string_view(texts.emplace_front(std::move(unescaped)));
}

void Message::unpack_strings(TensorView& tensor, std::string_view packed) {
  constexpr size_t kLengthBytes = sizeof(uint32_t);
  std::vector<std::string_view> strings;
  strings.reserve(std::min<size_t>(tensor.count(), packed.size() / kLengthBytes));
  while (std::ssize(strings) < tensor.count() && packed.size() >= kLengthBytes) {
    const size_t length = read_unaligned<uint32_t>(packed.data());
    if (length > packed.size() - kLengthBytes) break;
    strings.push_back(packed.substr(kLengthBytes, length));
    packed.remove_prefix(kLengthBytes + length);
  }
  if (std::ssize(strings) != tensor.count() || !packed.empty()) {
    bad_input("input ", quote(tensor.name), " is BYTES of shape ", tensor.shape.to_string(),
              ", so its binary data must be that many strings, each after its 4-byte length");
  }
  tensor.data = keep(std::as_bytes(std::span(strings)));
}

void Message::take_binary(TensorView& tensor, std::string_view bytes, int64_t max_ids) {
  if (tensor.dtype == DType::kBytes) {
    check_id_count(tensor, max_ids);
    return unpack_strings(tensor, bytes);
  }
  const int size = size_of(tensor.dtype);
  if (bytes.size() % size != 0 || std::ssize(bytes) / size != tensor.count()) {
    bad_input("input ", quote(tensor.name), " is ", name_of(tensor.dtype), " of shape ",
              tensor.shape.to_string(), ", which doesn't match its ",
              options.as_protobuf ? "raw_input_contents' size" : "binary_data_size", " of ",
              bytes.size());
  }
  tensor.data = reinterpret_cast<const std::byte*>(bytes.data());
}

Message read_message(std::string_view body, size_t json_bytes, const MessageLimits& limits) {
  if (json_bytes > body.size()) {
    throw RequestError(ErrorKind::kMalformed,
                       text("Inference-Header-Content-Length is ", json_bytes,
                            ", but the body has only ", body.size(), " bytes"));
  }
  return MessageReader(body, json_bytes, limits).read();
}

}  // namespace embserve
