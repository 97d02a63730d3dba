#pragma once

#include <vector>

#include "base/tensor.h"
#include "schema/vocabulary.h"

namespace embserve {

// How the values that an application holds become ids. Where text is wanted, a whole number stands
// for its decimal digits, and the other way round.
struct IdMapping {
  static constexpr int64_t kUnknown = Vocabulary::kAbsent;
  enum Kind { kRange, kVocabulary, kXxh64, kMurmur3, kModulus, kBuckets };

  // Writes an id for each value, or kUnknown. Throws a RequestError for a value of the wrong type.
  void apply(const TensorView& values, int64_t* ids) const;

  // The end of a message about a value that got no id.
  std::string why_unknown(const TensorView& values, int64_t index) const;

  const char* name() const;
  bool takes_text() const { return kind != kRange && kind != kBuckets; }

  Kind kind = kRange;
  int64_t first_id = 0;  // Added to a hash, a remainder or a bucket.
  int64_t size = 1;      // Of a range, and what a hash or a modulus divides by.
  uint32_t seed = 0;
  std::shared_ptr<const Vocabulary> vocabulary = nullptr;
  bool whole_entries = false;  // Then "017" and "17.0" are the entry 17 too.
  std::vector<double> boundaries = {};
  bool right = false;  // Whether a boundary belongs to the bucket after it.
};

}  // namespace embserve
