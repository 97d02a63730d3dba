#include "cluster/shard_call.h"

#include <algorithm>

#include "base/error.h"
#include "wire/json_reader.h"

namespace embserve {
namespace {

// A call asks the next replica after this fraction of the timeout. That is soon enough that a
// silent replica doesn't back up the model's queue until it refuses requests.
constexpr int kPatienceDivisor = 8;
constexpr Nanos kMostPatience = 250'000'000;
// A slow or failed replica is tried last for this many timeouts. By then, a dead replica has also
// missed its heartbeat.
constexpr int kTimeoutsOfDoubt = 2;
// A replica that timed out is skipped for this long. The requests of a failed batch are retried one
// by one, and should fail at once instead of each waiting for the timeout.
constexpr Nanos kStalledTime = 500'000'000;
constexpr int kReplyDepth = 8;

Nanos patience(Nanos timeout) { return std::min(timeout / kPatienceDivisor, kMostPatience); }

// Reads the next JSON object, calling `read` for the member `name` and skipping the others.
template <class Read>
void at_member(JsonReader& json, std::string_view name, Read&& read) {
  json.object([&](std::string_view key) { key == name ? read() : json.skip(); });
}

Kernel read_kernel(JsonReader& json) {
  Kernel kernel;
  json.object([&](std::string_view key) {
    const auto field = std::ranges::find(kKernelFields, key, &KernelField::first);
    field == std::end(kKernelFields) ? json.skip() : void(kernel.*field->second = json.string());
  });
  return kernel;
}

}  // namespace

ShardCall::ShardCall(int shard, const Order& order, std::string request, Replicas replicas,
                     size_t turn, Nanos timeout)
    : shard_(shard),
      order_(order),
      request_(std::move(request)),
      timeout_(timeout),
      unasked_(std::move(replicas)) {
  if (std::erase_if(unasked_, [&](const auto& one) { return one->stalled_until > started_; })) {
    problem_ = "it has just timed out";
  }
  if (unasked_.empty()) give_up();
  std::ranges::rotate(unasked_, unasked_.begin() + turn % unasked_.size());
  std::ranges::partition(unasked_, [&](const auto& one) { return one->doubted_until > started_; });
  ask_next();
}

Nanos ShardCall::await(std::vector<pollfd>& sockets) const {
  if (answered()) return INT64_MAX;
  for (const RoundTrip& trip : trips_) sockets.push_back(trip.awaited());
  return last_asked_ + (unasked_.empty() ? timeout_ : patience(timeout_));
}

void ShardCall::advance(std::span<const pollfd>& polled) {
  if (answered()) return;
  const std::span<const pollfd> own = polled.first(trips_.size());
  polled = polled.subspan(own.size());
  auto next = trips_.begin();
  for (const pollfd& socket : own) {
    RoundTrip& trip = *next++;
    if (socket.revents) advance(trip);
    if (answered()) return;
  }

  const Nanos now = monotonic_now(), waited = now - last_asked_;
  if (!unasked_.empty()) {
    if (trips_.empty() || waited >= patience(timeout_)) ask_next();
  } else if (trips_.empty()) {
    give_up();
  } else if (waited >= timeout_) {
    for (RoundTrip& silent : trips_) silent.endpoint().stalled_until = now + kStalledTime;
    problem_ = text("it did not answer within ", timeout_ / 1'000'000, " ms");
    give_up();
  }
}

void ShardCall::ask_next() {
  last_asked_ = monotonic_now();
  for (RoundTrip& slow : trips_) {
    slow.endpoint().doubted_until = last_asked_ + kTimeoutsOfDoubt * timeout_;
  }
  do {
    if (unasked_.empty()) give_up();
    RoundTrip& trip = trips_.emplace_back(std::move(unasked_.back()), request_);
    unasked_.pop_back();
    ++attempts_;
    advance(trip);
  } while (trips_.empty());
}

// If the trip fails, this destroys it and marks its replica to be tried last.
void ShardCall::advance(RoundTrip& trip) {
  try {
    if (trip.advance()) take_answer(trip);
  } catch (const std::runtime_error& error) {
    problem_ = error.what();
    trip.endpoint().doubted_until = monotonic_now() + kTimeoutsOfDoubt * timeout_;
    trips_.remove_if([&](const RoundTrip& each) { return &each == &trip; });
  }
}

void ShardCall::take_answer(RoundTrip& trip) {
  JsonReader json(trip.json(), kReplyDepth);
  if (trip.status() != 200) {
    std::string message = text("it answered with the status ", trip.status());
    at_member(json, "error", [&] { message = json.string(); });
    throw ReplicaError(message);
  }
  if (trip.tensors().size() != order_.sum_bytes()) {
    throw ReplicaError("its reply doesn't fit the request");
  }
  KernelCalls kernels;
  at_member(json, "kernels",
            [&] { json.array([&] { count_kernel(kernels, read_kernel(json), 1); }); });
  answer_ = ShardRecord{.shard = shard_,
                        .replica = trip.endpoint().replica,
                        .attempts = attempts_,
                        .ids = order_.id_count(),
                        .bytes_sent = request_.size(),
                        .bytes_received = trip.json().size() + trip.tensors().size(),
                        .time = monotonic_now() - started_,
                        .kernels = std::move(kernels)};
  trips_.remove_if([&](const RoundTrip& each) { return &each != &trip; });
}

void ShardCall::deliver(BatchRecord& record) {
  order_.deliver(trips_.front().tensors());
  for (auto [kernel, calls] : answer_->kernels) {
    kernel.device = text("shard:", shard_);
    count_kernel(record.kernels, kernel, calls);
  }
  record.shards.push_back(std::move(*answer_));
}

void ShardCall::give_up() const {
  throw RequestError(ErrorKind::kShardUnavailable,
                     text("shard ", shard_, " is unavailable (", problem_, "): try again shortly"));
}

}  // namespace embserve
