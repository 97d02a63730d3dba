// Turns an input's raw values into the ids and scaled numbers that the model was trained on.
#pragma once

#include "base/buffer.h"
#include "schema/schema.h"

namespace embserve {

// An input's prepared values, together with the memory that holds them.
struct Prepared {
  TensorView values;
  std::optional<TensorView> weights;
  std::vector<int64_t> offsets;  // The first offset is 0.
  Buffer<std::byte> value_memory;
  Buffer<float> weight_memory;
};

// Maps values to flat ids, applies the policy for unknown ids, and truncates and pads each row.
// `offsets` divide the values into rows, and need not start at 0. If `is_counted`, unknown
// values count in the metrics. Throws a RequestError.
Prepared prepare_ids(const Schema& schema, const InputSpec& spec, const TensorView& values,
                     const std::optional<TensorView>& weights, std::span<const int64_t> offsets,
                     bool is_counted);

// Makes a view of a bag, with the name and the shape of `form`. Absent weights count as ones.
Prepared prepare_view(BagView::Of of, const TensorView& form, const TensorView& ids,
                      const std::optional<TensorView>& weights, std::span<const int64_t> offsets);

// Fills in non-finite values, clips, takes log1p, and then standardizes. Throws a RequestError.
Prepared prepare_numbers(const InputSpec& spec, const TensorView& values);

}  // namespace embserve
