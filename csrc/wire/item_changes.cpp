#include "wire/item_changes.h"

#include "base/suggest.h"
#include "wire/cells.h"

namespace embserve {
namespace {

constexpr int kDepthOfChanges = 8;
constexpr size_t kLongestKeyBytes = UINT16_MAX;

class ChangesReader {
 public:
  ChangesReader(std::string_view body, const Catalog& catalog)
      : json_(body, kDepthOfChanges),
        catalog_(catalog),
        changes_{catalog.with_no_items(), std::vector<bool>(catalog.columns.size()), {}} {}

  ItemChanges read() && {
    bool says_anything = false;
    json_.object([&](std::string_view name) {
      if (name != "items" && name != "remove") {
        constexpr std::string_view kKeys[] = {"items", "remove"};
        bad_input("unknown key ", quote(name), "; ", suggest(name, kKeys));
      }
      if (json_.literal("null")) return;
      says_anything = true;
      if (name == "items") return read_items();
      read_keys(json_, "'remove'", [&](auto key) { changes_.removed.emplace_back(key); });
    });
    json_.finish();
    if (!says_anything) bad_input("the body needs 'items', 'remove' or both");
    for (const std::string& key : changes_.removed) {
      if (changes_.items->find(key) == kAbsent) continue;
      bad_input(quote(key), " is in both 'items' and 'remove': send two updates, in their order");
    }
    return std::move(changes_);
  }

 private:
  void read_items() {
    if (json_.peek() != '[') bad_input("'items' must be a list of objects");
    json_.array([&] {
      if (count_ == kMostKeys) too_large("'items' has more than the limit of ", count_, " items");
      try {
        read_item();
      } catch (const RequestError& error) {
        throw RequestError(error.kind, text("in item ", count_, ", ", error.what()));
      }
      ++count_;
    });
  }

  // Replies call the key `item` whatever its column is called, so that name is accepted too.
  bool names_key(std::string_view name) const {
    return name == catalog_.keys().form.name || (name == "item" && !catalog_.find_column(name));
  }

  std::string key_ahead() const {
    const CatalogColumn::Form& form = catalog_.keys().form;
    std::string key, memory;
    JsonReader ahead = json_;
    ahead.object([&](std::string_view name) {
      if (!names_key(name)) return ahead.skip();
      if (!key.empty()) bad_input("the key appears twice");
      key = read_key(ahead, memory, quote(form.name));
    });
    if (key.empty()) bad_input("the key ", quote(form.name), " is missing or empty");
    if (key.size() > kLongestKeyBytes) bad_input("the key is over ", kLongestKeyBytes, " bytes");
    const std::optional<WholeNumber> number = WholeNumber::parse(key);
    if (form.kind == ValueKind::kWhole && !(number && number->fits_int64())) {
      bad_input("the catalog's keys are whole numbers, not ", quote(key));
    }
    return key;
  }

  void read_item() {
    if (json_.peek() != '{') bad_input("send an object of columns");
    Catalog& items = *changes_.items;
    const std::string key = key_ahead();
    int32_t item = items.find(key);
    if (item == kAbsent) {
      const int32_t known = catalog_.find(key);
      item = known == kAbsent ? items.add(key) : items.add_copy(catalog_, known);
      changes_.adds_items |= known == kAbsent;
    }
    json_.object([&](std::string_view name) {
      if (names_key(name)) return json_.skip();
      const int index = items.column_index(name, "the update");
      changes_.given[index] = true;
      read_cell(items.columns[index], item);
    });
  }

  void read_cell(CatalogColumn& column, int32_t item) {
    // Python's `json` writes pandas' missing numbers as NaN.
    if (json_.literal("null") || json_.literal("NaN")) return column.set_null(item);
    codes_.clear();
    const auto read_value = [&] {
      codes_.push_back(column.form.kind == ValueKind::kText
                           ? column.dictionary.add(read_text_for(json_, column))
                           : read_code(json_, column));
    };
    if (column.form.is_list && json_.peek() != '[') {
      bad_input("column ", quote(column.form.name), " holds lists: put the value in [ ]");
    }
    column.form.is_list ? json_.array(read_value) : read_value();
    column.set(item, codes_);
  }

  JsonReader json_;
  const Catalog& catalog_;
  ItemChanges changes_;
  int64_t count_ = 0;
  std::vector<int64_t> codes_;
};

}  // namespace

ItemChanges read_item_changes(std::string_view body, const Catalog& catalog) {
  return ChangesReader(body, catalog).read();
}

}  // namespace embserve
