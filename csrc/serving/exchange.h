// One request from its first frame to its reply, and the table of a link's open requests.
#pragma once

#include "experiments/split.h"
#include "link/link.h"
#include "serving/backlog.h"
#include "serving/commons.h"
#include "wire/call.h"

namespace embserve {

class Ledger;
class Version;

// Only the ledger owns an exchange for long. Queues hold weak pointers, and a thread holds a strong
// one while it works on the request. So whoever takes the exchange out of the ledger has ended the
// request, and the exchange gives back all that it holds as soon as no thread is using it.
struct Exchange {
  // `version` has counted the request as open, or is null if the request reaches none.
  Exchange(std::shared_ptr<Ledger> ledger, const FrameHead& head, std::string_view traceparent,
           std::shared_ptr<ModelStats> stats, std::shared_ptr<Version> version);
  ~Exchange();

  // Adds bytes to the body, or throws if the budget has no room for them.
  void append(std::string_view bytes);
  // Makes the request fail at that time on the monotonic clock, unless it has a deadline already.
  void expire_at(Nanos deadline);

  // Whether the version is only provisional, because the body has yet to show the unit.
  bool awaits_unit() const { return split && !split->by.empty(); }
  // `other` must have counted the request as open, and the request must not be submitted yet.
  void move_to(std::shared_ptr<Version> other);
  Body whole_body() const;

  const std::shared_ptr<Ledger> ledger;
  const FrameHead head;
  const std::string model;  // Empty if the request reaches none.
  ContextGuard guard;       // Only the thread that ends the request closes it.

  // One thread at a time uses the rest, and hands the exchange on through a queue.
  std::shared_ptr<Version> version;
  std::shared_ptr<const Split> split;  // Null unless a split chooses the version.
  std::optional<std::string> unit;
  Reservation reservation;
  std::vector<char> body;
  std::optional<Message> message;  // The body's tensors, if they were parsed to find the unit.
  std::shared_ptr<Call> call;
  std::optional<Backlog::Place> place;
  bool is_inside_gate = false;
  Nanos deadline = kNever;
  std::atomic<bool> was_answered = false;
};

// Any thread may call any method.
class Ledger {
 public:
  Ledger(std::shared_ptr<Commons> commons, const LinkFiles& files)
      : commons(std::move(commons)), link(files, Link::kEngine) {}

  void add(std::shared_ptr<Exchange> exchange);
  std::shared_ptr<Exchange> find(uint64_t ticket);
  std::vector<uint64_t> tickets() const;

  // Closes the request's context and sends its reply, unless it has ended already. Flush the link
  // afterwards. The caller should let go of the exchange first, so that its places are free again
  // by the time that the transport hears of the reply.
  void end(uint64_t ticket, Outcome outcome);

  // Adds to the bytes of a model's replies that callers haven't read. They stop counting against
  // the budget when the transport says so, or once it has gone.
  void hold(const std::string& model, int64_t size);
  void forget_unread() {
    unread_.with([](auto& unread) { unread.clear(); });
  }

  const std::shared_ptr<Commons> commons;
  Link link;

 private:
  Synchronized<std::unordered_map<uint64_t, std::shared_ptr<Exchange>>> open_;
  Synchronized<std::map<std::string, Reservation>> unread_;
};

// Ends requests, and wakes each of their transports once, when it is destroyed.
class Replies {
 public:
  Replies() = default;
  Replies(const Replies&) = delete;
  ~Replies();

  void send(std::shared_ptr<Exchange> exchange, Outcome outcome);
  // Ends the request with the exception that is being handled.
  void send_error(std::shared_ptr<Exchange> exchange);

 private:
  std::vector<std::shared_ptr<Ledger>> ledgers_;
};

}  // namespace embserve
