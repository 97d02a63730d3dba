// The arguments of an embedding lookup. The CPU and CUDA kernels both take these same structs.
#pragma once

#include <cstdint>

#include "tables/row_format.h"

namespace embserve {

enum class Pooling : int32_t { kSum, kMean, kNone };

// One feature and the table that it reads. Features that share a table have the same `rows`.
struct alignas(16) Feature {
  // Null if another device or a shard holds the table. The lookup then skips the feature.
  const uint8_t* rows;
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

// A borrowed array of int64 if `wide` is set, and otherwise of int32.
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

// Kernels check the ids and offsets, and trust all other fields. They keep no pointer after a call.
struct LookupCall {
  const Feature* features;
  int32_t feature_count;
  int64_t batch;      // The largest number of bags that any feature has.
  const Slot* slots;  // If null, each feature has `batch` bags and writes at its own `column`.

  Indices ids;  // All ids of the first feature, then all of the second, and so on.
  int64_t id_count;
  bool spare_ids;  // Whether the last offset may fall short of `id_count`.
  Indices offsets;
  const float* weights;  // One for each id, or null.

  // The result of bag b goes to row b of `out`, starting at its slot's column. An unpooled bag's
  // embeddings go there side by side, and must fit. If `out_stride` is 0, all features must be
  // unpooled and equally wide, and the embedding of id i goes to row i.
  float* out;
  int64_t out_stride;

  EMBSERVE_INLINE Slot slot(int feature) const {
    return slots ? slots[feature] : Slot{feature * batch, batch, features[feature].column};
  }

  EMBSERVE_INLINE float* first_row(const Slot& slot, int64_t bag) const {
    return out_stride ? out + bag * out_stride + slot.column : out;
  }

  // Returns the output address of the bag that comes `bags_on` bags after `first_row`'s bag.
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
