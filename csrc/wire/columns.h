#pragma once

#include "schema/schema.h"
#include "wire/json_reader.h"
#include "wire/message.h"

namespace embserve {

// Collects one input's JSON values, row by row, into a tensor. It serves `:predict` and defaults.
class Column {
 public:
  // `room` is how many more values the request may hold, and its columns share that counter. The
  // JSON text and `name` must outlive the message, and the message must outlive the column.
  Column(std::string_view name, const InputSpec* spec, Message& message, int64_t& room);

  // These append a row: a value or nested lists of values, from `json` or from the input's default.
  void read_row(JsonReader& json);
  void read_default();

  // Pads a column of weights to `rows` rows, with a weight of 1 for each element of `values`.
  void fill_with_ones(const Column& values, int64_t rows);

  // Adds the column's tensor to the message, and also its lengths if the column is ragged.
  void finish() &&;

  std::string_view name() const { return name_; }
  int64_t rows() const { return std::ssize(lengths_); }
  const std::vector<int64_t>& lengths() const { return lengths_; }

 private:
  bool is_ragged() const { return spec_ && spec_->is_ragged(); }
  Shape read_nested(JsonReader& json);
  void read_element(JsonReader& json);
  std::string_view read_text(JsonReader& json);
  WholeNumber read_whole(JsonReader& json);
  double read_number(JsonReader& json);
  [[noreturn]] void refuse(const std::string& problem) const;

  template <class T>
  void append(T value);

  std::string_view name_;
  const InputSpec* spec_;  // Null for weights and labels.
  Message& message_;
  int64_t& room_;
  DType dtype_;
  std::vector<std::byte> data_;
  size_t bytes_ = 0;  // The number of bytes of `data_` that are in use.
  std::vector<int64_t> lengths_;
  Shape row_shape_;
};

// Adds the default of each missing input to the message, as a shared row.
void add_defaults(const Schema& schema, Message& message);

}  // namespace embserve
