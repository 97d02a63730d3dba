#pragma once

#include "retrieval/partitions.h"
#include "retrieval/search.h"
#include "retrieval/survivors.h"
#include "retrieval/vectors.h"

namespace embserve {

// Finds the items with the highest inner products. It scans int8 codes of each vector's offset from
// its partition's center, and then scores in full precision every item that the codes can't rule
// out. An index with one partition answers every search exactly.
//
// An item that comes later, and is unusually far from every center, is a stray. A center's score
// says little about its score, so every search reads it.
//
// Any number of threads may search at once, but none while the index or its vectors change.
class Index : public std::enable_shared_from_this<Index> {
 public:
  // Holds each of `items` that has a vector. With `cosine`, vectors and queries count as unit
  // vectors.
  Index(std::shared_ptr<const ItemVectors> vectors, bool cosine, std::vector<float> centers,
        std::span<const int32_t> items, int threads);

  Index(const Index&) = delete;

  // Call these after the items' vectors have changed. `put` drops an item that now has no vector.
  void put(std::span<const int32_t> items, int threads);
  void erase(std::span<const int32_t> items);

  // The searches that must read every code share one pass over them.
  void search(std::span<Search* const> searches, int threads) const;

  // Returns the scores of the query's best `depth` items, and the scores of their partitions'
  // centers. Both are for a query of length 1, as the gaps in `partitions.reaches` are.
  std::pair<std::vector<float>, std::vector<float>> best_and_centers(std::vector<float> query,
                                                                     int64_t depth) const;

  const Bitmap& held() const { return held_; }
  int64_t size() const { return size_; }
  int64_t strays() const { return lists_[partitions.strays()].size(); }
  int dim() const { return vectors_->dim; }
  int64_t bytes() const;

  Partitions partitions;

 private:
  class Scanner;

  // Reads the vectors as they are searched, and calls `use(i, vector)` for each item that has one.
  template <class Use>
  void read_all(std::span<const int32_t> items, int threads, Use use);
  std::vector<int32_t> choose_partitions(std::span<const int32_t> items, int threads,
                                         std::vector<float>& distances);
  void insert(std::span<const int32_t> items, std::span<const int32_t> homes, int threads);

  void scan_all(std::span<Scanner> scanners, int threads) const;
  bool search_nearest(Scanner& scanner, int64_t allowed, int threads) const;
  void score_nearest(const Scanner& scanner, int64_t wanted, int64_t allowed) const;
  bool scan_nearest(Scanner& scanner, int64_t wanted, int64_t most) const;
  void finish(const Scanner& scanner, std::span<const int32_t> items, int threads) const;
  void score(const float* query, std::span<const int32_t> items, float* scores) const;

  const std::shared_ptr<const ItemVectors> vectors_;
  const bool cosine_;
  Pages memory_;
  std::vector<CodeList> lists_;  // One for each partition, and then the strays.
  Bitmap held_;
  int64_t size_ = 0;
  float longest_center_ = 0, largest_bias_ = 0;
  float farthest_ = INFINITY;  // The squared distance from a center beyond which an item strays.
  // By item.
  std::vector<uint16_t> homes_;
  std::vector<int32_t> positions_;
  std::vector<float> inverse_lengths_;  // Only for the cosine.
};

// Returns 1 / |vector|, or 0 if the vector is zero or too short for a float to hold that number.
float inverse_length(std::span<const float> vector);

}  // namespace embserve
