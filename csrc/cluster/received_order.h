#pragma once

#include "base/isa.h"
#include "tables/plan.h"
#include "telemetry/context.h"
#include "wire/message.h"

namespace embserve {

// Parses and runs an order (see `cluster/order.h`) on a shard. A bad order throws a RequestError.
class ReceivedOrder {
 public:
  // `tables` has one sum-pooled feature for each of the shard's tables, and must outlive the order.
  ReceivedOrder(const LookupPlan& tables, Isa isa, Context& context, std::string_view body,
                size_t json_bytes);

  // The reply is this JSON followed by the sums. The JSON is padded so that the sums are aligned.
  const std::string& reply_json() const { return reply_json_; }
  size_t sum_bytes() const { return sum_count_ * sizeof(float); }

  // Writes `sum_bytes()` bytes to `sums`. Throws kTimeout if the order's timeout has passed.
  void look_up(float* sums, int threads) const;

 private:
  void lay_out(const LookupPlan& tables, const Message& message);
  void describe_reply();

  const Isa isa_;
  Nanos deadline_ = INT64_MAX;
  std::vector<Feature> features_;  // One for each run of bags.
  std::vector<Slot> slots_;
  std::vector<int64_t> offsets_;
  std::vector<int64_t> ids_;
  std::vector<float> weights_;
  int64_t sum_count_ = 0;
  std::string reply_json_;
};

}  // namespace embserve
