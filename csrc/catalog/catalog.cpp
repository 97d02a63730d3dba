#include "catalog/catalog.h"

#include "base/error.h"
#include "base/suggest.h"
#include "base/whole_number.h"

namespace embserve {
namespace {

constexpr int64_t kMostItems = INT32_MAX - 64;

}  // namespace

Catalog::Catalog(std::vector<CatalogColumn::Form> forms, int key)
    : columns(forms.begin(), forms.end()), key(key) {
  const CatalogColumn::Form& form = forms.at(key);
  if (form.is_list || (form.kind != ValueKind::kText && form.kind != ValueKind::kWhole)) {
    throw std::invalid_argument("keys must be text or whole numbers");
  }
}

std::shared_ptr<Catalog> Catalog::with_no_items() const {
  std::vector<CatalogColumn::Form> forms;
  for (const CatalogColumn& column : columns) forms.push_back(column.form);
  return std::make_shared<Catalog>(std::move(forms), key);
}

std::shared_ptr<Catalog> Catalog::compacted() const {
  const std::shared_ptr<Catalog> copy = with_no_items();
  for (const int32_t item : live_.items()) copy->add_copy(*this, item);
  return copy;
}

int64_t Catalog::bytes() const {
  int64_t total = size() / 8 + latest_.bytes();
  for (const CatalogColumn& column : columns) total += column.bytes();
  return total;
}

const CatalogColumn* Catalog::find_column(std::string_view name) const {
  const auto named = [&](const CatalogColumn& column) { return column.form.name == name; };
  const auto found = std::ranges::find_if(columns, named);
  return found == columns.end() ? nullptr : &*found;
}

int Catalog::column_index(std::string_view name, std::string_view user) const {
  if (const CatalogColumn* found = find_column(name)) return found - columns.data();
  std::vector<std::string_view> names;
  for (const CatalogColumn& column : columns) names.push_back(column.form.name);
  bad_input(user, " names ", quote(name), ", which is no column of the catalog; ",
            suggest(name, names));
}

int32_t Catalog::find(std::string_view wanted) const {
  int64_t code;
  if (keys().form.kind == ValueKind::kText) {
    if ((code = keys().dictionary.find(wanted)) == kAbsent) return kAbsent;
    // Until a key has been removed and added again, its code is usually its item.
    if (live_[code] && keys().codes()[code] == code) return static_cast<int32_t>(code);
  } else {
    const std::optional<WholeNumber> number = WholeNumber::parse(wanted);
    if (!number || !number->fits_int64()) return kAbsent;
    code = number->bits();
  }
  const int32_t item = latest_.find(code, key_codes());
  return live_[item] ? item : kAbsent;
}

std::string Catalog::key_of(int64_t item) const {
  const int64_t code = keys().codes()[item];
  return keys().form.kind == ValueKind::kText ? std::string(keys().dictionary[code]) : text(code);
}

void Catalog::write(int64_t item, JsonWriter& json) const {
  json.object([&] {
    for (const CatalogColumn& column : columns) column.write(item, json.key(column.form.name));
  });
}

int32_t Catalog::enter(int64_t item) {
  if (item >= kMostItems) throw std::invalid_argument("the catalog has too many items");
  if (live_[latest_.put(static_cast<int32_t>(item), key_codes())]) {
    throw std::invalid_argument(text("the key ", quote(key_of(item)), " appears twice"));
  }
  live_.set(item);
  ++count_;
  return static_cast<int32_t>(item);
}

int32_t Catalog::add(std::string_view new_key) {
  const int64_t item = size();
  const int64_t code = keys().form.kind == ValueKind::kText
                           ? columns[key].dictionary.add(new_key)
                           : WholeNumber::parse(new_key).value().bits();
  for (CatalogColumn& column : columns) column.set_null(item);
  columns[key].set(item, {&code, 1});
  return enter(item);
}

int32_t Catalog::add_copy(const Catalog& from, int64_t from_item) {
  const int64_t item = size();
  for (size_t i = 0; i < columns.size(); ++i) columns[i].copy(item, from.columns[i], from_item);
  return enter(item);
}

void Catalog::index_keys() {
  const auto is_whole = [&](const CatalogColumn& column) { return column.size() == size(); };
  if (!std::ranges::all_of(columns, is_whole) || keys().present().count() != size()) {
    throw std::invalid_argument("each item needs a key, and a cell in every column");
  }
  latest_.reserve(size(), key_codes());
  for (int64_t item = 0; item < size(); ++item) enter(item);
}

}  // namespace embserve
