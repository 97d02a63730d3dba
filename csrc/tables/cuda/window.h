// The inner loop of the CUDA lookup, and the only part that depends on the rows' type.
//
// A window is a run of consecutive ids that a block has already checked and described in shared
// memory. The block splits into groups of threads that are just wide enough for a row. Each group
// sums an equal share of the window, wherever its bags begin and end, so every group keeps the same
// number of loads in flight. The parts of a bag that spans several groups are joined afterwards.
#pragma once

#include "tables/cuda/fragments.h"

namespace embserve::cuda {

constexpr int kBlockBits = 7;
constexpr int kBlockThreads = 1 << kBlockBits;
constexpr int kIdsPerThread = 2;
constexpr int kWindowIds = kIdsPerThread * kBlockThreads;

// What to do with one id's row.
struct alignas(16) Step {
  float* out;  // Null unless this id completes a result. The sum so far then goes here.
  float weight;
  float scale;  // The factor for the completed result.
};

// A block's shared memory.
struct Window {
  const uint8_t* rows[kWindowIds];  // Null for a bad id, and past the window's last id.
  Step steps[kWindowIds];
  // A group's head is its part of a bag that an earlier group began, and that this group ends. Its
  // tail is its part of a bag that it doesn't end. Each thread has one fragment of both.
  alignas(32) float heads[kBlockThreads * kWidestFragment];
  alignas(32) float tails[kBlockThreads * kWidestFragment];
  int32_t head_ends[kBlockThreads];  // The id that ends each thread's head, or one of these:
  static constexpr int32_t kNoHead = -1;
  static constexpr int32_t kPassesThrough = -2;  // The bag neither begins nor ends in the group.
};

// Returns the exponent of the number of threads in a group.
EMBSERVE_INLINE int lane_bits_for(int fragments) {
  return ceil_log2(least(fragments, kBlockThreads));
}

// Sums up to kBlockThreads fragments of the rows of a window's first `count` ids.
template <class Fragment>
class WindowSums {
 public:
  EMBSERVE_INLINE WindowSums(Window& window, int count, int dim, int row_bytes, int first_fragment)
      : window_(window),
        count_(count),
        dim_(dim),
        row_bytes_(row_bytes),
        first_fragment_(first_fragment),
        lane_bits_(lane_bits_for(ceil_div<uint32_t>(dim, kWidth))),
        share_(round_up<uint32_t>(((count - 1) >> (kBlockBits - lane_bits_)) + 1, kInFlight)) {}

  // `continues` says that the previous window left a sum to go on from, and `is_last` that no
  // window will go on from this one.
  template <class Block>
  EMBSERVE_INLINE void run(Block& block, bool continues, bool is_last) const {
    const bool split = block.any_thread([&](int thread) { return sum_share(thread, continues); });
    if (split || !is_last) block.each_thread([&](int thread) { join(thread, is_last); });
  }

 private:
  static constexpr int kWidth = Fragment::kWidth;
  static constexpr int kInFlight = Fragment::kInFlight;
  static_assert(kWindowIds % kInFlight == 0);
  using Sums = typename Fragment::Sums;

  EMBSERVE_INLINE int lanes() const { return 1 << lane_bits_; }
  EMBSERVE_INLINE int first_id(int thread) const { return (thread >> lane_bits_) * share_; }
  EMBSERVE_INLINE int fragment(int thread) const {
    return first_fragment_ + (thread & (lanes() - 1));
  }
  EMBSERVE_INLINE bool has_work(int thread) const {
    return first_id(thread) < count_ && fragment(thread) * kWidth < dim_;
  }
  EMBSERVE_INLINE Sums& head(int thread) const {
    return reinterpret_cast<Sums*>(window_.heads)[thread];
  }
  EMBSERVE_INLINE Sums& tail(int thread) const {
    return reinterpret_cast<Sums*>(window_.tails)[thread];
  }

  // Returns whether the thread has a head, which `join` must then complete.
  EMBSERVE_INLINE bool sum_share(int thread, bool continues) const {
    if (!has_work(thread)) return false;
    const int first = first_id(thread), end = least(first + share_, count_);
    const int own = fragment(thread);
    const bool joins_a_bag = first > 0 && !window_.steps[first - 1].out;
    int head_end = joins_a_bag ? Window::kPassesThrough : Window::kNoHead;
    Sums sums = continues && first == 0 ? head(thread) : Sums{};
    float bias = 0;
    EMBSERVE_NO_UNROLL
    for (int id = first; id < end; id += kInFlight) {
      // All loads start before any is used, so that they overlap.
      Fragment loaded[kInFlight] = {};
      EMBSERVE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (const uint8_t* row = window_.rows[id + i]) loaded[i].load(row, row_bytes_, own);
      }
      EMBSERVE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const Step step = window_.steps[id + i];
        loaded[i].add_to(sums, bias, step.weight);
        if (!step.out) continue;
        if (head_end == Window::kPassesThrough) {
          head(thread) = Fragment::with_bias(sums, bias);
          head_end = id + i;
        } else {
          store(Fragment::with_bias(sums, bias), step, own);
        }
        sums = {};
        bias = 0;
      }
    }
    tail(thread) = Fragment::with_bias(sums, bias);
    window_.head_ends[thread] = head_end;
    return head_end >= 0;
  }

  // The first group never has a head. It keeps there the sum that the next window goes on from.
  EMBSERVE_INLINE void join(int thread, bool is_last) const {
    if (!has_work(thread)) return;
    const int head_end = window_.head_ends[thread];
    const bool carries = !is_last && thread < lanes();
    if (head_end < 0 && !carries) return;
    Sums sums = carries ? Sums{} : head(thread);
    int other = carries ? thread + ((kWindowIds / share_) << lane_bits_) : thread;
    // The tails are added in a fixed order, so that results are reproducible.
    do {
      other -= lanes();
      const Sums part = tail(other);
      EMBSERVE_UNROLL
      for (int i = 0; i < kWidth; ++i) sums.at[i] += part.at[i];
    } while (window_.head_ends[other] == Window::kPassesThrough);
    if (carries) {
      head(thread) = sums;
    } else {
      store(sums, window_.steps[head_end], fragment(thread));
    }
  }

  EMBSERVE_INLINE void store(const Sums& sums, const Step& step, int fragment) const {
    store_fragment(sums, step.scale, step.out, fragment, dim_);
  }

  Window& window_;
  const int count_;
  const int dim_;
  const int row_bytes_;
  const int first_fragment_;
  const int lane_bits_;
  const int share_;  // The number of ids that each group takes.
};

}  // namespace embserve::cuda
