// Python bindings for both ends of a sharded lookup: the front end's calls and a shard's replies.
#include "bindings/bindings.h"
#include "cluster/received_order.h"
#include "cluster/sharded_lookup.h"
#include "telemetry/stores.h"

namespace embserve::bindings {
namespace {

using DescribedSlices = std::vector<std::vector<std::tuple<int64_t, int, int>>>;
using DescribedRoutes = std::vector<std::pair<Text, std::vector<Endpoint*>>>;

void make_sharded_lookup(ShardedLookup* self, const DescribedSlices& described, int shards,
                         double timeout_seconds) {
  std::vector<std::vector<ShardedLookup::Slice>> slices;
  for (const auto& feature : described) {
    auto& own = slices.emplace_back();
    for (const auto& [first_row, shard, table] : feature) own.push_back({first_row, shard, table});
  }
  new (self) ShardedLookup(std::move(slices), shards, static_cast<Nanos>(timeout_seconds * 1e9));
}

void route(ShardedLookup& lookup, const DescribedRoutes& described) {
  std::vector<ShardedLookup::Shard> shards;
  for (const auto& [head, endpoints] : described) {
    shards.push_back({head, convert_all(endpoints, [](auto* e) { return e->shared_from_this(); })});
  }
  lookup.route(std::move(shards));
}

// Runs a lookup that a shard has received. The sums go straight into the reply, to save a copy.
EncodedReply answer_order(const LookupPlan& tables, const ContextGuard& guard,
                          const nb::bytes& body, size_t json_bytes, int threads) {
  const ReceivedOrder order(tables, default_isa(), *guard.context(), view(body), json_bytes);
  const std::string& json = order.reply_json();
  const nb::bytes reply(nullptr, json.size() + order.sum_bytes());
  char* const sums = std::ranges::copy(json, PyBytes_AS_STRING(reply.ptr())).out;
  {
    const nb::gil_scoped_release released;
    order.look_up(reinterpret_cast<float*>(sums), threads);
  }
  return {reply, json.size()};
}

}  // namespace

void bind_cluster(nb::module_& module) {
  nb::class_<Endpoint>(module, "Endpoint")
      .def(nb::new_([](int replica, const Text& host, int port) {
        return std::make_shared<Endpoint>(replica, host, port);
      }));
  nb::class_<ShardedLookup, RemoteLookup>(module, "ShardedLookup")
      .def("__init__", make_sharded_lookup)
      .def("route", route);
  module.def("answer_order", answer_order);
}

}  // namespace embserve::bindings
