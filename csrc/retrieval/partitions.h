#pragma once

#include "retrieval/code_list.h"

namespace embserve {

// The centers that divide an index's items, and how far from the query a search must look.
class Partitions {
 public:
  // Enough of the best `depth` items lie in the partitions whose centers score at most `gap` less
  // than the last of those items, for a query of length 1.
  struct Reach {
    double depth;
    double gap;
  };

  // Each center has `dim` numbers and then a bias, which counts as one more dimension.
  Partitions(std::vector<float> centers, int dim);

  int count() const { return count_; }
  // The number of one more partition, which every search reads. Its center is the others' mean.
  int strays() const { return count_; }
  const float* center(int partition) const { return &centers_[partition * (dim_ + size_t{1})]; }

  // Returns the partition whose center is nearest to an item, up to the rounding of the codes.
  int nearest(const float* vector, float bias) const;
  // Returns about what a query would score at each center.
  std::vector<float> scores(const float* query, const CodedQuery& coded) const;

  double gap_for(double depth) const;
  std::vector<Reach> reaches;  // By rising depth. While there are none, every search is exact.

 private:
  int dim_, count_;
  std::vector<float> centers_;
  std::vector<float> mean_;
  CodeList for_queries_, for_items_;  // Both hold each center's offset from the mean.
};

}  // namespace embserve
