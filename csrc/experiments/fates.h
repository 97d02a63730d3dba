// Finds what became of each value that a request sent. Explanations and input counters both use it.
#pragma once

#include "request/inputs.h"

namespace embserve {

enum class Fate : uint8_t {
  kUsed,
  kUnknown,  // It is in no vocabulary, or outside its table.
  kClipped,  // A number was moved to its bound, or a list was cut off before this value.
  kFilled,   // It wasn't finite, so the input's fill value took its place.
};

// Returns a fate for each of `inputs.sent(input)`'s values.
std::vector<Fate> fates_of(const Inputs& inputs, int input);

// Whether the input's values name rows of a table. If they don't, they are numbers.
bool names_rows(const InputSpec& spec);
// Whether the feature takes its ids from the input, or from a padded view of it.
bool reads(const Schema& schema, const FeatureSpec& feature, int input);
// Returns the ids that a feature computes from its source, before its policy for unknown ids.
std::vector<int64_t> ids_for(const FeatureSpec& feature, const TensorView& source);

}  // namespace embserve
