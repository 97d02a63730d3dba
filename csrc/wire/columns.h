#pragma once

#include "schema/schema.h"
#include "wire/json_reader.h"
#include "wire/message.h"

namespace embserve {

// Gathers the values that rows give for one name, written as people write them, into a tensor.
class Column {
 public:
  // `room` is how many more values the request may hold, shared by its columns. Text and `name`
  // must outlive the message, which must outlive this.
  Column(std::string_view name, const InputSpec* spec, Message& message, int64_t& room);

  // Reads a value or nested lists of them, or the input's default, as the next row.
  void read_row(JsonReader& json);
  void read_default();

  // Adds rows of ones to a column of weights, until it has as many as `values`.
  void fill_with_ones(const Column& values, int64_t rows);

  // Adds it to the message, with its lengths if rows may differ in length.
  void finish(bool flat) &&;

  std::string_view name() const { return name_; }
  int64_t rows() const { return std::ssize(lengths_); }
  bool is_ragged() const { return spec_ && (spec_->bag || spec_->length.most); }
  const std::vector<int64_t>& lengths() const { return lengths_; }

 private:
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
  size_t bytes_ = 0;  // Of `data_` in use.
  std::vector<int64_t> lengths_;
  Shape row_shape_;
};

// Adds a shared row for each input that has a default and did not come.
void add_defaults(const Schema& schema, Message& message);

}  // namespace embserve
