#include "wire/unit.h"

#include <algorithm>

#include "request/input_rows.h"
#include "wire/cells.h"

namespace embserve {
namespace {

using Unit = std::optional<std::string>;

void add_to(Unit& unit, std::string_view value) {
  (unit ? unit->append(",") : unit.emplace()).append(value);
}

const TensorView* tensor_named(const Message& message, std::string_view name,
                               std::string_view suffix = "") {
  const auto found = std::ranges::find_if(message.tensors, [&](const TensorView& tensor) {
    return tensor.name.size() == name.size() + suffix.size() && tensor.name.starts_with(name) &&
           tensor.name.ends_with(suffix);
  });
  return found == message.tensors.end() ? nullptr : &*found;
}

// A tensor holds the rows of `inputs` inputs, one input after another. Returns the values in the
// first row of the input at `place`. `group` is the name that the lengths or offsets start with.
std::optional<TensorView> first_row(const Message& message, const TensorView& values,
                                    std::string_view group, int64_t place, int64_t inputs) {
  const TensorView* const lengths = tensor_named(message, group, ".lengths");
  const TensorView* const sizes = lengths ? lengths : tensor_named(message, group, ".offsets");
  if (!sizes) {
    if (values.shape.rank() == 0 || values.shape[0] == 0) return std::nullopt;
    return values.slice(0, {values.count() / values.shape[0]});
  }
  const int64_t rows = (sizes->count() - !lengths) / inputs;
  if (rows < 1) return std::nullopt;
  std::vector<int64_t> given(place * rows + 1 + !lengths);
  convert(sizes->slice(0, {std::ssize(given)}), DType::kInt64, given.data());
  int64_t begin = 0, end = 0;
  for (const int64_t size : given) {
    begin = end;
    if (size < (lengths ? 0 : begin) || size > values.count() - (lengths ? begin : 0)) return {};
    end = lengths ? begin + size : size;
  }
  return values.slice(begin, {end - begin});
}

std::optional<TensorView> first_row(const Message& message, const Schema& schema,
                                    std::string_view input) {
  if (const TensorView* own = tensor_named(message, input)) {
    return first_row(message, *own, input, 0, 1);
  }
  const TensorView* const keyed = tensor_named(message, "sparse.values");
  const auto spec = std::ranges::find(schema.inputs, input, &InputSpec::name);
  if (!keyed || spec == schema.inputs.end() || !spec->holds_ids) return std::nullopt;
  return first_row(message, *keyed, "sparse",
                   std::ranges::count_if(schema.inputs.begin(), spec, &InputSpec::holds_ids),
                   std::ranges::count_if(schema.inputs, &InputSpec::holds_ids));
}

void read_unit(JsonReader& json, Unit& unit) {
  std::string memory;
  if (json.peek() == '[') return json.array([&] { read_unit(json, unit); });
  if (!json.literal("null")) add_to(unit, read_key(json, memory, "the split's input"));
}

// Returns whether the object has the input.
bool find_in_object(JsonReader json, std::string_view input, Unit& unit) {
  return json.object_until([&](std::string_view name) {
    name == input ? read_unit(json, unit) : json.skip();
    return unit.has_value();
  });
}

}  // namespace

Unit unit_in(const Message& message, const Schema& schema, std::string_view input) {
  Unit unit;
  try {
    if (const std::optional<TensorView> row = first_row(message, schema, input)) {
      for_each_text(*row, [&](std::string_view value) { add_to(unit, value); });
    }
  } catch (const RequestError&) {
    return std::nullopt;
  }
  return unit;
}

Unit unit_in(std::string_view body, const Schema& schema, std::string_view input) {
  Unit unit;
  try {
    JsonReader json(body, schema.limits.json_depth);
    json.object_until([&](std::string_view key) {
      JsonReader ahead = json;
      if (key == "context" && ahead.peek() == '{') {
        find_in_object(ahead, input, unit);
      } else if (key == "instances" && ahead.literal("[") && ahead.peek() != ']') {
        // A model with one input also takes its bare values as instances.
        ahead.peek() == '{' ? void(find_in_object(ahead, input, unit)) : read_unit(ahead, unit);
      }
      if (!unit) json.skip();
      return unit.has_value();
    });
  } catch (const RequestError&) {
    return std::nullopt;
  }
  return unit;
}

}  // namespace embserve
