#include "cluster/endpoint.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <system_error>

#include "base/error.h"

namespace embserve {
namespace {

// The limit on a reply's headers, and the size of the first read, which also fits a small reply.
constexpr size_t kHeadRoom = 16 << 10;

[[noreturn]] void throw_errno() { throw ReplicaError(std::generic_category().message(errno)); }

// Returns the bytes that `send` or `recv` transferred, or 0 if the call would have blocked.
size_t transferred(ssize_t result) {
  if (result == 0) throw ReplicaError("it closed the connection");
  if (result < 0 && errno != EAGAIN && errno != EINTR) throw_errno();
  return std::max<ssize_t>(result, 0);
}

std::optional<size_t> number_after(std::string_view head, std::string_view label) {
  const size_t at = head.find(label);
  if (at == head.npos) return std::nullopt;
  head.remove_prefix(at + label.size());
  size_t number;
  const auto parsed = std::from_chars(head.data(), head.data() + head.size(), number);
  return parsed.ec == std::errc() ? std::optional(number) : std::nullopt;
}

}  // namespace

Connection::Connection(const addrinfo& address)
    : socket(::socket(address.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) {
  if (socket < 0) throw_errno();
  const int on = 1;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

Connection::~Connection() { close(socket); }

Endpoint::Endpoint(int replica, const std::string& host, int port) : replica(replica) {
  addrinfo hints{}, *found = nullptr;
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  if (getaddrinfo(host.c_str(), text(port).c_str(), &hints, &found) != 0) {
    throw std::invalid_argument(text(quote(host), " is not an IP address"));
  }
  address_.reset(found);
}

std::unique_ptr<Connection> Endpoint::connect() const {
  auto connection = std::make_unique<Connection>(*address_);
  if (::connect(connection->socket, address_->ai_addr, address_->ai_addrlen) &&
      errno != EINPROGRESS) {
    throw_errno();
  }
  return connection;
}

std::unique_ptr<Connection> Endpoint::take_idle() {
  return idle_.with([](auto& idle) -> std::unique_ptr<Connection> {
    if (idle.empty()) return nullptr;
    std::unique_ptr<Connection> connection = std::move(idle.back());
    idle.pop_back();
    return connection;
  });
}

void Endpoint::keep(std::unique_ptr<Connection> connection) {
  connection->body.release_if_huge();
  idle_.with([&](auto& idle) { idle.push_back(std::move(connection)); });
}

RoundTrip::RoundTrip(std::shared_ptr<Endpoint> endpoint, std::string_view request)
    : endpoint_(std::move(endpoint)),
      request_(request),
      connection_(endpoint_->take_idle()),
      reused_(connection_ != nullptr) {}

RoundTrip::~RoundTrip() {
  if (whole() && status_ == 200) endpoint_->keep(std::move(connection_));
}

pollfd RoundTrip::awaited() const {
  return {connection_->socket, static_cast<short>(sent_ < request_.size() ? POLLOUT : POLLIN), 0};
}

bool RoundTrip::advance() {
  try {
    if (!connection_) connection_ = endpoint_->connect();
    if (sent_ < request_.size()) {
      const std::string_view rest = request_.substr(sent_);
      sent_ += transferred(send(connection_->socket, rest.data(), rest.size(), MSG_NOSIGNAL));
      return false;
    }
    if (!status_) receive_head();
    if (status_ && !whole()) {
      char* const rest = connection_->body.data() + received_;
      received_ += transferred(recv(connection_->socket, rest, body_bytes_ - received_, 0));
    }
    return whole();
  } catch (const ReplicaError&) {
    // The shard may have closed a reused connection while it was idle, so retry once on a new one.
    if (!std::exchange(reused_, false) || !head_.empty()) throw;
    connection_.reset();
    sent_ = 0;
    return advance();
  }
}

void RoundTrip::receive_head() {
  char chunk[kHeadRoom];
  head_.append(chunk, transferred(recv(connection_->socket, chunk, sizeof chunk, 0)));
  const size_t end = head_.find("\r\n\r\n");
  if (end == head_.npos && head_.size() < kHeadRoom) return;

  const std::string_view head = std::string_view(head_).substr(0, end);
  const auto status = number_after(head, "HTTP/1.1 ");
  const auto length = number_after(head, "\ncontent-length: ");
  const auto json_length = number_after(head, "\ninference-header-content-length: ");
  if (end == head_.npos || !status || !*status || !length || json_length > length ||
      head_.size() - end - 4 > *length) {
    throw ReplicaError("what answered is not a shard");
  }
  received_ = head_.copy(connection_->body.reserve(*length), *length, end + 4);
  body_bytes_ = *length;
  json_bytes_ = json_length.value_or(*length);
  status_ = static_cast<int>(*status);
}

}  // namespace embserve
