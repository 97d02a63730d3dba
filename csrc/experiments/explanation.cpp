#include "experiments/explanation.h"

#include <set>

#include "base/utf8.h"
#include "experiments/fates.h"

namespace embserve {
namespace {

// Returns each value as JSON.
std::vector<std::string> spelled(const InputSpec& spec, const TensorView& values) {
  std::vector<std::string> all;
  const auto add = [&](auto value) { JsonWriter(all.emplace_back()).value(value); };
  if (spec.takes_text()) {
    for_each_text(values, [&](std::string_view value) { add(std::string_view(as_utf8(value))); });
  } else if (is_integer(values.dtype)) {
    for_each_text(values, [&](std::string_view digits) { all.emplace_back(digits); });
  } else {
    std::vector<double> numbers(values.count());
    widen(values, numbers.data());
    for (const double number : numbers)
      values.dtype == DType::kFp32 ? add(float(number)) : add(number);
  }
  return all;
}

class InputExplainer {
 public:
  InputExplainer(JsonWriter& json, const Inputs& inputs, int input)
      : json_(json),
        inputs_(inputs),
        schema_(inputs.schema()),
        input_(input),
        spec_(schema_.inputs[input]),
        sent_(inputs.sent(input)),
        values_(spelled(spec_, sent_.values)),
        fates_(fates_of(inputs, input)) {}

  void write() {
    json_.key("shared").value(sent_.count != inputs_.rows());
    write_rows("values", sent_, [&](int64_t i) { json_.raw(values_[i]); });
    write_origin("defaulted", Origin::kDefault);
    write_origin("from_catalog", Origin::kCatalog);
    names_rows(spec_) ? write_ids() : write_numbers();
    write_lookups();
  }

 private:
  template <class Write>
  void write_rows(std::string_view key, const InputRows& rows, Write&& write_value) {
    json_.key(key).array([&] {
      for (int64_t row = 0; row < rows.count; ++row) {
        json_.array([&] {
          for (int64_t i = rows.start(row); i < rows.start(row + 1); ++i) write_value(i);
        });
      }
    });
  }

  void write_origin(std::string_view key, Origin origin) {
    json_.key(key).array([&] {
      for (int64_t row = 0; row < sent_.count; ++row) {
        if (sent_.origin(row) == origin) json_.value(row);
      }
    });
  }

  void write_values_with(std::string_view key, Fate fate) {
    std::set<std::string_view> written;
    json_.key(key).array([&] {
      for (size_t i = 0; i < fates_.size(); ++i) {
        if (fates_[i] == fate && written.insert(values_[i]).second) json_.raw(values_[i]);
      }
    });
  }

  void write_columns_with(std::string_view key, Fate fate) {
    const Shape row = inputs_[input_].values->shape.without_rows();
    std::set<int64_t> columns;
    for (size_t i = 0; i < fates_.size(); ++i) {
      if (fates_[i] == fate) columns.insert(row.rank() ? i % row[row.rank() - 1] : 0);
    }
    json_.key(key).array([&] {
      for (const int64_t column : columns) json_.value(column);
    });
  }

  // Writes the rows that the feature looks up, after its policies for unknown ids and for padding.
  void write_table_rows(const FeatureSpec& feature) {
    InputRows rows = inputs_.prepared(feature.ids.index);
    const std::vector<int64_t> ids = ids_for(feature, rows.values);
    rows.values.shape = {std::ssize(ids)};
    if (feature.recipe) rows.offsets = {};  // It gives each row equally many ids.
    json_.key("table").value(schema_.stats->tables[feature.table]);
    write_rows("rows", rows, [&](int64_t i) {
      const bool is_known = 0 <= ids[i] && ids[i] < feature.table_rows;
      const int64_t id = is_known ? ids[i] : feature.default_id;
      if ((is_known || feature.unknown != UnknownIds::kSkip) && id != feature.padding_id) {
        json_.value(id);
      }
    });
  }

  void write_ids() {
    const auto plain = std::ranges::find_if(schema_.features, [&](const FeatureSpec& feature) {
      return !feature.recipe && reads(schema_, feature, input_);
    });
    if (plain != schema_.features.end()) {
      write_table_rows(*plain);
    } else {
      const InputRows prepared = inputs_.prepared(input_);
      std::vector<int64_t> ids(prepared.values.count());
      convert(prepared.values, DType::kInt64, ids.data());
      write_rows("rows", prepared, [&](int64_t i) { json_.value(ids[i]); });
    }
    write_values_with("unknown", Fate::kUnknown);
    write_values_with("cut_off", Fate::kClipped);
  }

  void write_numbers() {
    const InputRows prepared = inputs_.prepared(input_);
    std::vector<double> numbers(prepared.values.count());
    widen(prepared.values, numbers.data());
    write_rows("scaled", prepared, [&](int64_t i) {
      spec_.dtype == DType::kFp32 ? json_.value(float(numbers[i])) : json_.value(numbers[i]);
    });
    write_columns_with("filled", Fate::kFilled);
    write_columns_with("clipped", Fate::kClipped);
    if (spec_.table >= 0) write_values_with("unknown", Fate::kUnknown);
  }

  void write_lookups() {
    const auto computes = [&](const FeatureSpec& feature) {
      return feature.recipe && reads(schema_, feature, input_);
    };
    if (std::ranges::none_of(schema_.features, computes)) return;
    json_.key("lookups").object([&] {
      for (const FeatureSpec& feature : schema_.features) {
        if (computes(feature)) json_.key(feature.name).object([&] { write_table_rows(feature); });
      }
    });
  }

  JsonWriter& json_;
  const Inputs& inputs_;
  const Schema& schema_;
  const int input_;
  const InputSpec& spec_;
  const InputRows sent_;
  const std::vector<std::string> values_;
  const std::vector<Fate> fates_;
};

}  // namespace

void explain_input(JsonWriter& json, const Inputs& inputs, int input) {
  json.object([&] { InputExplainer(json, inputs, input).write(); });
}

}  // namespace embserve
