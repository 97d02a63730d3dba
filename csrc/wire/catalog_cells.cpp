// The methods of Column that take a row from a catalog's cell instead of from JSON.
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "base/error.h"
#include "wire/columns.h"

namespace embserve {
namespace {

std::optional<WholeNumber> whole_value(const CatalogColumn& cells, int64_t code) {
  const ValueKind kind = cells.form.kind;
  if (kind == ValueKind::kText) return WholeNumber::parse(cells.dictionary[code]);
  if (kind == ValueKind::kWhole || kind == ValueKind::kBoolean) return WholeNumber::of(code);
  const double number =
      kind == ValueKind::kTimestamp ? std::floor(cells.number(code)) : cells.number(code);
  if (!(std::abs(number) < 0x1p53) || number != std::floor(number)) return std::nullopt;
  return WholeNumber::of(static_cast<int64_t>(number));
}

// Returns the shape of a row of `count` values, which is not ragged, or nothing if they don't fit.
std::optional<Shape> shape_of_cell(const InputSpec& spec, int64_t count, bool is_list) {
  if (!spec.row_shape) return is_list ? Shape{count} : Shape{};
  if (spec.row_shape->rank() == 1 && (*spec.row_shape)[0] < 0) return Shape{count};
  const bool is_fixed = std::ranges::all_of(*spec.row_shape, [](int64_t n) { return n >= 0; });
  return is_fixed && spec.row_shape->count() == count ? spec.row_shape : std::nullopt;
}

}  // namespace

const char* Column::append_value(const CatalogColumn& cells, int64_t code) {
  const bool is_text = cells.form.kind == ValueKind::kText;
  if (dtype_ == DType::kFp64) {
    if (is_text) return "is text, and not a number";
    const double number = cells.number(code);
    const bool has_fill = !spec_->scaling.empty() &&
                          spec_->scaling[bytes_ / sizeof number % spec_->scaling.size()].fill;
    const double largest = spec_->dtype == DType::kFp32 ? FLT_MAX : DBL_MAX;
    if (!(std::abs(number) <= largest) && !has_fill) return "is not finite";
    append(number);
    return nullptr;
  }
  const auto append_text = [&](std::string_view value) -> const char* {
    if (spec_->mapping->refuses_as_hex(value)) return "is no hexadecimal number";
    append(value);
    return nullptr;
  };
  if (dtype_ == DType::kBytes && is_text && spec_->mapping->kind != IdMapping::kModulus) {
    return append_text(cells.dictionary[code]);
  }
  const std::optional<WholeNumber> number = whole_value(cells, code);
  if (!number || (dtype_ == DType::kInt64 && !number->fits_int64())) return "is no whole number";
  if (dtype_ == DType::kBool && number->bits() > 1) return "is neither true nor false";
  WholeNumber::Digits digits;
  if (dtype_ == DType::kBytes) return append_text(message_.keep_text(number->write(digits)));
  dtype_ == DType::kInt64 ? append(number->bits()) : append(number->bits() == 1);
  return nullptr;
}

const char* Column::try_cell(const CatalogColumn& cells, int32_t item) {
  const bool is_null = !cells.present()[item];
  if (is_null && !spec_->default_json.empty()) {
    JsonReader json(spec_->default_json, Shape::kMaxRank);
    end_row(read_nested(json), Origin::kDefault);
    return nullptr;
  }
  const size_t before = bytes_;
  auto [first, count] = is_null ? CatalogColumn::Cell{} : cells.cell(item);
  if (is_null) {
    // An item that the catalog has, but without this value, gets the input's fill or an empty list.
    const auto has_fill = [](const Scaling& own) { return own.fill.has_value(); };
    const bool fills = !spec_->scaling.empty() && std::ranges::all_of(spec_->scaling, has_fill);
    if (item == kAbsent || !(fills || (is_ragged() && cells.form.is_list))) {
      return "is missing, and the input has no default in the spec";
    }
    count = fills ? std::max<int64_t>(spec_->row_shape.value_or(Shape{}).count(), 0) : 0;
    for (int64_t i = 0; i < count; ++i) append(double{NAN});
  }
  const auto shape = is_ragged() ? Shape{count} : shape_of_cell(*spec_, count, cells.form.is_list);
  const char* problem = shape ? nullptr : "has another number of values than the input takes";
  for (int64_t at = first; !is_null && !problem && at < first + count; ++at) {
    problem = append_value(cells, cells.codes()[at]);
  }
  problem ? void(bytes_ = before) : end_row(*shape, Origin::kCatalog);
  return problem;
}

void Column::read_cell(const Catalog& catalog, const CatalogColumn& cells, int32_t item) {
  if (const char* const problem = try_cell(cells, item)) {
    if (item == kAbsent)
      refuse("it is missing, the catalog lacks the item, and there is no default");
    refuse(text("the catalog's value for ", quote(catalog.key_of(item)), " ", problem));
  }
  require_alike();
}

void Column::read_cells(const Catalog& catalog, const CatalogColumn& cells,
                        std::span<const int32_t> items) {
  cells.prefetch(items);
  lengths_.reserve(lengths_.size() + items.size());
  origins_.reserve(lengths_.capacity());
  int64_t usual_count = -1;  // A cell with this many values has a shape that has been checked.
  for (const int32_t item : items) {
    const bool is_present = cells.present()[item];
    const auto [first, count] = is_present ? cells.cell(item) : CatalogColumn::Cell{};
    const size_t before = bytes_;
    bool fits = is_present && count == usual_count;
    for (int64_t at = first; fits && at < first + count; ++at) {
      fits = !append_value(cells, cells.codes()[at]);
    }
    if (fits) {
      lengths_.push_back(count);
      origins_.push_back(Origin::kCatalog);
      continue;
    }
    bytes_ = before;
    read_cell(catalog, cells, item);
    if (is_present) usual_count = count;
  }
}

}  // namespace embserve
