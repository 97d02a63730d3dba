// Parses the body of an Open Inference Protocol request, without knowing the model.
#pragma once

#include <forward_list>
#include <optional>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/tensor.h"
#include "request/inputs.h"
#include "wire/json_reader.h"

namespace embserve {

struct WantedOutput {
  std::string name;
  std::optional<bool> binary;
};

struct RequestOptions {
  std::optional<std::string> id;
  std::vector<WantedOutput> outputs;  // Empty means all outputs.
  bool binary_outputs = false;
  bool trace = false;
  bool explain = false;
  int64_t timeout_us = 0;  // 0 means no timeout.
  int64_t top_k = 0;       // 0 means all rows, in the request's order.
  std::string top_k_by;
  bool as_predictions = false;  // Whether to reply row by row, as `:predict` does.
  bool as_protobuf = false;     // Whether to reply with gRPC's ModelInferResponse.
};

// Returns the time on the monotonic clock at which the timeout passes, or INT64_MAX.
Nanos deadline_for(const RequestOptions& options, Nanos opened);

// These read the value of the key `what`, and throw a RequestError if it has another type.
bool read_flag(JsonReader& json, std::string_view what);
int64_t read_count(JsonReader& json, std::string_view what, int64_t lowest);

// Throws if ignoring the parameter would give an answer that was not asked for.
void require_ignorable(std::string_view name);
// Reads the value of a request parameter. For an unknown `name`, reads nothing and returns false.
bool read_parameter(JsonReader& json, std::string_view name, RequestOptions& options);
void read_parameters(JsonReader& json, RequestOptions& options);
// Reads only the parameters of any request's JSON, which with `at_top` may also be outside the
// member `parameters`. It stops at the first error, and throws nothing.
RequestOptions read_options(std::string_view body, int json_depth, bool at_top);

// A parsed request. Its tensors point into the message's own buffers, or into the body.
struct Message : Reading {
  // These three return memory that stays valid while both the message and the body exist.
  const std::byte* keep(std::span<const std::byte> bytes);
  std::string_view keep_text(std::string_view text);
  std::string_view read_text(JsonReader& json);
  // Points a BYTES tensor at the strings in `packed`, where each string follows its 4-byte length.
  void unpack_strings(TensorView& tensor, std::string_view packed);
  // Points a tensor of any type at its binary data, after checking the data's size.
  void take_binary(TensorView& tensor, std::string_view bytes, int64_t max_ids);

  size_t tensor_bytes() const;

  RequestOptions options;
  std::vector<TensorView> tensors;
  // Each row's key in the catalog, if the key is no input of the model. A row may have none.
  std::vector<std::optional<std::string_view>> keys;
  std::forward_list<std::string> texts;
  std::vector<Buffer<std::byte>> buffers;
  std::span<char> spare_text;  // The unused end of one of the buffers.
  // If set, an output that isn't finite doesn't fail the request, whose caller checks each row.
  bool checks_rows_itself = false;
};

struct MessageLimits {
  int max_depth;
  size_t max_tensors;
  int64_t max_ids;  // The most ids in one tensor. It is checked before reading, to bound memory.
};

// Checks what a request says of an input, and returns the tensor without its data.
TensorView describe_input(std::string_view name, std::string_view datatype,
                          const std::optional<Shape>& shape);

// `json_bytes` is the length of the leading JSON, after which come the binary tensors.
Message read_message(std::string_view body, size_t json_bytes, const MessageLimits& limits);

}  // namespace embserve
