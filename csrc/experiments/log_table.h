// Turns the entries of one form into columns, in the memory layout of Apache Arrow.
#pragma once

#include "experiments/log_entry.h"

namespace embserve {

struct LogColumn {
  explicit LogColumn(const LogField& field);

  // Appends the cells' rows from `begin` to `end`. None of them may be null.
  void append(const LogEntry::Cells& cells, int64_t begin, int64_t end);
  void fill_with_nulls(int64_t until);

  DType dtype;
  int64_t rows = 0, nulls = 0;
  std::vector<uint8_t> is_valid;             // A byte for each row. It is empty without nulls.
  std::vector<std::vector<int32_t>> levels;  // The offsets of each level of lists, outermost first.
  std::vector<int32_t> text_offsets;
  std::vector<uint8_t> values;  // A flag takes a whole byte.
};

struct LogTable {
  explicit LogTable(std::shared_ptr<const LogForm> form);

  void append(const LogEntry& entry);
  // Gives every column all the rows. Call it after the last entry.
  void finish();

  std::shared_ptr<const LogForm> form;
  int64_t requests = 0, rows = 0;
  std::vector<LogColumn> columns;
};

}  // namespace embserve
