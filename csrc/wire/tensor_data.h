// Reads the JSON `data` of one tensor in an Open Inference Protocol request.
#pragma once

#include "wire/message.h"

namespace embserve {

// Reads a flat or nested array, for a tensor whose name, declared type and shape are known. Returns
// the tensor with its `dtype` and `data` set. The message owns the data.
TensorView read_tensor_data(JsonReader& json, TensorView tensor, int64_t max_ids, Message& message);

// Throws a RequestError if the shape has too many ids. Call this before allocating memory for them.
void check_id_count(const TensorView& tensor, int64_t max_ids);

}  // namespace embserve
