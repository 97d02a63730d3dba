#pragma once

#include "batch/remote_lookup.h"
#include "cluster/shard_call.h"

namespace embserve {

// Splits a batch by shard, calls all shards at once, and adds up their sums.
class ShardedLookup final : public RemoteLookup {
 public:
  // The rows of a table that one shard holds, from `first_row` up to the next slice's first row.
  struct Slice {
    int64_t first_row;
    int shard;
    int table;  // The table's index among the shard's tables.
  };

  struct Shard {
    std::string head;  // The HTTP request line and headers, which name the version and its update.
    Replicas replicas;
  };

  // `slices` lists, for each feature, the slices of its table in row order, with at most one on
  // each shard. The list is empty for a table that this process holds.
  ShardedLookup(std::vector<std::vector<Slice>> slices, int shards, Nanos timeout);

  // Replaces the routes to the shards. Batches that have already started keep the old routes.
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
