#pragma once

#include "base/error.h"
#include "catalog/catalog.h"
#include "schema/schema.h"
#include "wire/json_reader.h"
#include "wire/message.h"

namespace embserve {

// Collects one input's values, row by row, into a tensor. A row comes from JSON, from the input's
// default, or from a catalog.
class Column {
 public:
  // `room` is how many more values the request may hold, and its columns share that counter. The
  // JSON text and `name` must outlive the message, and the message must outlive the column.
  Column(std::string_view name, const InputSpec* spec, Message& message, int64_t& room);

  // These append a row: a value or nested lists of values, from `json` or from the input's default.
  void read_row(JsonReader& json) { read_row(json, Origin::kRequest); }
  void read_default();
  // These append an item's cell, or the default if it is null or the item is kAbsent. If the input
  // can't take the cell, `read_cell` throws, while `try_cell` appends nothing and returns why.
  void read_cell(const Catalog& catalog, const CatalogColumn& cells, int32_t item);
  void read_cells(const Catalog& catalog, const CatalogColumn& cells,
                  std::span<const int32_t> items);
  const char* try_cell(const CatalogColumn& cells, int32_t item);

  // Pads a column of weights to `rows` rows, with a weight of 1 for each element of `values`.
  void fill_with_ones(const Column& values, int64_t rows);

  // Adds the column's tensor to the message, and also its lengths if the column is ragged.
  void finish() &&;
  // Adds only the values, as a flat tensor. The rows may differ in shape.
  void finish_flat() && { add_values({static_cast<int64_t>(bytes_ / size_of(dtype_))}); }

  std::string_view name() const { return name_; }
  int64_t rows() const { return std::ssize(lengths_); }
  const std::vector<int64_t>& lengths() const { return lengths_; }

 private:
  bool is_ragged() const { return spec_ && spec_->is_ragged(); }
  void end_row(const Shape& shape, Origin origin);
  void read_row(JsonReader& json, Origin origin);
  void require_alike();
  void add_values(const Shape& shape);
  const char* append_value(const CatalogColumn& cells, int64_t code);
  Shape read_nested(JsonReader& json);
  void read_element(JsonReader& json);
  std::string_view read_text(JsonReader& json);
  WholeNumber read_whole(JsonReader& json);
  double read_number(JsonReader& json);
  [[noreturn]] void refuse(const std::string& problem) const;

  template <class T>
  void append(T value) {
    if (--room_ < 0) too_large("the request holds more values than its limit allows: split it");
    if (bytes_ + sizeof(T) > data_.size()) data_.resize(2 * bytes_ + 256);
    memcpy(data_.data() + bytes_, &value, sizeof(T));
    bytes_ += sizeof(T);
  }

  std::string_view name_;
  const InputSpec* spec_;  // Null for weights and labels.
  Message& message_;
  int64_t& room_;
  DType dtype_;
  std::vector<std::byte> data_;
  size_t bytes_ = 0;  // The number of bytes of `data_` that are in use.
  std::vector<int64_t> lengths_;
  std::vector<Origin> origins_;   // Up to the last row that the request did not send.
  Shape row_shape_, last_shape_;  // Those of the first row and of the last.
};

// Adds the default of each missing input to the message, as a shared row.
void add_defaults(const Schema& schema, Message& message);

}  // namespace embserve
