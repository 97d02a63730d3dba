// Collects one column of one row group, and encodes it as a single page.
#pragma once

#include <optional>

#include "base/tensor.h"
#include "catalog/dictionary.h"
#include "parquet/encodings.h"

namespace embserve::parquet {

struct Field {
  bool operator==(const Field&) const = default;

  std::string name;
  DType dtype;           // BOOL, INT32, INT64, FP32, FP64, or BYTES for valid UTF-8.
  int depth;             // How many levels of lists hold the values. At 0, a row is one bare value.
  bool is_time = false;  // Whether an INT64 counts microseconds since 1970, in UTC.
};

// What a file's footer says of an encoded column.
struct Chunk {
  Encoding encoding;
  int64_t levels;            // The number of values, nulls and empty lists.
  int64_t dictionary_bytes;  // Those before the page of data.
  std::optional<std::pair<std::string, std::string>> bounds;
};

// Each row is added in two steps, which may cover many rows: first its shape, and then its values.
// Only a whole row can be null.
class Column {
 public:
  struct Mark {
    size_t levels, bytes;
  };

  explicit Column(const Field& field) : dtype_(field.dtype), depth_(field.depth) {}

  void add_nulls(int64_t count);
  // These three are for a depth of 0, of 1, and of more. List `i` runs from `starts[i]` to the next
  // start. In a nested row, the lists at level `i` are `sizes[i]` long.
  void add_bare_rows(int64_t count);
  void add_lists(std::span<const int32_t> starts);
  void add_nested_row(const int32_t* sizes);

  void add_numbers(const std::byte* numbers, int64_t count);
  void add_text(std::string_view text);

  // Adds the one row that follows the mark this many times more.
  Mark mark() const { return {definitions_.size(), values_.size()}; }
  void repeat_row(Mark since, int64_t times);

  // Removes all rows, but keeps most of their memory.
  void clear();

  int64_t rows() const { return rows_; }
  // Appends the column's pages. It must have a row.
  Chunk encode(std::string& out) const;

 private:
  // Parquet's definition level of a value: the row, each list and each element may be absent.
  uint8_t defined() const { return 2 * depth_ + 1; }
  void add_nested(const int32_t* sizes, int level, uint8_t repetition);
  void encode_values(std::string& page, Chunk& chunk) const;

  DType dtype_;
  int depth_;
  int64_t rows_ = 0;
  std::vector<uint8_t> definitions_, repetitions_;  // Bare values have no repetitions.
  std::vector<uint8_t> values_;                     // For text, the codes, as uint32.
  Dictionary dictionary_;
  uint32_t last_code_ = 0;
};

}  // namespace embserve::parquet
