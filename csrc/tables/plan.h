#pragma once

#include <stdexcept>
#include <vector>

#include "tables/lookup.h"

namespace embserve {

// Describes a set of features once, so that each lookup can reuse it. The tables must outlive it.
class LookupPlan {
 public:
  void add(const void* rows, int64_t row_count, int64_t dim, RowType type, Pooling pooling) {
    if (row_count < 0 || dim < 1 || dim > kMaxDim) {
      throw std::invalid_argument("a table's width must be between 1 and 1048576");
    }
    features_.push_back({static_cast<const uint8_t*>(rows), row_count, width_,
                         static_cast<int32_t>(dim), static_cast<int32_t>(row_bytes_of(type, dim)),
                         type, pooling});
    width_ += dim;
  }

  const std::vector<Feature>& features() const { return features_; }
  int64_t width() const { return width_; }

 private:
  static constexpr int64_t kMaxDim = 1 << 20;

  std::vector<Feature> features_;
  int64_t width_ = 0;
};

}  // namespace embserve
