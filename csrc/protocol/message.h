// The body of an Open Inference Protocol request, read without reference to any model.
#pragma once

#include <forward_list>
#include <optional>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "base/tensor.h"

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
};

// Its tensors borrow from it and from the body.
struct Message {
  RequestOptions options;
  std::vector<TensorView> tensors;
  std::forward_list<std::string> names;
  std::vector<Buffer<std::byte>> numbers;
};

struct MessageLimits {
  int max_depth;
  size_t max_tensors;
  int64_t max_integers;  // In one tensor. Checked before they are read, to bound memory.
};

// `json_bytes` is the length of the leading JSON, after which come the binary tensors.
Message read_message(std::string_view body, size_t json_bytes, const MessageLimits& limits);

}  // namespace embserve
