// What a lookup is asked to do. The CPU and CUDA kernels both take exactly this.
#pragma once

#include <cstdint>

#include "tables/row_format.h"

namespace embserve {

enum class Pooling : int32_t { kSum, kMean, kNone };

// One feature's view of its table. Features that share a table share `rows`.
struct alignas(16) Feature {
  const uint8_t* rows;  // Null if another device holds the table: the feature is then left alone.
  int64_t row_count;
  int64_t column;  // The sum of the earlier features' widths.
  int32_t dim;
  int32_t row_bytes;
  RowType type;
  Pooling pooling;
};

// Where one feature's bags are among a call's offsets, and where its results go.
struct Slot {
  int64_t first_bag;
  int64_t bag_count;
  int64_t column;
};

// An array of int32 or int64.
struct Indices {
  const void* data;
  bool wide;

  EMBSERVE_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }

  EMBSERVE_INLINE Indices from(int64_t i) const {
    return {static_cast<const char*>(data) + i * (wide ? 8 : 4), wide};
  }
};

enum class LookupStatus : int32_t { kOk, kBadId, kBadOffsets };

// Ids and offsets are not trusted; everything else is. Nothing here outlives the call.
struct LookupCall {
  const Feature* features;
  int32_t feature_count;
  int64_t batch;      // The most bags that any feature has.
  const Slot* slots;  // Null means `batch` bags for each feature, and the features' own columns.

  Indices ids;  // Feature-major.
  int64_t id_count;
  bool spare_ids;  // Whether the last offset may fall short of `id_count`.
  Indices offsets;
  const float* weights;  // One for each id, or null.

  // A bag's result goes to its row of `out`, at its slot's column; an unpooled bag's rows go there
  // side by side, and must fit. With a stride of 0 all features are unpooled and equally wide, and
  // id i gives row i.
  float* out;
  int64_t out_stride;

  EMBSERVE_INLINE Slot slot(int feature) const {
    return slots ? slots[feature] : Slot{feature * batch, batch, features[feature].column};
  }

  EMBSERVE_INLINE float* first_row(const Slot& slot, int64_t bag) const {
    return out_stride ? out + bag * out_stride + slot.column : out;
  }

  // Where the results go of a bag that lies `bags_on` after the one given to `first_row`.
  EMBSERVE_INLINE float* destination(float* first_row, int64_t bags_on, int64_t first_id,
                                     int32_t dim) const {
    return first_row + (out_stride ? bags_on * out_stride : first_id * dim);
  }

  EMBSERVE_INLINE bool holds_ids(int64_t begin, int64_t end) const {
    return 0 <= begin && begin <= end && end <= id_count;
  }

  EMBSERVE_INLINE bool offsets_cover_ids() const {
    const Slot last = slot(feature_count - 1);
    const int64_t end = offsets[last.first_bag + last.bag_count];
    return offsets[0] == 0 && (end == id_count || spare_ids);
  }
};

}  // namespace embserve
