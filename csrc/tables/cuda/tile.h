// One thread block's work in a CUDA lookup: a tile, which is a few consecutive bags of one feature.
// The block checks the tile's offsets. Then it takes the ids a window at a time: each thread checks
// and describes its own ids, and window.h sums their rows. A tile of a few short bags skips the
// window, because its time goes to starting the loads and not to the rows themselves.
//
// Threads interact only through `Block`, so tests can run this same source on the CPU:
//   block.each_thread(f)   calls f(thread) for all threads
//   block.any_thread(f)    also waits for all threads, and returns whether any f returned true
//   block.last_where(f)    the last i below kWarpThreads for which f(i) is true, or else 0
//   block.barrier()        waits for all threads
//   block.window()         the block's shared memory
#pragma once

#include "tables/cuda/window.h"
#include "tables/lookup.h"

namespace embserve::cuda {

constexpr int kWarpThreads = 32;
constexpr int kShortBagIds = 4;
constexpr int kMixedTypes = kRowTypeCount;

// Reports a fault through `status`, which may be null. If threads race, any one of them wins.
EMBSERVE_INLINE void report(LookupStatus* status, LookupStatus fault) {
  if (status) *status = fault;
}

// `kRowType` is the feature's row type, or kMixedTypes if that is known only at run time.
template <int kRowType>
class Tile {
 public:
  // `offsets` starts at the tile's first bag, and `out` at that bag's result.
  EMBSERVE_INLINE Tile(const LookupCall& call, const Feature& feature, LookupStatus* status,
                       Indices offsets, int bag_count, float* out)
      : call_(call),
        feature_(feature),
        status_(status),
        offsets_(offsets),
        bag_count_(bag_count),
        out_(out) {}

  template <class Block>
  EMBSERVE_INLINE void run(Block& block) const {
    const int fragments = fragment_count(type(), feature_.dim);
    if (sum_if_short(block, fragments)) return;

    Window& window = block.window();
    const int64_t begin = offsets_[0], end = offsets_[bag_count_];
    const bool all_hold_ids = !block.any_thread([&](int thread) {
      clear(window, thread);
      return has_bag_shorter_than(1, thread);
    });
    if (!feature_.rows || (!all_hold_ids && !fill_bags_without_ids(block)) || begin == end) return;

    int first_fragment = 0;
    for (int64_t first = begin;;) {
      const int count = static_cast<int>(least<int64_t>(end - first, kWindowIds));
      const bool is_last = first + count == end;
      block.each_thread([&](int thread) { describe(window, thread, first, count); });
      block.barrier();
      sum(block, count, first_fragment, first != begin, is_last);
      // A row that is wider than the block takes several passes over the ids.
      first = is_last ? begin : first + count;
      if (is_last && (first_fragment += kBlockThreads) >= fragments) return;
      block.barrier();
      block.each_thread([&](int thread) { clear(window, thread); });
      block.barrier();
    }
  }

 private:
  EMBSERVE_INLINE RowType type() const {
    return kRowType == kMixedTypes ? feature_.type : static_cast<RowType>(kRowType);
  }

  EMBSERVE_INLINE float scale_for(int64_t length) const {
    return feature_.pooling == Pooling::kMean && length ? 1 / static_cast<float>(length) : 1;
  }

  // Returns null for a bad id, and reports it.
  EMBSERVE_INLINE const uint8_t* row_of(uint64_t id) const {
    if (id < static_cast<uint64_t>(feature_.row_count)) {
      return feature_.rows + id * static_cast<uint32_t>(feature_.row_bytes);
    }
    report(status_, LookupStatus::kBadId);
    return nullptr;
  }

  // Does the whole tile and returns true, if every bag is short and can have threads of its own.
  template <class Block>
  EMBSERVE_INLINE bool sum_if_short(Block& block, int fragments) const {
    const int lane_bits = ceil_log2(fragments);
    const bool has_long_bag = block.any_thread([&](int thread) {
      const int bag = least(thread, bag_count_ - 1);
      const int64_t begin = offsets_[bag], end = offsets_[bag + 1];
      return !call_.holds_ids(begin, end) || end - begin > kShortBagIds;
    });
    if (has_long_bag || bag_count_ > kBlockThreads >> lane_bits) return false;
    if (!feature_.rows || feature_.pooling == Pooling::kNone) return false;
    with_fragment_type(type(), feature_.dim, [&](auto fragment) {
      block.each_thread([&](int thread) {
        const int bag = thread >> lane_bits, index = thread - (bag << lane_bits);
        if (bag < bag_count_ && index < fragments) sum_short_bag<decltype(fragment)>(bag, index);
      });
    });
    return true;
  }

  template <class Fragment>
  EMBSERVE_INLINE void sum_short_bag(int bag, int index) const {
    const int64_t begin = offsets_[bag];
    const int length = static_cast<int>(offsets_[bag + 1] - begin);
    uint64_t ids[kShortBagIds] = {};
    float weights[kShortBagIds] = {};
    EMBSERVE_UNROLL
    for (int i = 0; i < kShortBagIds; ++i) {
      if (i >= length) break;
      ids[i] = call_.ids[begin + i];
      weights[i] = call_.weights ? call_.weights[begin + i] : 1;
    }
    Fragment loaded[kShortBagIds] = {};
    EMBSERVE_UNROLL
    for (int i = 0; i < kShortBagIds; ++i) {
      if (i >= length) break;
      if (const uint8_t* row = row_of(ids[i])) {
        loaded[i].load(row, feature_.row_bytes, index);
      } else {
        weights[i] = not_a_number();
      }
    }
    float* out = call_.destination(out_, bag, begin, feature_.dim);
    const float scale = scale_for(length);
    typename Fragment::Sums sums = {};
    float bias = 0;
    EMBSERVE_UNROLL
    for (int i = 0; i < kShortBagIds; ++i) loaded[i].add_to(sums, bias, weights[i]);
    store_fragment(Fragment::with_bias(sums, bias), scale, out, index, feature_.dim);
  }

  EMBSERVE_INLINE static void clear(Window& window, int thread) {
    EMBSERVE_UNROLL
    for (int i = 0; i < kIdsPerThread; ++i) window.steps[thread + i * kBlockThreads].out = nullptr;
  }

  // A bag with invalid offsets counts as shorter than 0.
  EMBSERVE_INLINE bool has_bag_shorter_than(int length, int thread) const {
    bool found = false;
    EMBSERVE_NO_UNROLL
    for (int bag = thread; bag < bag_count_; bag += kBlockThreads) {
      const int64_t begin = offsets_[bag], end = offsets_[bag + 1];
      found |= !call_.holds_ids(begin, end) || end - begin < length;
    }
    return found;
  }

  // Zeroes the empty bags. If any offset is invalid, it sets all bags to NaN and returns false.
  template <class Block>
  EMBSERVE_INLINE bool fill_bags_without_ids(Block& block) const {
    const bool valid =
        !block.any_thread([&](int thread) { return has_bag_shorter_than(0, thread); });
    if (!valid) report(status_, LookupStatus::kBadOffsets);
    if (feature_.pooling == Pooling::kNone) return valid;
    block.each_thread([&](int thread) {
      EMBSERVE_NO_UNROLL
      for (int bag = thread / kWarpThreads; bag < bag_count_; bag += kBlockThreads / kWarpThreads) {
        if (valid && offsets_[bag] != offsets_[bag + 1]) continue;
        float* out = call_.destination(out_, bag, 0, feature_.dim);
        EMBSERVE_NO_UNROLL
        for (int column = thread % kWarpThreads; column < feature_.dim; column += kWarpThreads) {
          out[column] = valid ? 0 : not_a_number();
        }
      }
    });
    return valid;
  }

  // Describes the thread's part of the window of `count` ids from `first`.
  EMBSERVE_INLINE void describe(Window& window, int thread, int64_t first, int count) const {
    uint64_t ids[kIdsPerThread] = {};
    float weights[kIdsPerThread] = {};
    EMBSERVE_UNROLL
    for (int i = 0; i < kIdsPerThread; ++i) {
      const int at = thread + i * kBlockThreads;
      if (at >= count) continue;
      ids[i] = call_.ids[first + at];
      weights[i] = call_.weights ? call_.weights[first + at] : 1;
    }
    mark_results(window, thread, first, count);  // This runs while the ids are on their way.
    EMBSERVE_UNROLL
    for (int i = 0; i < kIdsPerThread; ++i) {
      const int at = thread + i * kBlockThreads;
      const uint8_t* row = at < count ? row_of(ids[i]) : nullptr;
      window.rows[at] = row;
      window.steps[at].weight = at < count && !row ? not_a_number() : weights[i];
    }
  }

  // Marks each id that completes a result: the last id of a pooled bag, or every unpooled id.
  EMBSERVE_INLINE void mark_results(Window& window, int thread, int64_t first, int count) const {
    const auto within = [&](int64_t id) {
      return static_cast<int>(least<int64_t>(greatest<int64_t>(id - first, 0), count));
    };
    EMBSERVE_NO_UNROLL
    for (int bag = thread; bag < bag_count_; bag += kBlockThreads) {
      const int64_t begin = offsets_[bag], end = offsets_[bag + 1];
      const int64_t marked = feature_.pooling == Pooling::kNone ? begin : greatest(begin, end - 1);
      const float scale = scale_for(end - begin);
      float* out = call_.destination(out_, bag, begin, feature_.dim);
      EMBSERVE_NO_UNROLL
      for (int at = within(marked), stop = within(end); at < stop; ++at) {
        window.steps[at].out = out + (first + at - marked) * feature_.dim;
        window.steps[at].scale = scale;
      }
    }
  }

  template <class Block>
  EMBSERVE_INLINE void sum(Block& block, int count, int first_fragment, bool continues,
                           bool is_last) const {
    with_fragment_type(type(), feature_.dim, [&](auto fragment) {
      WindowSums<decltype(fragment)>(block.window(), count, feature_.dim, feature_.row_bytes,
                                     first_fragment)
          .run(block, continues, is_last);
    });
  }

  EMBSERVE_INLINE static float not_a_number() { return float_from_bits(0x7fc00000); }

  const LookupCall& call_;
  const Feature& feature_;
  LookupStatus* const status_;
  const Indices offsets_;
  const int bag_count_;
  float* const out_;
};

}  // namespace embserve::cuda
