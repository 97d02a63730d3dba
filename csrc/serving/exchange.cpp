#include "serving/exchange.h"

#include "serving/version.h"

namespace embserve {
namespace {

// A body's stated length is trusted this far, or to eight times what has arrived.
constexpr size_t kTrustedBodyBytes = 1 << 20;

}  // namespace

Exchange::Exchange(std::shared_ptr<Ledger> own_ledger, const FrameHead& head,
                   std::string_view traceparent, std::shared_ptr<ModelStats> stats,
                   std::shared_ptr<Version> own_version)
    : ledger(std::move(own_ledger)),
      head(head),
      model(stats->model),
      guard(ledger->commons->stores, std::move(stats), traceparent),
      version(std::move(own_version)),
      reservation(ledger->commons->budget, model) {}

Exchange::~Exchange() {
  if (deadline != kNever) ledger->commons->alarms.cancel({deadline, this});
  call.reset();
  if (version) version->release(*this);
}

void Exchange::append(std::string_view bytes) {
  reservation.grow(bytes.size());
  const size_t size = body.size() + bytes.size(), stated = head.size;
  if (size > body.capacity() && size <= stated) {
    body.reserve(std::min(stated, std::max(8 * size, kTrustedBodyBytes)));
  }
  body.insert(body.end(), bytes.begin(), bytes.end());
}

void Exchange::expire_at(Nanos time) {
  if (time == kNever || deadline != kNever) return;
  deadline = time;
  ledger->commons->alarms.set({time, this}, [ledger = ledger, ticket = head.ticket] {
    ledger->end(ticket, ledger->commons->refusal(timed_out()));
    ledger->link.flush();
  });
}

void Exchange::move_to(std::shared_ptr<Version> other) {
  if (other != version) guard.count_for(other->stats);
  std::exchange(version, std::move(other))->count_open(-1);
}

Body Exchange::whole_body() const {
  const std::string_view bytes(body.data(), body.size());
  switch (head.operation) {
    case Operation::kInfer:
      return {Body::kInfer, bytes, head.json_bytes ? head.json_bytes : bytes.size()};
    case Operation::kGrpc:
      return {Body::kGrpc, bytes};
    default:
      return {Body::kPredict, bytes};
  }
}

void Ledger::add(std::shared_ptr<Exchange> exchange) {
  open_.with([&](auto& open) { open.emplace(exchange->head.ticket, exchange); });
}

std::shared_ptr<Exchange> Ledger::find(uint64_t ticket) {
  return open_.with([&](auto& open) {
    const auto entry = open.find(ticket);
    return entry == open.end() ? nullptr : entry->second;
  });
}

std::vector<uint64_t> Ledger::tickets() const {
  return open_.with([](const auto& open) {
    std::vector<uint64_t> tickets;
    for (const auto& entry : open) tickets.push_back(entry.first);
    return tickets;
  });
}

void Ledger::end(uint64_t ticket, Outcome outcome) {
  auto entry = open_.with([&](auto& open) { return open.extract(ticket); });
  if (!entry) return;
  Exchange& exchange = *entry.mapped();
  const std::array<char, 32> id = exchange.guard.context()->id.hex();
  // The context closes first, so whoever has the reply can read its trace and send its feedback.
  const auto stats = exchange.guard.close(outcome.status, outcome.cause);
  exchange.was_answered = outcome.cause.empty();
  // Only the thread that has the request can answer it, so no other is using the log's entry.
  std::shared_ptr<LogEntry>& logged = exchange.guard.context()->log_entry;
  if (outcome.cause.empty() && logged && logged->rows) commons->log->push(std::move(logged));

  Frame frame{{.kind = Frame::kReply, .ticket = ticket}};
  frame.json_bytes = outcome.json_bytes;
  frame.texts = {std::string_view(id.data(), id.size()), outcome.cause, stats->model,
                 stats->version};
  frame.payload = outcome.body;
  std::shared_ptr<const std::string> large;
  if (outcome.body.size() > Link::kLargestPiece) {
    large = std::make_shared<const std::string>(std::move(outcome.body));
    frame.payload = *large;
    frame.size = large->size();
    hold(stats->model, frame.size);
  }
  entry = {};
  link.send(frame, std::move(large));
}

void Ledger::hold(const std::string& model, int64_t size) {
  unread_.with([&](auto& unread) {
    unread.try_emplace(model, commons->budget, model).first->second.charge(size);
  });
}

Replies::~Replies() {
  for (const auto& ledger : ledgers_) ledger->link.flush();
}

void Replies::send(std::shared_ptr<Exchange> exchange, Outcome outcome) {
  Ledger& ledger = *exchange->ledger;
  if (!std::ranges::count(ledgers_, exchange->ledger)) ledgers_.push_back(exchange->ledger);
  const uint64_t ticket = exchange->head.ticket;
  exchange.reset();
  ledger.end(ticket, std::move(outcome));
}

void Replies::send_error(std::shared_ptr<Exchange> exchange) {
  const Commons& commons = *exchange->ledger->commons;
  Outcome outcome;
  try {
    throw;
  } catch (const RequestError& error) {
    outcome = commons.refusal(error);
  } catch (...) {
    const RequestId id = exchange->guard.context()->id;
    outcome = commons.explain(std::current_exception(), id, exchange->model);
  }
  send(std::move(exchange), std::move(outcome));
}

}  // namespace embserve
