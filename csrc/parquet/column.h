// Collects one column of one row group, and encodes it as a single page.
#pragma once

#include <optional>

#include "base/block.h"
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
    size_t shapes, values;
  };

  explicit Column(const Field& field)
      : dtype_(field.dtype),
        depth_(field.depth),
        value_bytes_(size_of(dtype_)),
        is_time_(field.is_time) {}

  void add_nulls(int64_t count) { add_rows(count, kNull); }
  // These three are for a depth of 0, of 1, and of more. List `i` runs from `starts[i]` to the next
  // start. In a nested row, the lists at level `i` are `sizes[i]` long.
  void add_bare_rows(int64_t count) { add_rows(count, 1); }
  void add_lists(const int32_t* starts, int64_t count) {
    rows_ += count;
    int32_t* const lengths = shapes_.grow<int32_t>(count);
    for (int64_t i = 0; i < count; ++i) lengths[i] = starts[i + 1] - starts[i];
  }
  void add_nested_row(const int32_t* sizes) {
    ++rows_;
    std::copy_n(sizes, depth_, shapes_.grow<int32_t>(depth_));
  }

  EMBSERVE_INLINE void add_numbers(const std::byte* all, int64_t begin, int64_t end) {
    values_.append(all + begin * value_bytes_, (end - begin) * value_bytes_);
  }
  void add_text(std::string_view text);

  // Adds the one row that follows the mark this many times more.
  Mark mark() const { return {shapes_.size(), values_.size()}; }
  void repeat_row(Mark since, int64_t times);

  // Removes all rows, but keeps most of their memory.
  void clear();

  int64_t rows() const { return rows_; }
  // Appends the column's pages. It must have a row.
  Chunk encode(std::string& out) const;

 private:
  static constexpr int32_t kNull = -1;

  void add_rows(int64_t count, int32_t shape) {
    rows_ += count;
    std::fill_n(shapes_.grow<int32_t>(count), count, shape);
  }
  // Returns the number of levels.
  int64_t encode_levels(std::string& page) const;
  void encode_values(std::string& page, Chunk& chunk) const;

  DType dtype_;
  int depth_, value_bytes_;
  bool is_time_;
  int64_t rows_ = 0;
  Block shapes_;  // Each row has kNull, or the length of its lists at each level, or else 1.
  Block values_;  // For text, the codes, as uint32.
  Dictionary dictionary_;
};

}  // namespace embserve::parquet
