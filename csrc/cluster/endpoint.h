// Just enough of an HTTP client to call our own server, on sockets that never block.
#pragma once

#include <netdb.h>
#include <poll.h>

#include <atomic>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/synchronized.h"

namespace embserve {

// One replica failed to answer. Another may yet.
class ReplicaError : public std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

// A socket, with the memory that its replies are read into.
struct Link {
  explicit Link(const addrinfo& address);
  Link(const Link&) = delete;
  ~Link();

  const int socket;
  Buffer<char> body;
};

// Where one replica of a shard listens, and the idle connections to it. For any thread.
class Endpoint : public std::enable_shared_from_this<Endpoint> {
 public:
  // `host` is an IP address.
  Endpoint(int replica, const std::string& host, int port);

  std::unique_ptr<Link> connect() const;
  std::unique_ptr<Link> take_idle();  // Null if there is none.
  void keep(std::unique_ptr<Link> link);

  const int replica;
  // Until the first it is asked only after the other replicas, and until the second not at all.
  std::atomic<Nanos> doubted_until{0};
  std::atomic<Nanos> stalled_until{0};

 private:
  std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> address_{nullptr, freeaddrinfo};
  Synchronized<std::vector<std::unique_ptr<Link>>> idle_;
};

// One request and its reply. Dropping it early closes its connection, which tells the server.
class Exchange {
 public:
  // Borrows the request, which must be safe to send twice.
  Exchange(std::shared_ptr<Endpoint> endpoint, std::string_view request);
  Exchange(const Exchange&) = delete;
  ~Exchange();

  // Does what can be done without waiting, and returns whether the reply is whole. Throws a
  // ReplicaError.
  bool advance();
  pollfd awaited() const;

  Endpoint& endpoint() const { return *endpoint_; }
  int status() const { return status_; }
  std::string_view json() const { return body().substr(0, json_bytes_); }
  std::string_view tensors() const { return body().substr(json_bytes_); }

 private:
  std::string_view body() const { return {link_->body.data(), body_bytes_}; }
  bool whole() const { return status_ && received_ == body_bytes_; }
  void send();
  void receive_head();
  void receive_body();

  const std::shared_ptr<Endpoint> endpoint_;
  const std::string_view request_;
  std::unique_ptr<Link> link_;
  bool reused_;
  size_t sent_ = 0;
  std::string head_;
  int status_ = 0;  // Until the head is whole.
  size_t body_bytes_ = 0;
  size_t json_bytes_ = 0;
  size_t received_ = 0;
};

}  // namespace embserve
