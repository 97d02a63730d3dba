// Splits a CUDA lookup into tiles (see tile.h), and assigns one tile to each thread block.
#pragma once

#include "tables/cuda/tile.h"

namespace embserve::cuda {

// Returns how many threads should fit on a multiprocessor, which limits each thread's registers. A
// kernel for one row type needs fewer registers than the kernel for mixed types.
constexpr int resident_threads(int row_type) {
  if (row_type == kMixedTypes) return 768;
  return row_type == static_cast<int>(RowType::kFp32) ? 1536 : 1024;
}

// Returns the number of bags in a tile, starting from one bag for each of a block's thread groups.
// `resident` is the number of blocks that the GPU can run at once.
inline int64_t choose_tile_bags(const LookupCall& call, int64_t groups, int64_t resident) {
  const int64_t bags = call.batch * call.feature_count;
  int64_t tile = groups;
  if (call.id_count <= 2 * bags) {
    // Starting a block costs as much as a very short bag, so each group takes up to four bags.
    while (tile < 4 * groups && bags / (2 * tile) >= resident * 3 / 4) tile *= 2;
  } else if (bags / tile < resident * 9 / 10) {
    // On a partly idle GPU the longest bag sets the time, so let more groups share each bag.
    while (tile > 1 && bags / tile < 2 * resident) tile /= 2;
  }
  return tile;
}

// `host_features` is the host's copy of `call.features`. The call must have at least one feature.
inline Launch plan_launch(const LookupCall& call, const Feature* host_features,
                          LookupStatus* status, int multiprocessors) {
  int row_type = static_cast<int>(host_features[0].type);
  int64_t lanes = 0;
  for (int i = 0; i < call.feature_count; ++i) {
    const Feature& feature = host_features[i];
    const int width = fragment_width(feature.type, feature.row_bytes);
    lanes += least(ceil_div(feature.dim, width), kWarpThreads);
    if (static_cast<int>(feature.type) != row_type) row_type = kMixedTypes;
  }
  const int64_t tile_bags =
      choose_tile_bags(call, int64_t{kBlockThreads} * call.feature_count / lanes,
                       multiprocessors * resident_threads(row_type) / kBlockThreads);
  const int64_t tiles = ceil_div(call.batch, tile_bags);
  return {call,
          status,
          static_cast<int32_t>(tile_bags),
          static_cast<uint32_t>(tiles),
          tiles * call.feature_count + 1,
          row_type};
}

template <RowType kType, class Block>
EMBSERVE_INLINE void run_tile(const Launch& launch, const Feature& feature, const Slot& slot,
                              int64_t first_bag, Block& block) {
  constexpr int kWidth = fragment_width(kType, /*row_bytes=*/16);
  if (fragment_width(kType, feature.row_bytes) == kWidth) {
    Tile<Fragment<kType, kWidth>>(launch, feature, slot, first_bag).run(block);
  } else if constexpr (!is_quantized(kType)) {
    Tile<Fragment<kType, 1>>(launch, feature, slot, first_bag).run(block);
  }
}

// Blocks are ordered by feature, so a row that a batch reads twice is often still in the cache.
template <int kRowType, class Block>
EMBSERVE_INLINE void run_block(const Launch& launch, uint32_t index, Block& block) {
  const LookupCall& call = launch.call;
  if (index + 1 == launch.blocks) {
    if (!call.offsets_cover_ids()) launch.report(LookupStatus::kBadOffsets);
    return;
  }
  const uint32_t feature_index = index / launch.tiles_per_feature;
  const uint32_t tile = index % launch.tiles_per_feature;
  const int64_t first_bag = int64_t{tile} * launch.tile_bags;
  // A small lookup mostly waits for cache misses. The prefetch overlaps the first two misses.
  if (!call.slots) prefetch(call.offsets.from(feature_index * call.batch + first_bag).data);
  const Feature feature = call.features[feature_index];
  const Slot slot = call.slot(feature_index);

  if (feature.rows && first_bag < slot.bag_count) {
    switch (kRowType == kMixedTypes ? feature.type : static_cast<RowType>(kRowType)) {
      case RowType::kFp32:
        run_tile<RowType::kFp32>(launch, feature, slot, first_bag, block);
        break;
      case RowType::kFp16:
        run_tile<RowType::kFp16>(launch, feature, slot, first_bag, block);
        break;
      case RowType::kBf16:
        run_tile<RowType::kBf16>(launch, feature, slot, first_bag, block);
        break;
      case RowType::kInt8:
        run_tile<RowType::kInt8>(launch, feature, slot, first_bag, block);
        break;
      case RowType::kInt4:
        run_tile<RowType::kInt4>(launch, feature, slot, first_bag, block);
        break;
      case RowType::kInt2:
        run_tile<RowType::kInt2>(launch, feature, slot, first_bag, block);
        break;
    }
  }
}

}  // namespace embserve::cuda
