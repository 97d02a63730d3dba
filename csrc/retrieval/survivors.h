#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

namespace embserve {

// Returns the `count`-th highest of the values, and reorders them. `spare` must be as long.
//
// This is quickselect without branches. On scores, those of `nth_element` are mispredicted half the
// time, which would make it the largest cost of a partitioned search.
inline float kth_highest(float* values, float* spare, int64_t size, int64_t count) {
  while (size > 8) {
    const float a = values[0], b = values[size / 2], c = values[size - 1];
    const float pivot = std::max(std::min(a, b), std::min(std::max(a, b), c));
    int64_t higher = 0, lower = 0;
    for (int64_t i = 0; i < size; ++i) {
      const float value = values[i];
      spare[lower] = values[higher] = value;
      higher += value > pivot;
      lower += value < pivot;
    }
    if (count <= higher) {
      size = higher;
    } else if (count > size - lower) {
      count -= size - lower;
      size = lower;
      std::swap(values, spare);
    } else {
      return pivot;
    }
  }
  std::nth_element(values, values + count - 1, values + size, std::greater());
  return values[count - 1];
}

// Collects the items that may be among the best `count`, from bounds on their scores.
class Survivors {
 public:
  explicit Survivors(int64_t count) : count_(count), limit_(count + count / 2) {
    kept_.reserve(2 * count + 512);
  }

  // `count` items are sure to reach this score, so an item whose upper bound is lower can't win.
  float threshold() const { return threshold_; }
  int64_t size() const { return std::ssize(kept_); }

  void add(int32_t item, float lower, float upper) { kept_.push_back({item, lower, upper}); }
  void add(const Survivors& other) {
    kept_.insert(kept_.end(), other.kept_.begin(), other.kept_.end());
  }

  void prune_if_due() {
    if (size() > limit_) prune();
  }

  void prune() {
    if (size() < count_) return;
    thread_local std::vector<float> lowers;
    lowers.resize(2 * size());
    std::ranges::transform(kept_, lowers.begin(), &Kept::lower);
    threshold_ = kth_highest(lowers.data(), lowers.data() + size(), size(), count_);
    size_t left = 0;
    for (const Kept own : kept_) {
      kept_[left] = own;
      left += own.upper >= threshold_;
    }
    kept_.resize(left);
    limit_ = 2 * size();
  }

  std::vector<int32_t> items() const {
    std::vector<int32_t> all(size());
    std::ranges::transform(kept_, all.begin(), &Kept::item);
    return all;
  }

 private:
  struct Kept {
    int32_t item;
    float lower, upper;
  };

  int64_t count_, limit_;
  float threshold_ = -INFINITY;
  std::vector<Kept> kept_;
};

}  // namespace embserve
