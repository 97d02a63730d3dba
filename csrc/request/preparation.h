// From an input as applications hold it to what the model was trained on.
#pragma once

#include "base/buffer.h"
#include "schema/schema.h"

namespace embserve {

// An input's new values, in memory of their own.
struct Prepared {
  TensorView values;
  std::optional<TensorView> weights;
  std::vector<int64_t> offsets;  // From 0.
  Buffer<std::byte> value_memory;
  Buffer<float> weight_memory;
};

// Maps values to ids, applies the policy for unknown ones, and cuts and pads each row. The ids are
// flat. `offsets` divide the values into rows, and need not start at 0. Throws a RequestError.
Prepared prepare_ids(const Schema& schema, const InputSpec& spec, const TensorView& values,
                     const std::optional<TensorView>& weights, std::span<const int64_t> offsets);

// Fills, clips, takes logarithms and standardizes, in that order. Throws a RequestError.
Prepared prepare_numbers(const InputSpec& spec, const TensorView& values);

}  // namespace embserve
