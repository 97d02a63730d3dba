#pragma once

#include "wire/message.h"

namespace embserve {

// Reads the `data` array of a tensor whose name, declared type and shape are known, flat or nested.
// Points the tensor at memory that the message keeps, and sets the type that it holds.
void read_tensor_data(JsonReader& json, TensorView& tensor, int64_t max_ids, Message& message);

// Before they are read, to bound memory.
void check_id_count(const TensorView& tensor, int64_t max_ids);

}  // namespace embserve
