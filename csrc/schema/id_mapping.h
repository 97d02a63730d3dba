#pragma once

#include <vector>

#include "base/tensor.h"
#include "schema/vocabulary.h"

namespace embserve {

// Turns an input's raw values into ids. A mapping that needs text reads a whole number as its
// decimal digits, and a modulus reads a string of digits as a number.
struct IdMapping {
  static constexpr int64_t kUnknown = Vocabulary::kAbsent;
  enum Kind { kRange, kVocabulary, kHash, kModulus, kHexModulus, kBuckets };
  enum Hash { kXxh64, kMurmur3, kSklearn, kSpark, kFarmhash64 };

  // Writes an id for each value, or kUnknown. Throws a RequestError for a value of the wrong type.
  void apply(const TensorView& values, int64_t* ids) const;

  // Explains why the value at `index` got no id, as the end of an error message.
  std::string why_unknown(const TensorView& values, int64_t index) const;

  // Returns the id for the unknown value at `index`. The mapping must have `defaults`.
  int64_t default_for(const TensorView& values, int64_t index) const;

  // Whether `apply` would throw for this text, since it must be a hexadecimal number and isn't.
  bool refuses_as_hex(std::string_view value) const;

  const char* name() const;
  bool takes_text() const { return kind != kRange && kind != kBuckets; }

  Kind kind = kRange;
  int64_t first_id = 0;  // The offset that is added to a hash, a remainder or a bucket's index.
  int64_t size = 1;      // The number of ids that a range, a hash or a modulus can give.
  Hash hash = kXxh64;
  uint32_t seed = 0;
  std::shared_ptr<Vocabulary> vocabulary = nullptr;
  bool whole_entries = false;  // If set, "017" and "17.0" also match the vocabulary entry "17".
  // If there are any, each is the default id for `default_span` consecutive whole numbers. Numbers
  // beyond those spans take the defaults in turn.
  std::vector<int64_t> defaults = {};
  uint64_t default_span = 1;
  std::vector<double> boundaries = {};
  bool right = false;  // Whether a boundary belongs to the bucket after it.
};

}  // namespace embserve
