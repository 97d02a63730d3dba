// An order is what a front end asks of a shard. It is an inference request in the binary protocol:
//
//   tables   INT32 [K]  for each run of bags, which of the shard's tables it reads
//   bags     INT32 [K]  how many bags each run has
//   lengths  INT32 [B]  how many ids each bag has
//   ids      INT64 [N]  counted from the shard's first row of the table
//   weights  FP32  [N]  if the model has any
//
// The one output, `sums`, is flat, and holds each bag's sum in turn. No bag is empty, and an
// unpooled id is a bag by itself, so nothing crosses the network as padding.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/clock.h"

namespace embserve {

// One shard's part of a batch's lookup, and the address where each returned sum belongs.
class Order {
 public:
  // Starts a feature's bags. If the shard has the `whole` table, `deliver` copies its sums.
  // Otherwise `deliver` adds them to the destinations, which the caller must zero first.
  void begin_run(int table, int dim, bool whole) { runs_.push_back({table, dim, whole, 0}); }

  // Adds ids. Consecutive calls with the same destination form one bag. `weights` may be null.
  void add(std::span<const int64_t> ids, int64_t first_row, const float* weights,
           float* destination) {
    if (destinations_.empty() || destinations_.back() != destination) {
      destinations_.push_back(destination);
      lengths_.push_back(0);
      ++runs_.back().bags;
    }
    lengths_.back() += static_cast<int32_t>(ids.size());
    for (int64_t id : ids) ids_.push_back(id - first_row);
    if (weights) weights_.insert(weights_.end(), weights, weights + ids.size());
  }

  void reserve(size_t ids, size_t bags);

  int64_t id_count() const { return std::ssize(ids_); }
  size_t sum_bytes() const;

  // Returns the HTTP request. `head` has the request line and all headers but the two lengths.
  std::string to_request(std::string head, Nanos timeout) const;

  // Writes the shard's sums to their destinations. `sums` must be `sum_bytes()` long.
  void deliver(std::string_view sums) const;

 private:
  struct Run {
    int32_t table;
    int32_t dim;
    bool whole;
    int32_t bags;
  };

  std::vector<Run> runs_;
  std::vector<int32_t> lengths_;
  std::vector<int64_t> ids_;
  std::vector<float> weights_;
  std::vector<float*> destinations_;
};

}  // namespace embserve
