// A minimal HTTP client with non-blocking sockets, which a front end uses to call its shards.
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

// Thrown when one replica fails to answer. Another replica of the shard may still succeed.
class ReplicaError : public std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

// One connection: a socket, and the buffer that its replies are read into.
struct Connection {
  explicit Connection(const addrinfo& address);
  Connection(const Connection&) = delete;
  ~Connection();

  const int socket;
  Buffer<char> body;
};

// The address of one replica of a shard, and a pool of idle connections to it. Thread-safe.
class Endpoint : public std::enable_shared_from_this<Endpoint> {
 public:
  // `host` must be an IP address, not a name.
  Endpoint(int replica, const std::string& host, int port);

  std::unique_ptr<Connection> connect() const;
  std::unique_ptr<Connection> take_idle();  // Returns null if no connection is idle.
  void keep(std::unique_ptr<Connection> connection);

  const int replica;
  // Before `doubted_until`, calls try this replica last. Before `stalled_until`, they skip it.
  std::atomic<Nanos> doubted_until{0};
  std::atomic<Nanos> stalled_until{0};

 private:
  std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> address_{nullptr, freeaddrinfo};
  Synchronized<std::vector<std::unique_ptr<Connection>>> idle_;
};

// One HTTP request and its reply. Destroying it early closes the connection, which the shard sees.
class RoundTrip {
 public:
  // `request` must outlive the trip. It may be sent twice, if a reused connection fails.
  RoundTrip(std::shared_ptr<Endpoint> endpoint, std::string_view request);
  RoundTrip(const RoundTrip&) = delete;
  ~RoundTrip();

  // Sends and receives what it can without blocking. Returns whether the reply is complete. Throws
  // a ReplicaError if the connection fails or the reply is malformed.
  bool advance();
  pollfd awaited() const;

  Endpoint& endpoint() const { return *endpoint_; }
  int status() const { return status_; }
  std::string_view json() const { return body().substr(0, json_bytes_); }
  std::string_view tensors() const { return body().substr(json_bytes_); }

 private:
  std::string_view body() const { return {connection_->body.data(), body_bytes_}; }
  bool whole() const { return status_ && received_ == body_bytes_; }
  void receive_head();

  const std::shared_ptr<Endpoint> endpoint_;
  const std::string_view request_;
  std::unique_ptr<Connection> connection_;
  bool reused_;
  size_t sent_ = 0;
  std::string head_;
  int status_ = 0;  // Stays 0 until all headers have arrived.
  size_t body_bytes_ = 0;
  size_t json_bytes_ = 0;
  size_t received_ = 0;
};

}  // namespace embserve
