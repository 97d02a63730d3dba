#include "request/request.h"

#include <algorithm>
#include <cmath>

namespace embserve {
namespace {

const TensorView* find(Source source, const Inputs& inputs, std::span<const TensorView> computed) {
  switch (source.kind) {
    case Source::kInput:
      return &*inputs[source.index].values;
    case Source::kInputWeights:
      return inputs[source.index].weights ? &*inputs[source.index].weights : nullptr;
    case Source::kComputed:
      if (source.index >= std::ssize(computed)) throw std::logic_error("ids were not computed");
      return &computed[source.index];
    default:
      return nullptr;
  }
}

// Converts a tensor of any numeric type to floats, since labels often come as integers or booleans.
std::vector<float> numbers_in(const TensorView& tensor) {
  std::vector<double> wide(tensor.count());
  widen(tensor, wide.data());
  std::vector<float> numbers(wide.size());
  convert({tensor.name, tensor.sent_as, DType::kFp64, tensor.shape,
           reinterpret_cast<const std::byte*>(wide.data())},
          DType::kFp32, numbers.data());
  return numbers;
}

Shape ids_shape(const FeatureSpec& feature, const TensorView& source) {
  return feature.recipe ? feature.recipe->shape_for(source) : source.shape;
}

// Repeats a shared row to match the rows of `other`, since ids and weights need equal row counts.
TensorView with_rows_of(const TensorView* other, const TensorView& own, int64_t most_ids,
                        Buffer<std::byte>& memory) {
  const auto rows = [](const TensorView& t) { return t.shape.rank() > 1 ? t.shape[0] : -1; };
  if (!other || rows(own) != 1 || rows(*other) < 0 || rows(*other) == 1) return own;
  TensorView repeated = own;
  repeated.shape = own.shape.without_rows().with_rows(rows(*other));
  if (repeated.count() > most_ids)
    too_large(
        "a shared row, repeated for its weights, is over the limit on ids: split the request");
  const int64_t bytes = own.count() * size_of(own.dtype);
  std::byte* next = memory.reserve(rows(*other) * bytes);
  repeated.data = next;
  for (int64_t row = 0; row < rows(*other); ++row) next = std::copy_n(own.data, bytes, next);
  return repeated;
}

RequestError unknown_id(const FeatureSpec& feature, int64_t row, std::string_view problem) {
  return {ErrorKind::kUnknownId,
          text("feature ", quote(feature.name), ", row ", row, ": ", problem)};
}

template <class Float>
bool all_valid(const std::byte* data, int64_t bytes, bool masked) {
  using Limits = std::numeric_limits<Float>;
  const Float lowest = masked ? -Limits::infinity() : Limits::lowest();
  int bad = 0;
  for (int64_t at = 0; at < bytes; at += sizeof(Float)) {
    const Float value = read_unaligned<Float>(data + at);
    bad |= !(value >= lowest) | !(value <= Limits::max());
  }
  return !bad;
}

}  // namespace

Request::Request(std::shared_ptr<const Schema> model, const Inputs& inputs,
                 std::span<const TensorView> computed, std::shared_ptr<Context> own_context)
    : schema(std::move(model)), context(std::move(own_context)), rows(inputs.rows()) {
  for (int i = 0; i < std::ssize(schema->inputs); ++i) {
    const InputSpec& spec = schema->inputs[i];
    if (!spec.feeds_dense) continue;
    const TensorView& values = inputs[i].values.value();
    convert(values, spec.dtype, dense_inputs.emplace_back(spec.dtype, values.shape).data.data());
    has_shared_rows_ |= values.shape[0] != rows;
  }
  take_features(inputs, computed);
  if (inputs.labels.values) take_labels(inputs.labels);
}

void Request::take_features(const Inputs& inputs, std::span<const TensorView> computed) {
  int64_t most_ids = 0;
  for (const FeatureSpec& feature : schema->features) {
    const TensorView* given = find(feature.weights, inputs, computed);
    most_ids += std::max(ids_shape(feature, *find(feature.ids, inputs, computed)).count(),
                         given ? given->count() : 0);
  }
  ids.reserve(most_ids);
  if (schema->has_weights) weights.reserve(most_ids);
  features.reserve(schema->features.size());
  offsets.reserve(schema->features.size() * std::max<int64_t>(rows, 1) + 1);
  offsets.push_back(0);

  std::optional<RequestError> refusal;
  double lookup_bytes = 0;
  for (const FeatureSpec& feature : schema->features) {
    const TensorView* given = find(feature.weights, inputs, computed);
    Buffer<std::byte> id_memory, weight_memory;
    const TensorView source =
        with_rows_of(given, *find(feature.ids, inputs, computed), schema->limits.ids, id_memory);
    const Shape shape = ids_shape(feature, source);
    const int64_t first_id = offsets.back();
    if (given) {
      const TensorView own = with_rows_of(&source, *given, schema->limits.ids, weight_memory);
      if (own.count() != shape.count()) {
        bad_input("feature ", quote(feature.name),
                  " needs one weight for each id, in as many rows");
      }
      convert(own, DType::kFp32, weights.data() + first_id);
    } else if (schema->has_weights) {
      std::fill_n(weights.data() + first_id, shape.count(), 1.f);
    }
    append_bags(feature, inputs, shape);
    // The loop continues after a refusal, so that the metrics count every unknown id.
    if (auto error = take_ids(feature, source); error && !refusal) refusal = error;
    lookup_bytes += 4.0 * features.back().count * features.back().row_shape.count();
  }
  if (refusal) throw *refusal;
  if (lookup_bytes > static_cast<double>(schema->limits.lookup_bytes)) {
    too_large("the request's embeddings would take more than ", schema->limits.lookup_bytes,
              " bytes: split it");
  }
  // A small request could otherwise ask for a huge shared row once for each of its rows.
  if (has_shared_rows_ && output_bytes(inputs) > static_cast<double>(schema->limits.lookup_bytes)) {
    too_large("the request's outputs would take more than ", schema->limits.lookup_bytes,
              " bytes: split it");
  }
}

double Request::output_bytes(const Inputs& inputs) const {
  double bytes = 0;
  for (int output = 0; output < std::ssize(schema->outputs); ++output) {
    bytes += rows * output_row_bytes(output, inputs);
  }
  return bytes;
}

double Request::output_row_bytes(int output, const Inputs& inputs) const {
  const OutputSpec& spec = schema->outputs[output];
  double bytes = size_of(spec.dtype);
  for (int64_t size : spec.row_shape ? *spec.row_shape : features.at(output).row_shape) {
    bytes *= size < 0 ? inputs.free_size(size) : size;
  }
  return bytes;
}

void Request::append_bags(const FeatureSpec& feature, const Inputs& inputs, const Shape& shape) {
  const int64_t first_id = offsets.back();
  Bags bags{std::ssize(offsets) - 1, 0, {}};
  if (feature.bag_input >= 0) {
    const std::span<const int64_t> sent = inputs.offsets(inputs[feature.bag_input]);
    bags.count = std::ssize(sent) - 1;
    for (int64_t end : sent.subspan(1)) offsets.push_back(first_id + end - sent[0]);
  } else if (shape.rank() > 0) {
    bags.count = shape[0];
    const int64_t length = bags.count ? shape.count() / bags.count : 0;
    for (int64_t row = 1; row <= bags.count; ++row) offsets.push_back(first_id + row * length);
  }
  if (offsets.back() - first_id != shape.count() || (bags.count != rows && bags.count != 1)) {
    throw std::logic_error("the ids of feature '" + feature.name + "' don't follow its rows");
  }
  if (feature.pooling == Pooling::kNone) bags.row_shape = shape.without_rows();
  bags.row_shape.append(feature.dim);
  has_shared_rows_ |= shared(bags);
  features.push_back(bags);
}

// Writes the ids of the bags that were appended last. Returns the refusal of an unknown id, if any.
std::optional<RequestError> Request::take_ids(const FeatureSpec& feature,
                                              const TensorView& source) {
  const Bags& bags = features.back();
  const auto bounds = offsets.begin() + bags.first;
  if (!feature.recipe) {
    convert(source, DType::kInt64, ids.data() + *bounds);
    return resolve_ids(feature, bags);
  }
  const auto outside_field = feature.recipe->apply(source, ids.data() + *bounds);
  if (!outside_field || feature.unknown != UnknownIds::kError) return resolve_ids(feature, bags);
  const auto& [place, problem] = *outside_field;
  const int64_t row = std::upper_bound(bounds, offsets.end(), *bounds + place) - bounds - 1;
  resolve_ids(feature, bags);  // Counts the unknown ids. Its error would quote -1, not the id sent.
  return unknown_id(feature, row, problem);
}

// Drops padding ids from the bags that were appended last, and applies the policy for unknown ids.
std::optional<RequestError> Request::resolve_ids(const FeatureSpec& feature, const Bags& bags) {
  int64_t* const all = ids.data();
  const auto unknown = [&](int64_t id) {
    return static_cast<uint64_t>(id) >= static_cast<uint64_t>(feature.table_rows);
  };
  const int64_t begin = offsets[bags.first];
  const int64_t unknown_count = std::count_if(all + begin, all + offsets.back(), unknown);
  if (unknown_count == 0 && feature.padding_id < 0) return std::nullopt;
  if (unknown_count > 0) schema->stats->add_unknown_ids(feature.table, unknown_count, feature.name);

  int64_t kept = begin;
  for (int64_t row = 0, i = begin; row < bags.count; ++row) {
    int64_t& end = offsets[bags.first + row + 1];
    for (; i < end; ++i) {
      if (unknown(all[i]) && feature.unknown == UnknownIds::kError) {
        return unknown_id(feature, row,
                          text("id ", all[i], " is out of range; its table has ids 0 to ",
                               feature.table_rows - 1));
      }
      if (unknown(all[i]) && feature.unknown == UnknownIds::kSkip) continue;
      const int64_t id = unknown(all[i]) ? feature.default_id : all[i];
      if (id == feature.padding_id) continue;
      if (schema->has_weights) weights.data()[kept] = weights.data()[i];
      all[kept++] = id;
    }
    end = kept;
  }
  return std::nullopt;
}

void Request::take_labels(const Input& sent) {
  if (schema->score_output < 0) {
    bad_input("the model has no score for 'label' to judge: remove it, or import the model with a ",
              "spec that names its score");
  }
  if (sent.values->count() != rows) {
    bad_input("input 'label' has ", sent.values->count(), " values for ", rows, " rows");
  }
  labels = numbers_in(*sent.values);
  if (std::ranges::any_of(labels, [](float label) { return label < 0 || label > 1; })) {
    bad_input("input 'label' must lie between 0 and 1");
  }
  if (sent.weights) label_weights = numbers_in(*sent.weights);
  if (std::ranges::any_of(label_weights, [](float weight) { return weight < 0; })) {
    bad_input("input 'label.weights' must not be negative");
  }
}

Work Request::work(int64_t begin, int64_t end) const {
  Work work{end - begin, 0};
  for (const Bags& bags : features) {
    const int64_t* bounds = &offsets[bags.first];
    if (!shared(bags)) {
      work.ids += bounds[end] - bounds[begin];
    } else if (begin == 0) {
      work.ids += bounds[1] - bounds[0];
    }
  }
  return work;
}

int64_t Request::shared_sequence_ids() const {
  int64_t count = 0;
  for (const Bags& bags : features) {
    if (!shared(bags) || bags.row_shape.rank() == 1) continue;
    count += offsets[bags.first + 1] - offsets[bags.first];
  }
  return count;
}

bool Request::merges_with(const Request& other) const {
  const auto same_feature = [&](const Bags& a, const Bags& b) {
    return a.row_shape == b.row_shape && shared(a) == other.shared(b);
  };
  const auto same_input = [&](const OwnedTensor& a, const OwnedTensor& b) {
    return std::equal(a.shape.begin() + 1, a.shape.end(), b.shape.begin() + 1, b.shape.end()) &&
           (a.shape[0] == rows) == (b.shape[0] == other.rows);
  };
  return std::ranges::equal(features, other.features, same_feature) &&
         std::ranges::equal(dense_inputs, other.dense_inputs, same_input);
}

bool Request::deliver(int64_t begin, int64_t end, std::span<const RowsView> outputs) {
  return answer_.with([&](Answer& answer) {
    if (answer.failure) return false;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const RowsView& from = outputs[i];
      if (answer.rows == 0) answer.outputs.emplace_back(from.dtype, from.row_shape.with_rows(rows));
      const OwnedTensor& to = answer.outputs.at(i);
      const int64_t row_bytes = from.row_shape.count() * size_of(from.dtype);
      if (row_bytes != to.row_bytes())
        throw std::logic_error("an output's shape follows the batch");
      std::byte* first = to.data.data() + begin * row_bytes;
      for (int64_t row = 0; row_bytes && row < end - begin; ++row) {
        memcpy(first + row * row_bytes, from.data + (from.shared ? 0 : row * from.stride),
               row_bytes);
      }
      const int64_t bytes = refuses_non_finite ? (end - begin) * row_bytes : 0;
      const bool masked = schema->outputs[i].masked;
      if ((to.dtype == DType::kFp32 && !all_valid<float>(first, bytes, masked)) ||
          (to.dtype == DType::kFp64 && !all_valid<double>(first, bytes, masked))) {
        answer.failure =
            RequestError(ErrorKind::kNonFiniteOutput,
                         text("output ", quote(schema->outputs[i].name),
                              " is not finite for these inputs: look ",
                              "for extreme values, or a sequence that is all padding"));
        return true;
      }
    }
    answer.rows += end - begin;
    return answer.rows == rows;
  });
}

bool Request::fail(const RequestError& error) {
  return answer_.with([&](Answer& answer) {
    if (answer.failure || answer.rows == rows) return false;
    answer.failure = error;
    return true;
  });
}

std::vector<OwnedTensor> Request::take_outputs() {
  if (rows == 0) return empty_outputs();
  return answer_.with([&](Answer& answer) {
    if (answer.failure) throw *answer.failure;
    if (answer.rows != rows || answer.outputs.empty()) throw std::logic_error("no answer to take");
    return std::exchange(answer.outputs, {});
  });
}

size_t Request::answer_bytes() const {
  return answer_.with([&](const Answer& answer) {
    size_t bytes = 0;
    for (const OwnedTensor& output : answer.outputs) bytes += output.bytes();
    return bytes;
  });
}

std::vector<OwnedTensor> Request::empty_outputs() const {
  std::vector<OwnedTensor> outputs;
  for (const OutputSpec& spec : schema->outputs) {
    Shape shape{0};
    for (int64_t size : spec.row_shape ? *spec.row_shape : features.at(outputs.size()).row_shape) {
      shape.append(std::max<int64_t>(size, 0));
    }
    outputs.emplace_back(spec.dtype, shape);
  }
  return outputs;
}

}  // namespace embserve
