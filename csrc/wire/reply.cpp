#include "wire/reply.h"

#include <algorithm>
#include <numeric>

#include "base/json_writer.h"
#include "wire/protobuf.h"

namespace embserve {
namespace {

constexpr std::string_view kIndex = "index";
// A four-byte float takes about twelve characters in JSON.
constexpr int kJsonGrowth = 3;

int find_output(const Schema& schema, std::string_view name) {
  const auto found = std::ranges::find(schema.outputs, name, &OutputSpec::name);
  if (found != schema.outputs.end()) return static_cast<int>(found - schema.outputs.begin());
  std::string names;
  for (const OutputSpec& output : schema.outputs)
    names += (names.empty() ? "" : ", ") + output.name;
  bad_input("the model has no output ", quote(name), "; it gives ", names,
            name == kIndex ? ", and 'index' with the parameter top_k" : "");
}

template <class Use>
void with_elements(const OwnedTensor& tensor, Use&& use) {
  const auto as = [&]<class T>(T) {
    use(std::span(reinterpret_cast<const T*>(tensor.data.data()), tensor.shape.count()));
  };
  switch (tensor.dtype) {
    case DType::kFp32:
      return as(float{});
    case DType::kFp64:
      return as(double{});
    case DType::kInt32:
      return as(int32_t{});
    case DType::kInt64:
      return as(int64_t{});
    case DType::kBool:
      return as(bool{});
    default:
      throw std::logic_error(text("a model can't give ", name_of(tensor.dtype)));
  }
}

// Keeps the `k` best rows of each output, best first, and appends the output `index`.
std::vector<int64_t> keep_best(int64_t k, int ranked_by, std::vector<OwnedTensor>& outputs) {
  std::vector<int64_t> order(outputs[ranked_by].shape[0]);
  std::iota(order.begin(), order.end(), 0);
  k = std::min<int64_t>(k, order.size());
  if (outputs[ranked_by].shape.count() != std::ssize(order)) {
    throw std::logic_error("an output has another shape than the model declares");
  }
  with_elements(outputs[ranked_by], [&](auto values) {
    std::partial_sort(order.begin(), order.begin() + k, order.end(), [&](int64_t a, int64_t b) {
      return values[a] != values[b] ? values[a] > values[b] : a < b;
    });
  });
  for (OwnedTensor& output : outputs) {
    OwnedTensor best(output.dtype, output.shape.without_rows().with_rows(k));
    const int64_t bytes = output.row_bytes();
    for (int64_t i = 0; i < k; ++i) {
      std::copy_n(output.data.data() + order[i] * bytes, bytes, best.data.data() + i * bytes);
    }
    output = std::move(best);
  }
  std::byte* index = outputs.emplace_back(DType::kInt64, Shape{k}).data.data();
  std::copy_n(order.begin(), k, reinterpret_cast<int64_t*>(index));
  return {order.begin(), order.begin() + k};
}

// JSON has no infinity, so a masked score is written as the lowest number of its type.
template <class T>
void write_number(JsonWriter& json, T value) {
  json.value(std::max(value, std::numeric_limits<T>::lowest()));
}

void write_output(JsonWriter& json, std::string_view name, const OwnedTensor& tensor, bool binary) {
  json.object([&] {
    json.key("name").value(name);
    json.key("datatype").value(name_of(tensor.dtype));
    json.key("shape").array([&] {
      for (int64_t size : tensor.shape) json.value(size);
    });
    if (binary) {
      json.key("parameters").object([&] { json.key("binary_data_size").value(tensor.bytes()); });
      return;
    }
    json.key("data").array([&] {
      with_elements(tensor, [&](auto values) {
        for (auto value : values) write_number(json, value);
      });
    });
  });
}

template <class T>
void write_nested(JsonWriter& json, const T*& next, std::span<const int64_t> sizes) {
  if (sizes.empty()) return write_number(json, *next++);
  json.array([&] {
    for (int64_t i = 0; i < sizes[0]; ++i) write_nested(json, next, sizes.subspan(1));
  });
}

std::string_view output_name(const Schema& schema, int output) {
  return output < std::ssize(schema.outputs) ? std::string_view(schema.outputs[output].name)
                                             : kIndex;
}

std::string_view bytes_of(const OwnedTensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.data.data()), static_cast<size_t>(tensor.bytes())};
}

// Ends the stage of encoding. If `json` isn't null, it gets the request's trace.
void end_encoding(Context& context, Nanos started, JsonWriter* json) {
  context.record.with([&](Context::Record& record) {
    record.trace.stages[kEncode] += monotonic_now() - started;
    if (json) record.trace.write_so_far(*json, context.opened);
  });
}

}  // namespace

void write_row(JsonWriter& json, const OwnedTensor& output, int64_t row, bool bare) {
  Shape shape = output.shape.without_rows();
  if (bare && shape.count() == 1) shape = {};
  with_elements(output, [&](auto values) {
    const auto* next = values.data() + row * shape.count();
    write_nested(json, next, {shape.begin(), shape.end()});
  });
}

float as_probability(const Schema& schema, float score) {
  return schema.score_is_logit ? 1 / (1 + std::exp(-score)) : std::clamp(score, 0.f, 1.f);
}

std::vector<float> scores_in(const Schema& schema, const std::vector<OwnedTensor>& outputs) {
  if (schema.score_output < 0) return {};
  const OwnedTensor& output = outputs[schema.score_output];
  const auto* first = reinterpret_cast<const float*>(output.data.data());
  std::vector<float> scores(first, first + output.bytes() / sizeof(float));
  for (float& score : scores) score = as_probability(schema, score);
  return scores;
}

ReplyPlan::ReplyPlan(const Schema& schema, RequestOptions options) : options_(std::move(options)) {
  options_.binary_outputs &= !options_.as_predictions;
  const int index = static_cast<int>(schema.outputs.size());
  for (const WantedOutput& wanted : options_.outputs) {
    const int output =
        options_.top_k && wanted.name == kIndex ? index : find_output(schema, wanted.name);
    if (returns(output)) bad_input("output ", quote(wanted.name), " is listed twice: list it once");
    choices_.push_back({output, wanted.binary.value_or(options_.binary_outputs)});
  }
  for (int output = 0; options_.outputs.empty() && output < index; ++output) {
    choices_.push_back({output, options_.binary_outputs});
  }

  if (!options_.top_k) {
    if (!options_.top_k_by.empty()) bad_input("'top_k_by' came without 'top_k'");
    return;
  }
  if (std::ranges::count(schema.outputs, kIndex, &OutputSpec::name)) {
    bad_input("top_k adds the output 'index', but this model has one of its own");
  }
  if (!returns(index)) choices_.push_back({index, options_.binary_outputs});
  if (!options_.top_k_by.empty()) ranked_by_ = find_output(schema, options_.top_k_by);
  const OutputSpec& ranking = schema.outputs[ranked_by_];
  if (!ranking.row_shape ||
      std::ranges::any_of(*ranking.row_shape, [](auto n) { return n != 1; })) {
    bad_input("top_k needs one value in each row, which output ", quote(ranking.name),
              " doesn't have: name another in top_k_by");
  }
}

double ReplyPlan::expected_bytes(const Request& request, const Inputs& inputs) const {
  const auto row_bytes = [&](int output) -> double {
    const bool is_index = output == std::ssize(request.schema->outputs);
    return is_index ? sizeof(int64_t) : request.output_row_bytes(output, inputs);
  };
  const int64_t returned = options_.top_k ? std::min(options_.top_k, request.rows) : request.rows;
  double bytes = request.output_bytes(inputs);
  for (const auto [output, binary] : choices_) {
    bytes += returned * row_bytes(output) * (binary ? 1 : kJsonGrowth);
  }
  return bytes;
}

void ReplyPlan::write_outputs(JsonWriter& json, const Schema& schema,
                              const std::vector<OwnedTensor>& outputs) const {
  json.key("model_name").value(schema.stats->model);
  json.key("model_version").value(schema.stats->version);
  if (options_.id) json.key("id").value(*options_.id);
  json.key("outputs").array([&] {
    for (const auto [output, binary] : choices_) {
      write_output(json, output_name(schema, output), outputs[output], binary);
    }
  });
}

// As in TensorFlow Serving, a reply that has only one output leaves out the output's name.
void ReplyPlan::write_predictions(JsonWriter& json, const Schema& schema,
                                  const std::vector<OwnedTensor>& outputs) const {
  const auto write = [&](int output, int64_t row) {
    // An output that is declared as [B, 1] is written as bare values, not as lists of one.
    const bool is_own = output < std::ssize(schema.outputs);
    write_row(json, outputs[output], row, is_own && schema.outputs[output].row_shape == Shape{1});
  };
  json.key("predictions").array([&] {
    for (int64_t row = 0; row < outputs[0].shape[0]; ++row) {
      if (choices_.size() == 1) {
        write(choices_[0].output, row);
        continue;
      }
      json.object([&] {
        for (const Choice choice : choices_) {
          json.key(output_name(schema, choice.output));
          write(choice.output, row);
        }
      });
    }
  });
}

ReplyPlan::Reply ReplyPlan::as_json(const Request& request, const std::vector<OwnedTensor>& outputs,
                                    std::string body, std::string_view explanation,
                                    Nanos started) const {
  JsonWriter json(body);
  json.object([&] {
    options_.as_predictions ? write_predictions(json, *request.schema, outputs)
                            : write_outputs(json, *request.schema, outputs);
    if (options_.explain) json.key("explanation").raw(explanation);
    end_encoding(*request.context, started, options_.trace ? &json.key("trace") : nullptr);
  });
  const size_t json_bytes = std::ranges::any_of(choices_, &Choice::binary) ? body.size() : 0;
  for (const auto [output, binary] : choices_) {
    if (binary) body += bytes_of(outputs[output]);
  }
  return {std::move(body), json_bytes};
}

// The numbers are those of ModelInferResponse's fields, in `app/embserve/grpc/inference.proto`.
ReplyPlan::Reply ReplyPlan::as_protobuf(const Request& request,
                                        const std::vector<OwnedTensor>& outputs, std::string body,
                                        std::string_view explanation, Nanos started) const {
  const Schema& schema = *request.schema;
  ProtoWriter response(body);
  response.bytes(1, schema.stats->model);
  response.bytes(2, schema.stats->version);
  if (options_.id) response.bytes(3, *options_.id);
  for (const Choice choice : choices_) {
    const OwnedTensor& output = outputs[choice.output];
    response.message(5, [&](ProtoWriter& tensor) {
      tensor.bytes(1, output_name(schema, choice.output));
      tensor.bytes(2, name_of(output.dtype));
      for (int64_t size : output.shape) tensor.number(3, size);
    });
    response.bytes(6, bytes_of(output));
  }
  const auto write_parameter = [&](std::string_view name, std::string_view value) {
    response.message(4, [&](ProtoWriter& entry) {
      entry.bytes(1, name);
      entry.message(2, [&](ProtoWriter& parameter) { parameter.bytes(3, value); });
    });
  };
  // The id is in the call's metadata too, but the stock clients don't show that.
  const std::array<char, 32> id = request.context->id.hex();
  write_parameter("request_id", {id.data(), id.size()});
  if (options_.explain) write_parameter("explanation", explanation);
  std::string trace;
  JsonWriter json(trace);
  end_encoding(*request.context, started, options_.trace ? &json : nullptr);
  if (options_.trace) write_parameter("trace", trace);
  return {std::move(body), 0};
}

std::vector<int64_t> ReplyPlan::keep_top(std::vector<OwnedTensor>& outputs) const {
  return options_.top_k ? keep_best(options_.top_k, ranked_by_, outputs) : std::vector<int64_t>();
}

ReplyPlan::Reply ReplyPlan::encode(const Request& request, const std::vector<OwnedTensor>& outputs,
                                   std::string_view explanation, Nanos started) const {
  size_t expected = 256 + explanation.size();
  for (Choice choice : choices_)
    expected += 96 + outputs[choice.output].bytes() * (choice.binary ? 1 : kJsonGrowth);
  std::string body;
  body.reserve(expected);
  return options_.as_protobuf ? as_protobuf(request, outputs, std::move(body), explanation, started)
                              : as_json(request, outputs, std::move(body), explanation, started);
}

}  // namespace embserve
