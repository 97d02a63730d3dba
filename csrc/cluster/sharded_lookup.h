#pragma once

#include "batch/remote_lookup.h"
#include "cluster/shard_call.h"

namespace embserve {

// Splits a batch by shard, calls all shards at once, and adds up their sums.
class ShardedLookup final : public RemoteLookup {
 public:
  // The rows of a table from `first_row` up to the next slice's.
  struct Slice {
    int64_t first_row;
    int shard;
    int table;  // Its place among the shard's tables.
  };

  struct Shard {
    std::string head;  // The request's line and headers, which name the version and its update.
    Replicas replicas;
  };

  // Each feature has the slices of its table in order, at most one on a shard; a local one has
  // none.
  ShardedLookup(std::vector<std::vector<Slice>> slices, int shards, Nanos timeout);

  // Batches that have begun keep the routes that they began with.
  void route(std::vector<Shard> shards);

  void look_up(const LookupCall& call, Nanos deadline, BatchRecord& record,
               const std::function<void()>& meanwhile) const override;

 private:
  std::vector<Order> split(const LookupCall& call) const;

  const std::vector<std::vector<Slice>> slices_;
  const int shard_count_;
  const Nanos timeout_;
  Synchronized<std::shared_ptr<const std::vector<Shard>>> shards_;
  mutable std::atomic<size_t> turn_{0};
};

}  // namespace embserve
