#include "experiments/input_counting.h"

#include <cmath>

#include "experiments/fates.h"

namespace embserve {
namespace {

// A wider input, such as an embedding, counts as one column, which bounds the number of series.
constexpr int64_t kMostCountedColumns = 256;
// One larger value would leave a sum too coarse to show any of the ordinary values that follow.
constexpr double kLargestAddend = 1e13;

std::vector<InputCounts> blank_counts(const InputSpec& spec) {
  const bool is_bucketed = spec.mapping && spec.mapping->kind == IdMapping::kBuckets;
  InputCounts blank{.has_sum = is_bucketed || !names_rows(spec)};
  const Shape row = spec.row_shape.value_or(Shape{});
  const int64_t width = row.rank() ? row[row.rank() - 1] : 1;
  if (names_rows(spec) || width < 1 || width > kMostCountedColumns) return {blank};
  std::vector<InputCounts> columns(width, blank);
  for (int64_t i = 0; i < width; ++i) columns[i].column = std::to_string(i);
  return columns;
}

}  // namespace

void count_input(const Inputs& inputs, int input, std::string_view name) {
  const InputSpec& spec = inputs.schema().inputs[input];
  std::vector<InputCounts> columns = blank_counts(spec);
  if (!inputs[input].values) {
    for (InputCounts& counts : columns) counts.all = counts.missing = inputs.rows();
    return inputs.schema().stats->add_input(name, std::move(columns));
  }
  const InputRows sent = inputs.sent(input);
  const std::vector<Fate> fates = fates_of(inputs, input);
  std::vector<double> numbers(spec.takes_text() ? 0 : fates.size());
  if (!numbers.empty()) widen(sent.values, numbers.data());
  // A shared row counts for each row that gets it, as a default does. Otherwise the shares would
  // depend on how many rows the requests have.
  const int64_t times = sent.count == 1 ? inputs.rows() : 1;
  for (int64_t row = 0; row < sent.count; ++row) {
    const int64_t begin = sent.start(row), end = sent.start(row + 1);
    if (sent.origin(row) == Origin::kDefault || begin == end) {
      for (InputCounts& counts : columns) counts.all += times, counts.missing += times;
      continue;
    }
    for (int64_t i = begin; i < end; ++i) {
      InputCounts& counts = columns[i % columns.size()];
      counts.all += times;
      counts.clipped += times * (fates[i] == Fate::kClipped);
      counts.unknown += times * (fates[i] == Fate::kUnknown);
      if (numbers.empty()) continue;
      if (fates[i] == Fate::kFilled || !std::isfinite(numbers[i])) {
        counts.missing += times;
      } else {
        counts.zero += times * (numbers[i] == 0);
        counts.sum += times * std::clamp(numbers[i], -kLargestAddend, kLargestAddend);
      }
    }
  }
  inputs.schema().stats->add_input(name, std::move(columns));
}

}  // namespace embserve
