#pragma once

#include "base/isa.h"
#include "tables/plan.h"
#include "telemetry/context.h"
#include "wire/message.h"

namespace embserve {

// A shard's side of an order, whose form `cluster/order.h` gives. Faults are RequestErrors.
class ReceivedOrder {
 public:
  // Borrows `tables`, which has a summed feature for each of the shard's tables.
  ReceivedOrder(const LookupPlan& tables, Isa isa, Context& context, std::string_view body,
                size_t json_bytes);

  // The reply is this JSON and then the sums. Its length keeps them aligned.
  const std::string& reply_json() const { return reply_json_; }
  size_t sum_bytes() const { return sum_count_ * sizeof(float); }

  // Unless the order's timeout has passed.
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
