// The CUDA lookup kernel. Each thread block handles one tile: a few consecutive bags of one
// feature. The block splits into groups of threads that are just wide enough for a row. Each group
// pools whole bags, but all groups share a bag that is long enough to delay the block.
//
// Threads interact only through `Block`, so tests can run this same source on the CPU:
//   block.each_thread(f)   calls f(thread) for all threads
//   block.any_thread(f)    also waits for all threads, and returns whether any f returned true
//   block.barrier()        waits for all threads
//   block.scratch()        kScratchFloats of memory that the block shares
#pragma once

#include "tables/cuda/fragments.h"
#include "tables/lookup.h"

namespace embserve::cuda {

constexpr int kBlockThreads = 128;
constexpr int kWarpThreads = 32;
constexpr int kScratchFloats = kBlockThreads * kWidestFragment;
// Sharing a bag among groups costs two barriers, which isn't worthwhile for a shorter bag.
constexpr int kShortestSharedBag = 16;

constexpr int kMixedTypes = kRowTypeCount;

struct Launch {
  LookupCall call;
  LookupStatus* status;  // Written only on an error, and may be null. A bad id's bag becomes NaN.
  int32_t tile_bags;
  uint32_t tiles_per_feature;
  int64_t blocks;    // One for each tile, and one that checks the ends of the offsets.
  int32_t row_type;  // The row type that all features have, or kMixedTypes.

  EMBSERVE_INLINE void report(LookupStatus fault) const {
    if (status) *status = fault;
  }
};

template <class Fragment>
class Tile {
 public:
  EMBSERVE_INLINE Tile(const Launch& launch, const Feature& feature, const Slot& slot,
                       int64_t first_bag)
      : launch_(launch),
        call_(launch.call),
        feature_(feature),
        offsets_(launch.call.offsets.from(slot.first_bag + first_bag)),
        out_(launch.call.first_row(slot, first_bag)),
        bag_count_(static_cast<int>(least<int64_t>(launch.tile_bags, slot.bag_count - first_bag))),
        fragments_(ceil_div(feature.dim, kWidth)) {
    while (lanes() < least(fragments_, kWarpThreads)) ++lane_bits_;
  }

  template <class Block>
  EMBSERVE_INLINE void run(Block& block) const {
    // With the tile's ids spread evenly, each group would take `share / kBlockThreads` of them.
    const uint64_t share = (static_cast<uint64_t>(offset(bag_count_)) - offset(0)) << lane_bits_;
    const int longest_alone = static_cast<int>(least<uint64_t>(
        greatest<uint64_t>(share * 3 / (2 * kBlockThreads), kShortestSharedBag - 1), 1 << 20));

    if (!block.any_thread([&](int thread) { return pool_short_bags(thread, longest_alone); })) {
      return;
    }
    EMBSERVE_NO_UNROLL
    for (int bag = 0; bag < bag_count_; ++bag) {
      const int64_t begin = offset(bag), end = offset(bag + 1);
      if (call_.holds_ids(begin, end) && end - begin > longest_alone) {
        share_bag(block, bag, begin, end);
      }
    }
  }

 private:
  static constexpr int kWidth = Fragment::kWidth;
  // fp32 loads fewer rows at once, because it gains more from leaving registers for more threads.
  static constexpr int kRowsInFlight = kWidth == kWidestFragment ? 8 : 4;
  using Sums = float[kWidth];

  EMBSERVE_INLINE int lanes() const { return 1 << lane_bits_; }
  EMBSERVE_INLINE int groups() const { return kBlockThreads >> lane_bits_; }
  EMBSERVE_INLINE int lane_of(int thread) const { return thread & (lanes() - 1); }
  EMBSERVE_INLINE int group_of(int thread) const { return thread >> lane_bits_; }

  EMBSERVE_INLINE int64_t offset(int bag) const { return offsets_[bag]; }

  EMBSERVE_INLINE float* destination(int bag, int64_t begin) const {
    return call_.destination(out_, bag, begin, feature_.dim);
  }

  // Returns whether it skipped a long bag, which the whole block must then share.
  EMBSERVE_INLINE bool pool_short_bags(int thread, int longest) const {
    bool left_one = false;
    EMBSERVE_NO_UNROLL
    for (int bag = group_of(thread); bag < bag_count_; bag += groups()) {
      const int64_t begin = offset(bag), end = offset(bag + 1);
      if (!call_.holds_ids(begin, end)) {
        launch_.report(LookupStatus::kBadOffsets);
        if (feature_.pooling != Pooling::kNone) poison(lane_of(thread), destination(bag, 0));
      } else if (end - begin > longest) {
        left_one = true;
      } else if (feature_.pooling == Pooling::kNone) {
        copy_rows(lane_of(thread), begin, end, 1, destination(bag, begin));
      } else {
        pool(lane_of(thread), begin, static_cast<int>(end - begin), destination(bag, begin));
      }
    }
    return left_one;
  }

  template <class Block>
  EMBSERVE_INLINE void share_bag(Block& block, int bag, int64_t begin, int64_t end) const {
    float* out = destination(bag, begin);
    if (feature_.pooling == Pooling::kNone) {
      block.each_thread([&](int thread) {
        const int group = group_of(thread);
        copy_rows(lane_of(thread), begin + group, end, groups(), out + group * feature_.dim);
      });
      return;
    }
    float* partial = block.scratch();
    const int64_t per_group = (end - begin + groups() - 1) * lanes() / kBlockThreads;
    EMBSERVE_NO_UNROLL
    for (int first = 0; first < fragments_; first += lanes()) {
      block.each_thread([&](int thread) {
        const int fragment = first + lane_of(thread);
        if (fragment >= fragments_) return;
        const int64_t from = begin + group_of(thread) * per_group;
        Sums sums;
        add_rows(fragment, from, least(per_group, end - from), sums);
        EMBSERVE_UNROLL
        for (int i = 0; i < kWidth; ++i) partial[thread * kWidth + i] = sums[i];
      });
      block.barrier();
      // Adds the groups' partial sums in a fixed order, so that results are reproducible.
      block.each_thread([&](int thread) {
        const int columns = least(lanes() * kWidth, feature_.dim - first * kWidth);
        EMBSERVE_NO_UNROLL
        for (int column = thread; column < columns; column += kBlockThreads) {
          float total = 0;
          for (int group = 0; group < groups(); ++group) {
            total += partial[group * lanes() * kWidth + column];
          }
          out[first * kWidth + column] = total * scale(end - begin);
        }
      });
      block.barrier();
    }
  }

  EMBSERVE_INLINE void pool(int lane, int64_t first, int count, float* out) const {
    EMBSERVE_NO_UNROLL
    for (int fragment = lane; fragment < fragments_; fragment += lanes()) {
      Sums sums;
      add_rows(fragment, first, count, sums);
      store(fragment, sums, scale(count), out);
    }
  }

  EMBSERVE_INLINE void copy_rows(int lane, int64_t begin, int64_t end, int step, float* out) const {
    EMBSERVE_NO_UNROLL
    for (int64_t i = begin; i < end; i += step) {
      pool(lane, i, 1, out + (i - begin) * feature_.dim);
    }
  }

  EMBSERVE_INLINE void poison(int lane, float* out) const {
    EMBSERVE_NO_UNROLL
    for (int column = lane; column < feature_.dim; column += lanes()) out[column] = not_a_number();
  }

  // Sets `sums` to one fragment of the weighted sum of the rows that `count` ids name.
  template <class Count>
  EMBSERVE_INLINE void add_rows(int fragment, int64_t first, Count count, Sums& sums) const {
    EMBSERVE_UNROLL
    for (int i = 0; i < kWidth; ++i) sums[i] = 0;
    float bias = 0;
    bool good = true;
    EMBSERVE_NO_UNROLL
    for (; count >= kRowsInFlight; count -= kRowsInFlight, first += kRowsInFlight) {
      good &= add_some<kRowsInFlight>(fragment, first, sums, bias);
    }
    if (kRowsInFlight > 4 && count >= 4) {
      good &= add_some<4>(fragment, first, sums, bias);
      count -= 4, first += 4;
    }
    if (count >= 2) {
      good &= add_some<2>(fragment, first, sums, bias);
      count -= 2, first += 2;
    }
    if (count >= 1) good &= add_some<1>(fragment, first, sums, bias);
    if (!good) {
      launch_.report(LookupStatus::kBadId);
      bias = not_a_number();
    }
    EMBSERVE_UNROLL
    for (int i = 0; i < kWidth; ++i) sums[i] += bias;
  }

  // Adds `kCount` rows, or returns false on a bad id. All loads start first, so they overlap.
  template <int kCount>
  EMBSERVE_INLINE bool add_some(int fragment, int64_t first, Sums& sums, float& bias) const {
    int64_t ids[kCount];
    call_.ids.wide ? load_ids<int64_t>(first, ids) : load_ids<int32_t>(first, ids);
    bool good = true;
    EMBSERVE_UNROLL
    for (int64_t id : ids)
      good &= static_cast<uint64_t>(id) < static_cast<uint64_t>(feature_.row_count);
    if (!good) return false;
    Fragment loaded[kCount];
    EMBSERVE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      loaded[i].load(feature_.rows + ids[i] * feature_.row_bytes, feature_.row_bytes, fragment);
    }
    EMBSERVE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float weight = call_.weights ? load_readonly<float>(call_.weights + first + i) : 1;
      loaded[i].add_to(sums, bias, weight);
    }
    return true;
  }

  template <class Id, int kCount>
  EMBSERVE_INLINE void load_ids(int64_t first, int64_t (&ids)[kCount]) const {
    const Id* from = static_cast<const Id*>(call_.ids.data) + first;
    EMBSERVE_UNROLL
    for (int i = 0; i < kCount; ++i) ids[i] = load_readonly<Id>(from + i);
  }

  EMBSERVE_INLINE void store(int fragment, const Sums& sums, float scale, float* row) const {
    float* out = row + fragment * kWidth;
    const int count = feature_.dim - fragment * kWidth;
    if constexpr (kWidth % 4 == 0) {
      if (count >= kWidth && reinterpret_cast<uintptr_t>(out) % 16 == 0) {
        EMBSERVE_UNROLL
        for (int i = 0; i < kWidth; i += 4) {
          store_four(out + i, sums[i] * scale, sums[i + 1] * scale, sums[i + 2] * scale,
                     sums[i + 3] * scale);
        }
        return;
      }
    }
    EMBSERVE_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      if (i < count) out[i] = sums[i] * scale;
    }
  }

  EMBSERVE_INLINE float scale(int64_t length) const {
    return feature_.pooling == Pooling::kMean && length > 1 ? 1 / static_cast<float>(length) : 1;
  }

  EMBSERVE_INLINE static float not_a_number() { return float_from_bits(0x7fc00000); }

  const Launch& launch_;
  const LookupCall& call_;
  const Feature& feature_;
  const Indices offsets_;
  float* const out_;
  const int bag_count_;
  const int fragments_;
  int lane_bits_ = 0;
};

}  // namespace embserve::cuda
