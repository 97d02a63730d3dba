#include "wire/columns.h"

#include <cmath>

#include "base/error.h"

namespace embserve {
namespace {

bool is_bucketed(const InputSpec* spec) {
  return spec && spec->mapping && spec->mapping->kind == IdMapping::kBuckets;
}

DType held_type(const InputSpec* spec) {
  if (!spec || is_float(spec->dtype) || is_bucketed(spec)) return DType::kFp64;
  if (spec->takes_text()) return DType::kBytes;
  return spec->dtype == DType::kBool ? DType::kBool : DType::kInt64;
}

// Returns a row shape that the input accepts, for a column that ends up with no rows.
Shape any_row_shape(const InputSpec* spec) {
  Shape shape;
  for (int64_t size : spec ? spec->row_shape.value_or(Shape()) : Shape()) {
    shape.append(size < 0 ? 1 : size);
  }
  return shape;
}

}  // namespace

Column::Column(std::string_view name, const InputSpec* spec, Message& message, int64_t& room)
    : name_(name),
      spec_(spec),
      message_(message),
      room_(room),
      dtype_(held_type(spec)),
      row_shape_(any_row_shape(spec)) {}

void Column::refuse(const std::string& problem) const {
  bad_input("feature ", quote(name_), ", row ", rows(), ": ", problem);
}

void Column::read_row(JsonReader& json, Origin origin) {
  const Shape shape = read_nested(json);
  if (is_ragged() && shape.rank() > 1) refuse("send one value, or a flat list of them");
  end_row(shape, origin);
  require_alike();
}

void Column::end_row(const Shape& shape, Origin origin) {
  if (origin != Origin::kRequest) {
    origins_.resize(rows(), Origin::kRequest);
    origins_.push_back(origin);
  }
  if (rows() == 0) row_shape_ = shape;
  last_shape_ = shape;
  lengths_.push_back(shape.count());
}

void Column::require_alike() {
  if (!spec_ || is_ragged() || last_shape_ == row_shape_) return;
  // A single value and a list of one value are interchangeable.
  if (last_shape_.count() == 1 && row_shape_.count() == 1) return;
  lengths_.pop_back();
  refuse(text("its shape is ", last_shape_.to_string(), ", but an earlier row's is ",
              row_shape_.to_string(), "; make them alike, or import the model with a padding"));
}

void Column::read_default() {
  if (!spec_ || spec_->default_json.empty()) refuse("it is missing, and has no default");
  JsonReader json(spec_->default_json, Shape::kMaxRank);
  read_row(json, Origin::kDefault);
}

void Column::fill_with_ones(const Column& values, int64_t until) {
  while (rows() < until) {
    lengths_.push_back(values.lengths_.at(rows()));
    for (int64_t i = 0; i < lengths_.back(); ++i) append(1.0);
  }
}

Shape Column::read_nested(JsonReader& json) {
  if (json.peek() != '[') {
    read_element(json);
    return {};
  }
  int64_t count = 0;
  Shape inner;
  json.array([&] {
    if (count++ > 0 && inner.rank() == 0 && json.peek() != '[') return read_element(json);
    const Shape shape = read_nested(json);
    if (count > 1 && shape != inner) refuse("its nested lists must be equally long");
    inner = shape;
  });
  return inner.with_rows(count);
}

void Column::read_element(JsonReader& json) {
  if (dtype_ == DType::kBytes) return append(read_text(json));
  if (dtype_ == DType::kFp64) return append(read_number(json));
  if (dtype_ == DType::kInt64) {
    const WholeNumber number = read_whole(json);
    if (!number.fits_int64()) refuse("the id doesn't fit in a signed 64-bit integer");
    return append(number.bits());
  }
  const double flag = read_number(json);
  if (flag != 0 && flag != 1) refuse("send true or false");
  append(flag == 1);
}

std::string_view Column::read_text(JsonReader& json) {
  if (json.peek() == '"') return message_.read_text(json);
  JsonReader ahead = json;
  if (!ahead.at_number()) refuse("send a string or a whole number");
  if (const JsonNumber number = ahead.number(); number.plain && !number.negative) {
    json = ahead;
    return number.token;
  }
  WholeNumber::Digits digits;
  return message_.keep_text(read_whole(json).write(digits));
}

WholeNumber Column::read_whole(JsonReader& json) {
  const std::optional<WholeNumber> number = json.whole_number();
  if (!number) refuse("send a whole number of up to 64 bits");
  return *number;
}

double Column::read_number(JsonReader& json) {
  if (json.at_number()) return json.number().to_float<double>();
  if (json.literal("null")) return NAN;
  if (json.literal("true")) return 1;
  if (!json.literal("false")) refuse("send a number");
  return 0;
}

void Column::add_values(const Shape& shape) {
  // A JSON number has no precision of its own, so buckets treat it as FP32, as the metadata says.
  const DType sent_as = is_bucketed(spec_) ? DType::kFp32 : dtype_;
  message_.tensors.push_back({name_, sent_as, dtype_, shape,
                              message_.keep(std::as_bytes(std::span(data_).first(bytes_)))});
}

void Column::finish() && {
  const int64_t count = bytes_ / size_of(dtype_);
  add_values(!spec_ || is_ragged() ? Shape{count} : row_shape_.with_rows(rows()));
  if (!origins_.empty()) message_.origins.emplace_back(spec_, std::move(origins_));
  if (!is_ragged()) return;
  message_.tensors.push_back({message_.texts.emplace_front(text(name_, ".lengths")), DType::kInt64,
                              DType::kInt64, Shape{rows()},
                              message_.keep(std::as_bytes(std::span(lengths_)))});
}

void add_defaults(const Schema& schema, Message& message) {
  if (!schema.has_defaults) return;
  std::vector<bool> came(schema.label_group() + 1);
  for (const TensorView& tensor : message.tensors) {
    const auto known = schema.tensor_names.find(tensor.name);
    if (known != schema.tensor_names.end()) came[known->second.first] = true;
  }
  int64_t room = INT64_MAX;
  for (size_t i = 0; i < schema.inputs.size(); ++i) {
    const InputSpec& spec = schema.inputs[i];
    if (came[i] || (spec.holds_ids && came[schema.keyed_group()]) || spec.default_json.empty()) {
      continue;
    }
    Column column(spec.name, &spec, message, room);
    column.read_default();
    std::move(column).finish();
  }
}

}  // namespace embserve
