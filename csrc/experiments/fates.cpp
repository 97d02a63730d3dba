#include "experiments/fates.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace embserve {
namespace {

void judge_numbers(const InputSpec& spec, const TensorView& values, std::span<Fate> fates) {
  std::vector<double> numbers(fates.size());
  widen(values, numbers.data());
  const double largest = spec.dtype == DType::kFp64 ? DBL_MAX : FLT_MAX;
  for (size_t i = 0; i < numbers.size(); ++i) {
    const Scaling& scaling = spec.scaling[i % spec.scaling.size()];
    if (numbers[i] < scaling.lowest || numbers[i] > scaling.highest) fates[i] = Fate::kClipped;
    if (!(std::abs(numbers[i]) <= largest)) fates[i] = Fate::kFilled;
  }
}

// Returns the most ids of a row that any feature looks up, since a view may have a fixed length.
int64_t most_looked_up(const Schema& schema, int input) {
  int64_t most = 0;
  for (const FeatureSpec& feature : schema.features) {
    if (!reads(schema, feature, input)) continue;
    const InputSpec& source = schema.inputs[feature.ids.index];
    const bool is_cut = source.view && (*source.row_shape)[0] >= 0;
    most = std::max(most, is_cut ? (*source.row_shape)[0] : INT64_MAX);
  }
  return most ? most : INT64_MAX;
}

void judge_ids(const Schema& schema, int input, const InputRows& sent, std::span<Fate> fates) {
  const InputSpec& spec = schema.inputs[input];
  std::vector<int64_t> ids(fates.size());
  spec.mapping ? spec.mapping->apply(sent.values, ids.data())
               : convert(sent.values, DType::kInt64, ids.data());
  int64_t known = INT64_MAX;
  for (const FeatureSpec& feature : schema.features) {
    if (!feature.recipe && reads(schema, feature, input)) {
      known = std::min(known, feature.table_rows);
    }
  }
  const bool may_be_negative = !spec.mapping && known == INT64_MAX;
  const int64_t most = most_looked_up(schema, input);
  for (int64_t row = 0; row < sent.count; ++row) {
    const auto [begin, end] = spec.length.kept_part(sent.start(row), sent.start(row + 1));
    for (int64_t i = sent.start(row), taken = 0; i < sent.start(row + 1); ++i) {
      if (i < begin || i >= end || taken == most) {
        fates[i] = Fate::kClipped;
      } else if ((ids[i] < 0 && !may_be_negative) || ids[i] >= known) {
        fates[i] = Fate::kUnknown;
        taken += spec.unknown == UnknownIds::kDefault;
      } else {
        ++taken;
      }
    }
  }
}

// Marks the values from which the feature's recipe computes an id that its table lacks.
void judge_recipe(const FeatureSpec& feature, const TensorView& source, std::span<Fate> fates) {
  const std::vector<int64_t> ids = ids_for(feature, source);
  const std::vector<int64_t>& columns = feature.recipe->columns;
  const int64_t width = source.shape.without_rows().count();
  for (size_t i = 0; i < ids.size(); ++i) {
    if (0 <= ids[i] && ids[i] < feature.table_rows) continue;
    const size_t picked = columns.size();
    fates[picked ? i / picked * width + columns[i % picked] : i] = Fate::kUnknown;
  }
}

}  // namespace

bool names_rows(const InputSpec& spec) {
  return is_integer(spec.dtype) && (spec.mapping || spec.holds_ids || spec.table >= 0);
}

bool reads(const Schema& schema, const FeatureSpec& feature, int input) {
  if (feature.ids.kind != Source::kInput) return false;
  const std::optional<BagView>& view = schema.inputs[feature.ids.index].view;
  return view ? view->bag == input && view->of == BagView::kIds : feature.ids.index == input;
}

std::vector<int64_t> ids_for(const FeatureSpec& feature, const TensorView& source) {
  std::vector<int64_t> ids(
      (feature.recipe ? feature.recipe->shape_for(source) : source.shape).count());
  feature.recipe ? void(feature.recipe->apply(source, ids.data()))
                 : convert(source, DType::kInt64, ids.data());
  return ids;
}

std::vector<Fate> fates_of(const Inputs& inputs, int input) {
  const Schema& schema = inputs.schema();
  const InputSpec& spec = schema.inputs[input];
  const InputRows sent = inputs.sent(input);
  std::vector<Fate> fates(sent.values.count(), Fate::kUsed);
  if (!spec.scaling.empty()) judge_numbers(spec, sent.values, fates);
  if (names_rows(spec)) judge_ids(schema, input, sent, fates);
  for (const FeatureSpec& feature : schema.features) {
    // Where rows are cut or padded, a recipe's columns are no longer those that were sent.
    if (feature.recipe && !spec.is_ragged() && reads(schema, feature, input)) {
      judge_recipe(feature, *inputs[input].values, fates);
    }
  }
  return fates;
}

}  // namespace embserve
