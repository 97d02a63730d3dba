#include "wire/call.h"

#include "wire/grpc_request.h"
#include "wire/instances.h"
#include "wire/join.h"

namespace embserve {
namespace {

constexpr size_t kLongestTextKept = 128;

MessageLimits limits_for(const Schema& schema) {
  const int64_t most_bags = std::ssize(schema.inputs) * schema.limits.rows + 1;
  // Allows some extra tensors, since an error about a wrong name helps more than one about a count.
  return {schema.limits.json_depth, schema.tensor_names.size() + schema.outputs.size() + 256,
          std::max(schema.limits.ids, most_bags)};
}

Message read_body(const Body& body, const Schema& schema, const Catalog* catalog) {
  return body.format == Body::kPredict ? read_instances(body.bytes, schema, catalog)
                                       : read_tensors(body, schema);
}

}  // namespace

Message read_tensors(const Body& body, const Schema& schema) {
  if (body.format == Body::kGrpc) return read_grpc_request(body.bytes, limits_for(schema));
  return read_message(body.bytes, body.json_bytes, limits_for(schema));
}

Nanos deadline_in(const Body& body, const Schema& schema, Nanos opened) {
  if (body.format == Body::kGrpc) return deadline_for(read_grpc_options(body.bytes), opened);
  const bool is_infer = body.format == Body::kInfer;
  const std::string_view json = body.bytes.substr(0, is_infer ? body.json_bytes : SIZE_MAX);
  if (json.find("timeout") == json.npos) return kNever;  // This is much quicker than parsing.
  return deadline_for(read_options(json, schema.limits.json_depth, !is_infer), opened);
}

Call::Call(std::shared_ptr<const Schema> schema, std::shared_ptr<Context> context, Message message,
           const Catalog* catalog)
    : schema_(std::move(schema)), context_(std::move(context)), message_(std::move(message)) {
  sort_inputs(catalog, /*joins=*/true);
}

Call::Call(std::shared_ptr<const Schema> schema, std::shared_ptr<Context> context, const Body& body,
           const Catalog* catalog)
    : schema_(std::move(schema)),
      context_(std::move(context)),
      message_(read_body(body, *schema_, catalog)) {
  sort_inputs(catalog, /*joins=*/body.format != Body::kPredict);
}

void Call::sort_inputs(const Catalog* catalog, bool joins) {
  context_->begin_decoding(started_);
  if (const auto& id = message_.options.id) {
    context_->record.with(
        [&](Context::Record& own) { own.trace.caller_id = truncated(*id, kLongestTextKept); });
  }
  if (catalog && joins && message_.raw) join_by_keys(*schema_, *catalog, message_);
  if (catalog) key_input_ = input_in_context(*schema_, catalog->keys().form.name);
  const size_t sent = message_.tensors.size();  // Defaults are appended after the sent tensors.
  try {
    add_defaults(*schema_, message_);
    rows_ = inputs_.emplace(*schema_, message_.tensors, message_).rows();
  } catch (const RequestError&) {
    // Traces the tensors that arrived, so that an operator can see why the request was refused.
    context_->record.with([&](Context::Record& record) {
      for (const TensorView& tensor : std::span(message_.tensors).first(sent)) {
        const std::string name(truncated(tensor.name, kLongestTextKept));
        record.trace.inputs.push_back({name, tensor.sent_as, tensor.sent_as});
      }
    });
    throw;
  }
  context_->record.with([&](Context::Record& record) {
    record.trace.rows = rows_;
    record.trace.inputs = std::move(inputs_->arrivals);
    record.trace.inputs.resize(sent);
    record.trace.own_kernels = std::move(inputs_->kernels);
  });
  plan_.emplace(*schema_, std::move(message_.options));
}

OwnedTensor Call::input(int index, bool weights) const {
  const DType dtype = weights ? DType::kFp32 : schema_->inputs.at(index).dtype;
  const Input& input = inputs_.value()[index];
  OwnedTensor copy(dtype, input.values.value().shape);
  if (weights && !input.weights) {
    std::fill_n(reinterpret_cast<float*>(copy.data.data()), copy.shape.count(), 1.f);
  } else {
    convert(weights ? *input.weights : *input.values, dtype, copy.data.data());
  }
  return copy;
}

void Call::bind(std::span<const TensorView> computed) {
  request_ = std::make_shared<Request>(schema_, inputs_.value(), computed, context_);
  request_->deadline = deadline();
  request_->refuses_non_finite = !message_.checks_rows_itself;
  if (const auto folded = schema_->folded_features) {
    context_->record.with([&](Context::Record& record) {
      count_kernel(record.trace.own_kernels, {"ids", "cpu", "", "", "", "", "int64"}, folded);
    });
  }
  if (context_->is_served) observe_inputs();
  const double expected = plan_->expected_bytes(*request_, *inputs_) + observer_.bytes();
  expected_bytes_ = static_cast<int64_t>(std::min(expected, 1e18));
  inputs_.reset();
  message_ = {};
  context_->spent(kDecode, started_);
}

void Call::observe_inputs() {
  observer_.see_inputs(&*inputs_, nullptr, plan_->options().explain);
  if (key_input_ >= 0 && (*inputs_)[key_input_].values) take_keys_from(inputs_->sent(key_input_));
  // Nothing has checked the number of keys, unless they are an input or have filled one.
  const auto& keys = message_.keys;
  if (keys.size() != 1 && std::ssize(keys) != rows_) return;
  const bool are_all = std::ranges::all_of(keys, [](const auto& key) { return key.has_value(); });
  observer_.see_keys(keys, are_all ? key_input_ : -1);
}

void Call::take_keys_from(const InputRows& sent) {
  if (is_float(schema_->inputs[key_input_].dtype)) return;
  std::vector<std::string_view> texts;
  texts.reserve(sent.values.count());
  try {
    for_each_text(sent.values, [&](std::string_view text) {
      texts.push_back(sent.values.dtype == DType::kBytes ? text : message_.keep_text(text));
    });
  } catch (const RequestError&) {
    return;  // The input takes other numbers too, which are no keys.
  }
  message_.keys.resize(sent.count);
  for (int64_t row = 0; row < sent.count; ++row) {
    const bool is_one = sent.start(row + 1) - sent.start(row) == 1;
    if (is_one && sent.origin(row) == Origin::kRequest) message_.keys[row] = texts[sent.start(row)];
  }
}

ReplyPlan::Reply Call::reply() {
  const Nanos started = monotonic_now();
  std::vector<OwnedTensor> outputs = take_outputs();
  std::vector<int64_t> order = plan_->keep_top(outputs);
  for (int output = 0; output < std::ssize(schema_->outputs); ++output) {
    observer_.see_output(output, outputs[output], plan_->returns(output));
  }
  observer_.see_reply(outputs[0].shape[0], std::move(order), scores_in(*schema_, outputs),
                      {request_->labels, request_->label_weights});
  return plan_->encode(*request_, outputs, observer_.explanation(), started);
}

const std::shared_ptr<Request>& Call::request() const {
  if (!request_) throw std::logic_error("the call is not bound yet");
  return request_;
}

std::vector<OwnedTensor> Call::take_outputs() {
  std::vector<OwnedTensor> outputs = request()->take_outputs();
  if (!request_->labels.empty()) labelled_scores_ = scores_in(*schema_, outputs);
  return outputs;
}

}  // namespace embserve
