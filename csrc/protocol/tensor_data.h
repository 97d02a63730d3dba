#pragma once

#include "base/buffer.h"
#include "base/tensor.h"
#include "protocol/json_reader.h"

namespace embserve {

// Reads the `data` array of a tensor whose name, declared type and shape are known, flat or nested.
// Points the tensor at the returned memory, and sets the type that it holds.
Buffer<std::byte> read_tensor_data(JsonReader& json, TensorView& tensor, int64_t max_integers);

}  // namespace embserve
