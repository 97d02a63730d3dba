#include "cluster/sharded_lookup.h"

#include <algorithm>

#include "base/error.h"

namespace embserve {
namespace {

// Calls `use(begin, end, out)` with each bag's range of ids, and where its results go.
template <class Use>
void for_each_bag(const LookupCall& call, int feature, Use&& use) {
  const Slot slot = call.slot(feature);
  for (int64_t bag = 0; bag < slot.bag_count; ++bag) {
    const int64_t at = slot.first_bag + bag;
    use(call.offsets[at], call.offsets[at + 1], call.first_row(slot, bag));
  }
}

// Zeroes the outputs that no shard's result will overwrite.
void clear_results(const LookupCall& call, int index, bool split) {
  const Feature& feature = call.features[index];
  for_each_bag(call, index, [&](int64_t begin, int64_t end, float* out) {
    if (!split && begin < end) return;
    std::fill_n(out, (feature.pooling == Pooling::kNone ? end - begin : 1) * feature.dim, 0.f);
  });
}

void divide_means(const LookupCall& call, int index) {
  const Feature& feature = call.features[index];
  if (feature.pooling != Pooling::kMean) return;
  for_each_bag(call, index, [&](int64_t begin, int64_t end, float* out) {
    const float scale = 1 / static_cast<float>(std::max<int64_t>(end - begin, 1));
    std::for_each_n(out, feature.dim, [&](float& sum) { sum *= scale; });
  });
}

const ShardedLookup::Slice& slice_with(const std::vector<ShardedLookup::Slice>& slices,
                                       int64_t id) {
  return std::ranges::upper_bound(slices, id, {}, &ShardedLookup::Slice::first_row)[-1];
}

Nanos time_left(Nanos deadline) {
  const Nanos left = deadline - monotonic_now();
  if (left > 0) return left;
  throw timed_out();
}

void wait_for_all(std::list<ShardCall>& calls, Nanos deadline) {
  std::vector<pollfd> sockets;
  while (!std::ranges::all_of(calls, &ShardCall::answered)) {
    sockets.clear();
    Nanos until = deadline;
    for (const ShardCall& call : calls) until = std::min(until, call.await(sockets));
    const Nanos wait = std::max<Nanos>(until - monotonic_now(), 0);
    poll(sockets.data(), sockets.size(), static_cast<int>(ceil_div<Nanos>(wait, 1'000'000)));
    time_left(deadline);  // Throws first, so that no shard is blamed for refusing a late call.
    std::span<const pollfd> polled = sockets;
    for (ShardCall& call : calls) call.advance(polled);
  }
}

}  // namespace

ShardedLookup::ShardedLookup(std::vector<std::vector<Slice>> slices, int shards, Nanos timeout)
    : slices_(std::move(slices)), shard_count_(shards), timeout_(timeout) {
  route(std::vector<Shard>(shards));
}

void ShardedLookup::route(std::vector<Shard> shards) {
  if (std::ssize(shards) != shard_count_) throw std::invalid_argument("each shard needs a route");
  auto fresh = std::make_shared<const std::vector<Shard>>(std::move(shards));
  shards_.with([&](auto& current) { current.swap(fresh); });
}

std::vector<Order> ShardedLookup::split(const LookupCall& call) const {
  if (!call.ids.wide) throw std::invalid_argument("shards take ids of 64 bits");
  const auto* const ids = static_cast<const int64_t*>(call.ids.data);
  std::vector<Order> orders(shard_count_);
  for (Order& order : orders) {
    order.reserve(2 * call.id_count / shard_count_, call.batch * call.feature_count / shard_count_);
  }
  for (int index = 0; index < call.feature_count; ++index) {
    const std::vector<Slice>& slices = slices_.at(index);
    if (slices.empty()) continue;
    const int dim = call.features[index].dim;
    const bool whole = slices.size() == 1, pooled = call.features[index].pooling != Pooling::kNone;
    for (const Slice& slice : slices) orders.at(slice.shard).begin_run(slice.table, dim, whole);
    for_each_bag(call, index, [&](int64_t begin, int64_t end, float* out) {
      const int64_t step = whole && pooled ? end - begin : 1;
      for (int64_t i = begin; i < end; i += step, out += pooled ? 0 : dim) {
        const Slice& slice = slice_with(slices, ids[i]);
        orders[slice.shard].add({ids + i, ids + i + step}, slice.first_row,
                                call.weights ? call.weights + i : nullptr, out);
      }
    });
  }
  return orders;
}

void ShardedLookup::look_up(const LookupCall& call, Nanos deadline, BatchRecord& record,
                            const std::function<void()>& meanwhile) const {
  const std::vector<Order> orders = split(call);
  const auto shards = shards_.copy();
  const Nanos allowed = std::min(timeout_, time_left(deadline));
  const size_t turn = turn_.fetch_add(1, std::memory_order_relaxed);
  std::list<ShardCall> calls;
  for (int shard = 0; shard < shard_count_; ++shard) {
    const Order& order = orders[shard];
    const auto& [head, replicas] = (*shards)[shard];
    if (order.id_count() == 0) continue;
    calls.emplace_back(shard, order, order.to_request(head, allowed), replicas, turn, timeout_);
  }

  meanwhile();
  for (int index = 0; index < call.feature_count; ++index) {
    if (!slices_[index].empty()) clear_results(call, index, slices_[index].size() > 1);
  }
  wait_for_all(calls, deadline);
  // Adds the sums in shard order, not in order of arrival, so that rounding is reproducible.
  for (ShardCall& answered : calls) answered.deliver(record);
  for (int index = 0; index < call.feature_count; ++index) {
    if (!slices_[index].empty()) divide_means(call, index);
  }
}

}  // namespace embserve
