#include "serving/dealer.h"

namespace embserve {

bool Dealer::deal(const std::shared_ptr<Exchange>& exchange, Replies& replies) const {
  const std::shared_ptr<const Split> split = exchange->split;
  if (auto unit = exchange->version->read_unit(*exchange, split->by)) {
    // The split may have changed while the body arrived, and the model may even be gone.
    if (auto [version, current] = routes_->open(exchange->model, "", split->by, *unit); version) {
      exchange->move_to(std::move(version));
      if (current && current->by == split->by) exchange->unit = std::move(unit);
      exchange->split = std::move(current);
    }
  }
  if (exchange->version->has_room()) return true;
  replies.send(exchange, exchange->ledger->commons->refusal(exchange->version->too_much_work()));
  return false;
}

void Dealer::deal_later(const std::shared_ptr<Exchange>& exchange) {
  waiting_.push(exchange);
  offer(*exchange);
}

void Dealer::deal_next() {
  auto [exchange, has_more] = waiting_.take();
  if (!exchange) return;
  if (has_more) offer(*exchange);
  Replies replies;
  try {
    if (!deal(exchange, replies)) return;
    const std::shared_ptr<Version> version = exchange->version;
    version->submit(exchange, /*on_worker=*/true, replies);
    exchange.reset();
    version->start_work();
  } catch (...) {
    if (exchange) replies.send_error(std::move(exchange));
  }
}

}  // namespace embserve
