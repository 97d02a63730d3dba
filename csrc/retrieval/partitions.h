#pragma once

#include "retrieval/code_list.h"

namespace embserve {

// The centers that divide an index's items, and how many partitions a search must visit.
class Partitions {
 public:
  // To find enough of the best `depth` items, a search must visit `probes` partitions.
  struct Need {
    double depth;
    double probes;
  };

  // Each center has `dim` numbers and then a bias, which counts as one more dimension.
  Partitions(std::vector<float> centers, int dim);

  int count() const { return count_; }
  const float* center(int partition) const { return &centers_[partition * (dim_ + size_t{1})]; }

  // Returns the partition whose center is nearest to an item, up to the rounding of the codes.
  int nearest(const float* vector, float bias) const;
  // Returns about what a query would score at each center, less a constant.
  std::vector<float> scores(const CodedQuery& query) const;

  int probes_for(double depth, bool like_an_item) const;
  // By rising depth: for a model's queries, and for queries that are made of items.
  std::vector<Need> needs[2];

 private:
  int dim_, count_;
  std::vector<float> centers_;
  std::vector<float> mean_;
  CodeList for_queries_, for_items_;  // Both hold each center's offset from the mean.
};

}  // namespace embserve
