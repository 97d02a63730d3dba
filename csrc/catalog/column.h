#pragma once

#include <span>
#include <string>

#include "base/json_writer.h"
#include "catalog/bitmap.h"
#include "catalog/codes.h"
#include "catalog/dictionary.h"

namespace embserve {

// Codes from `low` to `high`, both included.
struct CodeRange {
  int64_t low;
  int64_t high;

  auto operator<=>(const CodeRange&) const = default;
};

// One column of a catalog, with a cell for each item. A cell is null, one code, or a list of codes.
class CatalogColumn {
 public:
  struct Form {
    std::string name;
    ValueKind kind;
    bool is_list;
  };

  // Where a cell's codes lie in `codes`.
  struct Cell {
    int64_t first;
    int64_t count;
  };

  explicit CatalogColumn(Form form) : form(std::move(form)) {}

  int64_t size() const { return size_; }
  bool is_number() const {
    return form.kind == ValueKind::kWhole || form.kind == ValueKind::kFloat32 ||
           form.kind == ValueKind::kFloat64;
  }
  const Bitmap& present() const { return present_; }
  // A null cell has no codes.
  EMBSERVE_INLINE Cell cell(int64_t item) const {
    if (even_length_) return {item * even_length_, even_length_};
    return form.is_list ? Cell{starts_[item], lengths_[item]} : Cell{item, present_[item]};
  }
  // Call it before reading many cells. It skips kAbsent.
  void prefetch(std::span<const int32_t> items) const;
  const PackedInts& codes() const { return codes_; }
  // Returns the number that a code stands for. A timestamp gives seconds. It must not be a text's.
  double number(int64_t code) const;
  int64_t bytes() const;

  // Returns the items that hold a code in some range. The ranges must be sorted, and not overlap.
  Bitmap holders(std::span<const CodeRange> ranges) const;
  void write(int64_t item, JsonWriter& json) const;

  // These replace an item's cell. Setting the item after the last one adds it.
  void set(int64_t item, std::span<const int64_t> codes);
  void set_null(int64_t item);
  void copy(int64_t item, const CatalogColumn& from, int64_t from_item);

  // To fill an empty column in bulk, fill its dictionary, append every code, and then divide them
  // into cells. `divide` throws invalid_argument if its arguments don't fit the codes.
  void append_code(int64_t code) { codes_.push_back(code); }
  void divide(std::span<const bool> present, std::span<const int32_t> lengths);

  const Form form;
  Dictionary dictionary;

 private:
  void note_holder(int64_t item, bool holds);
  bool has_holders() const;

  int64_t size_ = 0;
  Bitmap present_;
  PackedInts codes_;
  PackedInts starts_, lengths_;  // Only for lists.
  // While all lists have one length, as vectors do, finding a cell reads no memory. Otherwise 0.
  int64_t even_length_ = 0;
  // For a list of a few distinct texts, such as genres, the items that hold each code.
  std::vector<Bitmap> holders_;
};

}  // namespace embserve
