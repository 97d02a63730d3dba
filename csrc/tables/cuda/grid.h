// Splits a CUDA lookup into tiles (see tile.h), and assigns one tile to each thread block.
//
// A launch is either even or balanced. In an even launch every tile has the same number of bags. In
// a balanced launch every tile has about the same work, so a feature with long bags gets more
// tiles. Only the GPU can read the offsets, so each block of a balanced launch searches for its
// feature.
#pragma once

#include "tables/cuda/tile.h"

namespace embserve::cuda {

constexpr int kMostGridRows = 65535;

struct Launch {
  LookupCall call;
  LookupStatus* status;  // Written only on an error, and may be null. A bad id's bag becomes NaN.
  // The grid of blocks. Its last column only checks offsets. An even launch has a row per feature.
  int64_t columns;
  int32_t rows;
  bool balanced;
  // The exponent of a tile's size: in bags if the launch is even, and else in bags plus ids.
  int32_t tile_bits;
  int32_t row_type;  // The row type that all features have, or kMixedTypes.
};

// Returns how many threads should fit on a multiprocessor, which limits each thread's registers. A
// kernel for one row type needs fewer registers than the kernel for mixed types.
constexpr int resident_threads(int row_type) { return row_type == kMixedTypes ? 768 : 1024; }

// Returns the exponent of a tile's size, for a GPU that runs `resident` blocks at once. A small
// launch gets the smallest tiles that all run at once. In a large one, each tile costs a start, and
// the last tiles leave the GPU partly idle, so the best size grows as the root of the work.
inline int choose_tile_bits(int64_t work, int64_t resident) {
  const int all_at_once = ceil_log2(work / resident + 1);
  return least(all_at_once, greatest(kBlockBits, all_at_once / 2 + 2));
}

// `host_features` is the host's copy of `call.features`. The call must have at least one feature.
inline Launch plan_launch(const LookupCall& call, const Feature* host_features,
                          LookupStatus* status, int multiprocessors) {
  int row_type = static_cast<int>(host_features[0].type);
  for (int i = 0; i < call.feature_count; ++i) {
    if (static_cast<int>(host_features[i].type) != row_type) row_type = kMixedTypes;
  }
  const int64_t bags = call.batch * call.feature_count;
  const int64_t resident = multiprocessors * resident_threads(row_type) / kBlockThreads;
  if ((call.id_count > bags && bags > resident) || call.feature_count > kMostGridRows) {
    const int64_t work = call.id_count + bags;
    const int bits = choose_tile_bits(work, resident);
    return {call, status, (work >> bits) + call.feature_count + 1, 1, true, bits, row_type};
  }
  const int bits = choose_tile_bits(bags, resident);
  const int64_t tiles = ceil_div(call.batch, int64_t{1} << bits);
  return {call, status, tiles + 1, call.feature_count, false, bits, row_type};
}

// A block's tile is number `index` of its feature's tiles, each of which has 2^bits bags.
struct Place {
  int feature;
  uint32_t index;
  int bits;
};

// In a balanced launch, a feature's first block follows from the bags and ids before the feature.
EMBSERVE_INLINE uint32_t first_block(const Launch& launch, int feature, int64_t first_bag) {
  const uint64_t ids = least<uint64_t>(launch.call.offsets[first_bag], launch.call.id_count);
  return static_cast<uint32_t>((ids + first_bag) >> launch.tile_bits) + feature;
}

// Invalid offsets may leave bags without a block, but never give a block bags that don't exist.
template <class Block>
EMBSERVE_INLINE Place find_place(const Launch& launch, uint32_t column, Block& block) {
  const LookupCall& call = launch.call;
  int feature = 0;
  EMBSERVE_NO_UNROLL
  for (uint32_t step = call.feature_count; step > 1;) {
    step = ceil_div<uint32_t>(step, kWarpThreads);
    feature += step * block.last_where([&](int lane) {
      const int other = feature + lane * step;
      return other < call.feature_count &&
             first_block(launch, other, call.slot(other).first_bag) <= column;
    });
  }
  const Slot slot = call.slot(feature);
  const uint32_t first = first_block(launch, feature, slot.first_bag);
  const uint32_t blocks = first_block(launch, feature + 1, slot.first_bag + slot.bag_count) - first;
  // These are the smallest tiles with which the feature's blocks cover its bags.
  int bits = greatest(ceil_log2(slot.bag_count) - ceil_log2(uint64_t{blocks} + 1), 0);
  while (bits < 30 && uint64_t{blocks} << bits < static_cast<uint64_t>(slot.bag_count)) ++bits;
  return {feature, column - first, least(bits, 30)};
}

// Checks the offsets at which features start and end. Tiles check the offsets within a feature.
template <class Block>
EMBSERVE_INLINE void check_feature_offsets(const Launch& launch, Block& block) {
  const LookupCall& call = launch.call;
  block.each_thread([&](int thread) {
    bool good = thread > 0 || call.offsets_cover_ids();
    EMBSERVE_NO_UNROLL
    for (int feature = thread; feature < call.feature_count; feature += kBlockThreads) {
      const Slot slot = call.slot(feature);
      const Indices own = call.offsets.from(slot.first_bag);
      good &= call.holds_ids(own[0], own[slot.bag_count]);
    }
    if (!good) report(launch.status, LookupStatus::kBadOffsets);
  });
}

// Blocks are ordered by feature, so a row that a batch reads twice is often still in the cache.
template <int kRowType, class Block>
EMBSERVE_INLINE void run_block(const Launch& launch, uint32_t column, int row, Block& block) {
  const LookupCall& call = launch.call;
  if (column + 1 == launch.columns) {
    if (row == 0) check_feature_offsets(launch, block);
    return;
  }
  const Place place =
      launch.balanced ? find_place(launch, column, block) : Place{row, column, launch.tile_bits};
  const Slot slot = call.slot(place.feature);
  const int64_t first_bag = int64_t{place.index} << place.bits;
  if (first_bag >= slot.bag_count) return;
  const int bags = static_cast<int>(least<int64_t>(1 << place.bits, slot.bag_count - first_bag));
  const Indices offsets = call.offsets.from(slot.first_bag + first_bag);
  const Feature feature = call.features[place.feature];
  Tile<kRowType>(call, feature, launch.status, offsets, bags, call.first_row(slot, first_bag))
      .run(block);
}

}  // namespace embserve::cuda
