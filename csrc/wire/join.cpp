#include "wire/join.h"

#include <algorithm>

#include "base/error.h"

namespace embserve {
namespace {

constexpr size_t kItemsCheckedAtOnce = 1024;

std::vector<int32_t> items_with(const TensorView& keys, const Catalog& catalog) {
  std::vector<int32_t> items;
  for_each_text(keys, [&](std::string_view key) { items.push_back(catalog.find(key)); });
  return items;
}

bool is_one_for_each_row(const TensorView& keys, const TensorView* sizes, bool are_offsets) {
  if (!sizes) return keys.shape.rank() > 0 && keys.shape[0] == keys.count();
  std::vector<int64_t> given(sizes->count());
  convert(*sizes, DType::kInt64, given.data());
  for (int64_t row = 0; const int64_t size : given) {
    if (size != (are_offsets ? row++ : 1)) return false;
  }
  return true;
}

// Returns the mapping under which an input refuses what it doesn't know, if it does.
std::optional<IdMapping> strict_mapping(const Schema& schema, int input) {
  const InputSpec& spec = schema.inputs[input];
  if (spec.mapping) return spec.unknown == UnknownIds::kError ? spec.mapping : std::nullopt;
  std::optional<IdMapping> range;
  for (const FeatureSpec& feature : schema.features) {
    const bool reads_input = feature.ids.kind == Source::kInput && feature.ids.index == input;
    if (!reads_input || feature.recipe || feature.unknown != UnknownIds::kError) continue;
    range = IdMapping{.size = std::min(feature.table_rows, range ? range->size : INT64_MAX)};
  }
  return range;
}

struct Checked {
  std::vector<int32_t> unfit;    // The input can't read these items' cells.
  std::vector<int32_t> unknown;  // The mapping lacks one of these items' values.
};

Checked check_cells(const InputSpec& spec, const std::optional<IdMapping>& mapping,
                    const Catalog& catalog, std::span<const int32_t> items) {
  const CatalogColumn* const cells = column_for(spec, &catalog);
  std::vector<int32_t> unfit, unknown, fit;
  for (size_t first = 0; cells && first < items.size(); first += kItemsCheckedAtOnce) {
    Message message;
    int64_t room = INT64_MAX;
    Column values(spec.name, &spec, message, room);
    fit.clear();
    for (const int32_t item :
         items.subspan(first, std::min(kItemsCheckedAtOnce, items.size() - first))) {
      (values.try_cell(*cells, item) ? unfit : fit).push_back(item);
    }
    if (!mapping) continue;
    const std::vector<int64_t> lengths = values.lengths();
    std::move(values).finish_flat();
    std::vector<int64_t> ids(message.tensors[0].count());
    mapping->apply(message.tensors[0], ids.data());
    auto end = ids.begin();
    for (size_t row = 0; row < fit.size(); ++row) {
      const auto begin = std::exchange(end, end + lengths[row]);
      if (std::find(begin, end, IdMapping::kUnknown) != end) unknown.push_back(fit[row]);
    }
  }
  return {unfit, unknown};
}

}  // namespace

const CatalogColumn* column_for(const InputSpec& spec, const Catalog* catalog) {
  return catalog && !spec.view && !spec.optional ? catalog->find_column(spec.name) : nullptr;
}

void join_input(const InputSpec& spec, const Catalog& catalog, std::span<const int32_t> items,
                Message& message, int64_t& room) {
  const CatalogColumn* const cells = column_for(spec, &catalog);
  Column values(spec.name, &spec, message, room);
  values.read_cells(catalog, *cells, items);
  std::move(values).finish();
}

void join_by_keys(const Schema& schema, const Catalog& catalog, Message& message) {
  const std::string& key = catalog.keys().form.name;
  const auto sent = [&](std::string_view name) {
    const auto found = std::ranges::find(message.tensors, name, &TensorView::name);
    return found == message.tensors.end() ? nullptr : &*found;
  };
  const TensorView* const keys = sent(key);
  if (!keys) return;
  std::vector<const InputSpec*> missing;
  for (const InputSpec& spec : schema.inputs) {
    const bool is_sent = sent(spec.name) || (spec.holds_ids && sent("sparse.values"));
    if (!is_sent && column_for(spec, &catalog)) missing.push_back(&spec);
  }
  const bool is_input = schema.tensor_names.contains(key);
  if (missing.empty() && is_input) return;
  const TensorView* const offsets = sent(key + ".offsets");
  if (!is_one_for_each_row(*keys, offsets ? offsets : sent(key + ".lengths"), offsets)) return;
  if (keys->count() > schema.limits.rows) return;  // The check of the inputs refuses it.

  const std::vector<int32_t> items = items_with(*keys, catalog);
  if (!is_input) {
    for_each_text(*keys, [&](auto text) { message.keys.push_back(message.keep_text(text)); });
    message.tensors.erase(message.tensors.begin() + (keys - message.tensors.data()));
  }
  schema.stats->items.unknown_keys += std::ranges::count(items, kAbsent);
  int64_t room = schema.limits.ids;
  for (const InputSpec* spec : missing) join_input(*spec, catalog, items, message, room);
}

double values_joined(const Schema& schema, const Catalog& catalog) {
  double values = 0;
  for (const InputSpec& spec : schema.inputs) {
    if (const CatalogColumn* cells = column_for(spec, &catalog)) values += cells->codes().size();
  }
  return values / std::max<int64_t>(catalog.size(), 1);
}

std::vector<int32_t> items_unfit_for(const Schema& schema, int input, const Catalog& catalog,
                                     std::span<const int32_t> items) {
  auto [unfit, unknown] =
      check_cells(schema.inputs[input], strict_mapping(schema, input), catalog, items);
  unfit.insert(unfit.end(), unknown.begin(), unknown.end());
  return unfit;
}

std::vector<std::pair<std::string, std::vector<int32_t>>> items_tolerated(const Schema& schema,
                                                                          const Catalog& catalog) {
  std::vector<std::pair<std::string, std::vector<int32_t>>> all;
  for (const InputSpec& spec : schema.inputs) {
    if (!spec.mapping || !spec.mapping->vocabulary || spec.unknown == UnknownIds::kError) continue;
    all.emplace_back(spec.name,
                     check_cells(spec, spec.mapping, catalog, catalog.live().items()).unknown);
  }
  return all;
}

std::string why_unfit(const Schema& schema, const Catalog& catalog, int32_t item) {
  for (int input = 0; input < schema.sent_inputs; ++input) {
    if (items_unfit_for(schema, input, catalog, {&item, 1}).empty()) continue;
    const InputSpec& spec = schema.inputs[input];
    Message message;
    int64_t room = INT64_MAX;
    const char* const problem =
        Column(spec.name, &spec, message, room).try_cell(*column_for(spec, &catalog), item);
    return text("its ", quote(spec.name), " ",
                problem ? problem : "is unknown to the model, whose policy for that is 'error'");
  }
  return {};
}

}  // namespace embserve
