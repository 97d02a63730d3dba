#include "retrieval/partitions.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "retrieval/vectors.h"

namespace embserve {

Partitions::Partitions(std::vector<float> centers, int dim)
    : dim_(dim),
      count_(static_cast<int>(centers.size() / (dim + 1))),
      centers_(std::move(centers)),
      mean_(dim + 1),
      for_queries_(dim, true),
      for_items_(dim + 1, true) {
  if (count_ == 0 || count_ >= UINT16_MAX || !can_be_searched(centers_)) {
    throw std::invalid_argument("an index needs 1 to 65534 finite centers");
  }
  for (size_t i = 0; i < centers_.size(); ++i) mean_[i % mean_.size()] += centers_[i] / count_;
  centers_.insert(centers_.end(), mean_.begin(), mean_.end());
  for_queries_.resize(count_);
  for_items_.resize(count_);
  for (int partition = 0; partition < count_; ++partition) {
    const float* const own = center(partition);
    float squares = 0;
    for (int i = 0; i <= dim; ++i) squares += (own[i] - mean_[i]) * (own[i] - mean_[i]);
    for_queries_.set(search_kernels(), partition, partition, own, mean_.data(), own[dim]);
    // The nearest center is the one with the highest x . c - |c|^2 / 2.
    for_items_.set(search_kernels(), partition, partition, own, mean_.data(), -squares / 2);
  }
}

std::vector<float> Partitions::scores(const float* query, const CodedQuery& coded) const {
  const CodeList& list = for_queries_;
  std::vector<float> all;
  all.reserve(count_ + 1);  // A caller may add a score for the strays.
  CodeList::Hits hits;
  for (int64_t block = 0; block < list.block_count();) {
    block = list.scan(search_kernels(), coded, 0, -INFINITY, block, list.block_count(), hits);
    all.insert(all.end(), hits.bounds, hits.bounds + hits.count);
  }
  const float* const mean = mean_.data();
  float at_mean;
  search_kernels().dots(query, &mean, 1, dim_, &at_mean);
  for (float& score : all) score += at_mean;
  return all;
}

int Partitions::nearest(const float* vector, float bias) const {
  if (count_ == 1) return 0;
  std::vector<float> offset(dim_ + 1);
  for (int i = 0; i <= dim_; ++i) offset[i] = (i < dim_ ? vector[i] : bias) - mean_[i];
  const CodedQuery query(search_kernels(), offset);
  int best = 0;
  float highest = -INFINITY;
  CodeList::Hits hits;
  // The scans start short, so that few centers pass before the threshold has risen.
  for (int64_t block = 0, end = 1; block < for_items_.block_count();) {
    block = for_items_.scan(search_kernels(), query, 0, highest, block, end, hits);
    for (int i = 0; i < hits.count; ++i) {
      best = hits.bounds[i] > highest ? hits.positions[i] : best;
      highest = std::max(highest, hits.bounds[i]);
    }
    end = std::min(4 * block, for_items_.block_count());
  }
  return best;
}

double Partitions::gap_for(double depth) const {
  const auto above = std::ranges::lower_bound(reaches, depth, {}, &Reach::depth);
  if (above == reaches.begin()) return above->gap;
  const Reach below = above[-1];
  if (above == reaches.end()) return below.gap;
  const double part = std::log(depth / below.depth) / std::log(above->depth / below.depth);
  return std::lerp(below.gap, above->gap, part);
}

}  // namespace embserve
