#pragma once

#include <list>

#include "cluster/endpoint.h"
#include "cluster/order.h"
#include "telemetry/trace.h"

namespace embserve {

using Replicas = std::vector<std::shared_ptr<Endpoint>>;

// Gets one order's sums from whichever replica of the shard answers first. It also asks the next
// replica as soon as one fails or is slow. If no replica answers, it throws kShardUnavailable.
class ShardCall {
 public:
  // Starts sending the request. `order` must outlive the call. `turn` picks the first replica.
  ShardCall(int shard, const Order& order, std::string request, Replicas replicas, size_t turn,
            Nanos timeout);
  ShardCall(const ShardCall&) = delete;

  // Appends the sockets to poll. Returns the time by which to call `advance` even if none is ready.
  Nanos await(std::vector<pollfd>& sockets) const;
  // Handles the poll results for this call's sockets, and removes them from the front of `polled`.
  void advance(std::span<const pollfd>& polled);
  bool answered() const { return answer_.has_value(); }

  // Writes the sums to their destinations, and records the call. Requires `answered()`.
  void deliver(BatchRecord& record);

 private:
  void ask_next();
  void advance(RoundTrip& trip);
  void take_answer(RoundTrip& trip);
  [[noreturn]] void give_up() const;

  const int shard_;
  const Order& order_;
  const std::string request_;
  const Nanos timeout_;
  const Nanos started_ = monotonic_now();
  Replicas unasked_;  // The next replica to ask is at the back.
  Nanos last_asked_ = 0;
  int attempts_ = 0;
  std::list<RoundTrip> trips_;
  std::string problem_ = "no replica of it is up";
  std::optional<ShardRecord> answer_;
};

}  // namespace embserve
