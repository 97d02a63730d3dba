#include "cluster/received_order.h"

#include <algorithm>

#include "base/error.h"
#include "tables/cpu/lookup.h"

namespace embserve {
namespace {

constexpr MessageLimits kOrderLimits{.max_depth = 8, .max_tensors = 5, .max_ids = INT32_MAX};
constexpr int64_t kLongestOrderUs = int64_t{3600} * 1'000'000;

// Returns the named tensor's values, or an empty vector if the message has no such tensor.
template <class T>
std::vector<T> values_of(const Message& message, std::string_view name) {
  const auto tensor = std::ranges::find(message.tensors, name, &TensorView::name);
  if (tensor == message.tensors.end()) return {};
  std::vector<T> values(tensor->count());
  convert(*tensor, std::is_integral_v<T> ? DType::kInt64 : DType::kFp32, values.data());
  return values;
}

}  // namespace

ReceivedOrder::ReceivedOrder(const LookupPlan& tables, Isa isa, Context& context,
                             std::string_view body, size_t json_bytes)
    : isa_(isa) {
  const Message message = read_message(body, json_bytes, kOrderLimits);
  if (const int64_t timeout = message.options.timeout_us) {
    deadline_ = context.opened + std::min(timeout, kLongestOrderUs) * 1000;
  }
  ids_ = values_of<int64_t>(message, "ids");
  weights_ = values_of<float>(message, "weights");
  if (!weights_.empty() && weights_.size() != ids_.size()) bad_input("each id needs one weight");
  offsets_ = values_of<int64_t>(message, "lengths");
  int64_t total = 0;
  for (int64_t& length : offsets_) {
    if (length < 0 || length > std::ssize(ids_) - total) bad_input("'lengths' don't fit 'ids'");
    total += std::exchange(length, total);
  }
  if (total != std::ssize(ids_)) bad_input("'lengths' don't fit 'ids'");
  offsets_.push_back(total);
  lay_out(tables, message);
  describe_reply();
}

void ReceivedOrder::lay_out(const LookupPlan& tables, const Message& message) {
  const auto chosen = values_of<int64_t>(message, "tables");
  const auto bags = values_of<int64_t>(message, "bags");
  if (chosen.size() != bags.size()) bad_input("'tables' and 'bags' must be equally long");
  const int64_t bag_count = std::ssize(offsets_) - 1;
  int64_t first_bag = 0;
  for (size_t run = 0; run < chosen.size(); ++run) {
    if (chosen[run] < 0 || chosen[run] >= std::ssize(tables.features())) {
      bad_input("the shard has no table ", chosen[run]);
    }
    if (bags[run] < 0 || bags[run] > bag_count - first_bag) bad_input("'bags' don't fit 'lengths'");
    features_.push_back(tables.features()[chosen[run]]);
    slots_.push_back({first_bag, bags[run], sum_count_});
    first_bag += bags[run];
    sum_count_ += bags[run] * features_.back().dim;
  }
  if (first_bag != bag_count) bad_input("'bags' don't fit 'lengths'");
}

void ReceivedOrder::describe_reply() {
  KernelCalls kernels;
  for (int type = 0; type < kRowTypeCount; ++type) {
    const auto rows = static_cast<RowType>(type);
    if (std::ranges::count(features_, rows, &Feature::type)) {
      count_kernel(kernels, cpu_lookup_kernel(name_of(isa_), name_of(rows)), 1);
    }
  }
  JsonWriter json(reply_json_);
  json.object([&] {
    json.key("outputs").array([&] {
      json.object([&] {
        json.key("name").value("sums");
        json.key("datatype").value("FP32");
        json.key("shape").array([&] { json.value(sum_count_); });
        json.key("parameters").object([&] { json.key("binary_data_size").value(sum_bytes()); });
      });
    });
    write_kernels(json, kernels);
  });
  reply_json_.resize(round_up(reply_json_.size(), sizeof(float)), ' ');
}

void ReceivedOrder::look_up(float* sums, int threads) const {
  if (monotonic_now() >= deadline_) {
    throw RequestError(ErrorKind::kTimeout,
                       "the call's timeout passed before the shard could run it");
  }
  // A lookup call has one output stride, so each call takes consecutive runs of the same width.
  for (size_t begin = 0, end = 0; begin < features_.size(); begin = end) {
    const int32_t dim = features_[begin].dim;
    int64_t most_bags = 0;
    for (; end < features_.size() && features_[end].dim == dim; ++end) {
      most_bags = std::max(most_bags, slots_[end].bag_count);
    }
    const LookupCall call{.features = &features_[begin],
                          .feature_count = static_cast<int32_t>(end - begin),
                          .batch = most_bags,
                          .slots = &slots_[begin],
                          .ids = {ids_.data(), /*wide=*/true},
                          .id_count = std::ssize(ids_),
                          .spare_ids = true,
                          .offsets = {offsets_.data(), /*wide=*/true},
                          .weights = weights_.empty() ? nullptr : weights_.data(),
                          .out = sums,
                          .out_stride = dim};
    if (lookup_on_cpu(call, isa_, threads) != LookupStatus::kOk) {
      bad_input("an id is outside the shard's rows");
    }
  }
}

}  // namespace embserve
