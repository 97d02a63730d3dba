#pragma once

#include <list>

#include "cluster/endpoint.h"
#include "cluster/order.h"
#include "telemetry/trace.h"

namespace embserve {

using Replicas = std::vector<std::shared_ptr<Endpoint>>;

// Gets one order's sums from whichever replica of its shard answers first. It asks the next replica
// as soon as one fails or is slow. Whatever it throws is a RequestError of the kind
// kShardUnavailable.
class ShardCall {
 public:
  // Sends the request, and borrows the order. `turn` spreads calls over the replicas.
  ShardCall(int shard, const Order& order, std::string request, Replicas replicas, size_t turn,
            Nanos timeout);
  ShardCall(const ShardCall&) = delete;

  // Adds the sockets that it waits for, and returns when it must go on even if they are silent.
  Nanos await(std::vector<pollfd>& sockets) const;
  // Takes its own sockets off the front of `polled`.
  void advance(std::span<const pollfd>& polled);
  bool answered() const { return answer_.has_value(); }

  // Once it is answered: takes the sums to their destinations.
  void deliver(BatchRecord& record);

 private:
  void ask_next();
  void advance(Exchange& exchange);
  void take_answer(Exchange& exchange);
  [[noreturn]] void give_up() const;

  const int shard_;
  const Order& order_;
  const std::string request_;
  const Nanos timeout_;
  const Nanos started_ = monotonic_now();
  Replicas unasked_;  // The next is at the back.
  Nanos last_asked_ = 0;
  int attempts_ = 0;
  std::list<Exchange> exchanges_;
  std::string problem_ = "no replica of it is up";
  std::optional<ShardRecord> answer_;
};

}  // namespace embserve
