// Writes a Parquet file for the prediction log. A general writer took a sixth of a busy server's
// time, since it can't know that rows repeat. This one packs integers and gives text a dictionary,
// but compresses nothing.
#pragma once

#include "parquet/column.h"

namespace embserve::parquet {

// One thread uses a file at a time. If a write fails, it throws a system_error, and the file is
// then of no use.
class File {
 public:
  // The descriptor must be that of an empty file, and the caller closes it.
  File(int descriptor, std::vector<Field> fields)
      : fields(std::move(fields)), descriptor_(descriptor) {}

  // Takes a column of `rows` rows for each field, or null for a column of nulls.
  void add_row_group(std::span<const Column* const> columns, int64_t rows);
  void finish();

  int64_t bytes() const { return written_; }

  const std::vector<Field> fields;

 private:
  void write();

  const int descriptor_;
  int64_t written_ = 0, rows_ = 0, groups_ = 0;
  std::string unwritten_ = "PAR1";
  std::string described_groups_;  // The footer's list of row groups.
};

}  // namespace embserve::parquet
