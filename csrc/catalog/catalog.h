#pragma once

#include <memory>

#include "catalog/column.h"

namespace embserve {

// The items that a model may return, with their columns. Items are numbered in the order in which
// they entered, and a removed item's number is never used again.
//
// Any number of threads may read a catalog, but none while it is being changed.
class Catalog : public std::enable_shared_from_this<Catalog> {
 public:
  // Makes an empty catalog. Throws invalid_argument unless column `key` can hold keys.
  Catalog(std::vector<CatalogColumn::Form> forms, int key);
  Catalog(const Catalog&) = delete;
  std::shared_ptr<Catalog> with_no_items() const;
  // Returns a copy without the removed items, or the memory that replaced cells left behind.
  std::shared_ptr<Catalog> compacted() const;

  // Counts the removed items too.
  int64_t size() const { return keys().size(); }
  int64_t count() const { return count_; }
  const Bitmap& live() const { return live_; }
  int64_t bytes() const;

  const CatalogColumn& keys() const { return columns[key]; }
  // Returns null if there is no such column.
  const CatalogColumn* find_column(std::string_view name) const;
  // Returns a column's index. If there is none, throws a RequestError that names the `user`.
  int column_index(std::string_view name, std::string_view user) const;

  // Returns the live item with this key, or kAbsent. A whole number is given as its digits.
  int32_t find(std::string_view key) const;
  std::string key_of(int64_t item) const;
  // Writes every cell of an item, as one object.
  void write(int64_t item, JsonWriter& json) const;

  // Adds an item whose other cells are null. No live item may have the key, and it must be valid.
  int32_t add(std::string_view key);
  int32_t add_copy(const Catalog& from, int64_t item);
  void remove(int64_t item) {
    count_ -= live_[item];
    live_.set(item, false);
  }
  // Call this once every column has been filled in bulk. Throws invalid_argument if the columns
  // differ in size, or if a key is null or repeated.
  void index_keys();

  std::vector<CatalogColumn> columns;
  const int key;

 private:
  auto key_codes() const {
    return [this](int32_t item) { return keys().codes()[item]; };
  }
  int32_t enter(int64_t item);

  Bitmap live_;
  int64_t count_ = 0;   // Of the live items.
  NumberTable latest_;  // For each key's code, the last item that has had it.
};

}  // namespace embserve
