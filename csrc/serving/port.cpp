#include "serving/port.h"

#include "serving/survive.h"

namespace embserve {

void Port::pump() {
  {
    Replies replies;
    link().receive([&](const Link::Piece& piece) {
      survive([&] { take(piece, replies); });
      return true;
    });
  }
  link().flush();
  for (const auto& version : given_work_) survive([&] { version->start_work(); });
  given_work_.clear();
}

void Port::serve() {
  while (!is_stopped_) {
    pump();
    link().await_frames() ? link().wait_for_bell() : link().stop_awaiting();
  }
}

void Port::stop() {
  is_stopped_ = true;
  link().ring_own_bell();
}

void Port::abandon(const Outcome& outcome) {
  for (uint64_t ticket : ledger_->tickets()) ledger_->end(ticket, outcome);
  ledger_->forget_unread();
}

void Port::take(const Link::Piece& piece, Replies& replies) {
  const Frame& frame = piece.frame;
  const std::string_view first_text = frame.texts[0], second_text = frame.texts[1];
  if (frame.kind == Frame::kHold) return ledger_->hold(std::string(first_text), frame.size);
  if (frame.kind == Frame::kRefuse) {
    ledger_->add(
        std::make_shared<Exchange>(ledger_, frame, second_text, routes_->unrouted, nullptr));
  }
  if (frame.kind == Frame::kRefuse || frame.kind == Frame::kAbort) {
    return ledger_->end(frame.ticket, {frame.status, std::string(first_text), ""});
  }
  const bool is_new = frame.kind == Frame::kAsk && piece.is_first();
  std::shared_ptr<Exchange> exchange = is_new ? open(frame) : ledger_->find(frame.ticket);
  if (!exchange) return;
  try {
    if (!exchange->version) routes_->explain(first_text, second_text);
    // A body may take long to arrive, so there must be room both at its start and at its end.
    if ((is_new || (piece.is_first() && frame.ends_body)) && !has_room(*exchange)) {
      // Nothing is thrown here, because in overload the cost of a refusal decides the throughput.
      Outcome refusal = ledger_->commons->refusal(exchange->version->too_much_work());
      return replies.send(std::move(exchange), std::move(refusal));
    }
    receive(exchange, piece, replies);
  } catch (...) {
    if (exchange) replies.send_error(std::move(exchange));
  }
}

std::shared_ptr<Exchange> Port::open(const Frame& frame) {
  const auto [model, number, traceparent, unused] = frame.texts;
  auto [version, split] = routes_->open(model, number);
  const auto& stats = version ? version->stats : routes_->unrouted;
  std::shared_ptr<Exchange> exchange;
  try {
    exchange = std::make_shared<Exchange>(ledger_, frame, traceparent, stats, version);
  } catch (...) {
    if (version) version->count_open(-1);
    throw;
  }
  exchange->split = std::move(split);
  ledger_->add(exchange);
  return exchange;
}

// One arm that is overloaded must not get the users of the others refused.
bool Port::has_room(const Exchange& exchange) const {
  return exchange.version->has_room() ||
         (exchange.awaits_unit() &&
          std::ranges::any_of(routes_->arms_of(exchange.model), &Version::has_room));
}

void Port::receive(const std::shared_ptr<Exchange>& exchange, const Link::Piece& piece,
                   Replies& replies) {
  const Frame& frame = piece.frame;
  exchange->append(frame.payload);
  if (!piece.is_last()) return;
  if (!frame.ends_body) return link().send({{.kind = Frame::kGoOn, .ticket = frame.ticket}});
  if (exchange->awaits_unit()) {
    exchange->guard.context()->arrived = monotonic_now();
    if (exchange->body.size() > Version::kLargestBodyOnPort) return dealer_->deal_later(exchange);
    if (!dealer_->deal(exchange, replies)) return;
  }
  const std::shared_ptr<Version>& version = exchange->version;
  if (!std::ranges::count(given_work_, version)) given_work_.push_back(version);
  version->submit(exchange, /*on_worker=*/false, replies);
}

}  // namespace embserve
