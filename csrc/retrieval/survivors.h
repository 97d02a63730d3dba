#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <utility>
#include <vector>

#include "retrieval/kernel.h"

namespace embserve {

// Collects the items that may be among the best `count`, from bounds on their scores.
class Survivors {
 public:
  explicit Survivors(int64_t count) : count_(count), limit_(count + count / 2) {}

  // `count` items are sure to reach this score, so an item whose upper bound is lower can't win.
  float threshold() const { return threshold_; }
  int64_t size() const { return size_; }
  std::span<const int32_t> items() const { return std::span(items_).first(size_); }

  // `add` needs this room.
  void reserve(int64_t more) {
    if (size_ + more <= std::ssize(items_)) return;
    items_.resize(2 * (size_ + more));
    lowers_.resize(items_.size());
    uppers_.resize(items_.size());
  }

  // Writing an item that isn't wanted costs less than a branch.
  void add(int32_t item, float lower, float upper, bool is_wanted = true) {
    items_[size_] = item;
    lowers_[size_] = lower;
    uppers_[size_] = upper;
    size_ += is_wanted;
  }

  void add(const Survivors& other) {
    reserve(other.size_);
    for (int64_t i = 0; i < other.size_; ++i)
      add(other.items_[i], other.lowers_[i], other.uppers_[i]);
  }

  void prune_if_due() {
    if (size_ > limit_) prune();
  }

  void prune() {
    if (size_ <= count_) return;
    threshold_ =
        std::max(threshold_, search_kernels().floor_of_best(lowers_.data(), size_, count_));
    const float threshold = threshold_;
    for (int64_t i = 0, end = std::exchange(size_, 0); i < end; ++i) {
      add(items_[i], lowers_[i], uppers_[i], uppers_[i] >= threshold);
    }
    limit_ = size_ + size_ / 2;
  }

 private:
  int64_t count_, limit_, size_ = 0;
  float threshold_ = -INFINITY;
  std::vector<int32_t> items_;
  std::vector<float> lowers_, uppers_;
};

}  // namespace embserve
