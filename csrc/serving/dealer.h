// Moves a request to its unit's arm of a split, once its body is whole. Until then the request has
// a version that was drawn at random, which limits it and counts it if it fails.
#pragma once

#include "serving/routes.h"

namespace embserve {

// Any thread may call any method. A dealer must be made by `make_shared`.
class Dealer : public std::enable_shared_from_this<Dealer> {
 public:
  explicit Dealer(std::shared_ptr<Routes> routes) : routes_(std::move(routes)) {}

  // Returns whether the request is to be submitted, which it isn't if it has been refused. Throws a
  // RequestError for a malformed body.
  bool deal(const std::shared_ptr<Exchange>& exchange, Replies& replies) const;
  // Has a worker deal the request, and decode it while its tensors are in the cache.
  void deal_later(const std::shared_ptr<Exchange>& exchange);

 private:
  void deal_next();
  void offer(const Exchange& exchange) {
    exchange.ledger->commons->workers.offer({shared_from_this(), &lane_});
  }

  const std::shared_ptr<Routes> routes_;
  WaitingLine waiting_;
  Lane lane_{[this](int) { return deal_next(), nullptr; }, INT32_MAX};
};

}  // namespace embserve
