// The engine's end of one link. It turns the frames of one transport into requests.
#pragma once

#include "serving/dealer.h"

namespace embserve {

// One thread uses a port at a time, except that any thread may call `stop`.
class Port {
 public:
  Port(std::shared_ptr<Commons> commons, std::shared_ptr<Routes> routes, const LinkFiles& files)
      : routes_(std::move(routes)), ledger_(std::make_shared<Ledger>(std::move(commons), files)) {}

  // Handles the frames that have arrived. A transport in this process calls it itself.
  void pump();
  // Handles frames as they arrive, until `stop`.
  void serve();
  void stop();
  // Ends every open request, for when the transport has gone.
  void abandon(const Outcome& outcome);

  Link& link() { return ledger_->link; }

 private:
  void take(const Link::Piece& piece, Replies& replies);
  std::shared_ptr<Exchange> open(const Frame& frame);
  bool has_room(const Exchange& exchange) const;
  void receive(const std::shared_ptr<Exchange>& exchange, const Link::Piece& piece,
               Replies& replies);

  const std::shared_ptr<Routes> routes_;
  const std::shared_ptr<Ledger> ledger_;
  const std::shared_ptr<Dealer> dealer_ = std::make_shared<Dealer>(routes_);
  std::atomic<bool> is_stopped_ = false;
  std::vector<std::shared_ptr<Version>> given_work_;
};

}  // namespace embserve
