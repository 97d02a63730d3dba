// The body of an Open Inference Protocol request, read without reference to any model.
#pragma once

#include <forward_list>
#include <optional>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "base/tensor.h"
#include "wire/json_reader.h"

namespace embserve {

struct WantedOutput {
  std::string name;
  std::optional<bool> binary;
};

struct RequestOptions {
  std::optional<std::string> id;
  std::vector<WantedOutput> outputs;  // Empty means all.
  bool binary_outputs = false;
  bool trace = false;
  int64_t timeout_us = 0;  // 0 means none.
  int64_t top_k = 0;       // 0 means all rows, in their own order.
  std::string top_k_by;
  bool as_predictions = false;  // The reply of `:predict`, row by row.
};

// Reads the value of one request parameter, if it is one that we know, or an object of them.
bool read_parameter(JsonReader& json, std::string_view name, RequestOptions& options);
void read_parameters(JsonReader& json, RequestOptions& options);

// Its tensors borrow from it and from the body.
struct Message {
  // Each returns memory that lasts as long as the message and the body.
  const std::byte* keep(std::span<const std::byte> bytes);
  std::string_view read_text(JsonReader& json);
  // Points a BYTES tensor at strings that each follow a 4-byte length, and must fill `packed`.
  void unpack_strings(TensorView& tensor, std::string_view packed);

  RequestOptions options;
  std::vector<TensorView> tensors;
  int64_t rows = 1;  // If no tensor has more.
  bool raw = true;   // Or else the tensors are already as the model reads them.
  std::forward_list<std::string> texts;
  std::vector<Buffer<std::byte>> buffers;
};

struct MessageLimits {
  int max_depth;
  size_t max_tensors;
  int64_t max_ids;  // In one tensor. Checked before they are read, to bound memory.
};

// `json_bytes` is the length of the leading JSON, after which come the binary tensors.
Message read_message(std::string_view body, size_t json_bytes, const MessageLimits& limits);

}  // namespace embserve
