#include "experiments/log_table.h"

#include <numeric>

namespace embserve {
namespace {

// Appends the ends of the runs from `begin` to `end`, moved so that they continue `offsets`.
void continue_offsets(std::vector<int32_t>& offsets, const int32_t* starts, int64_t begin,
                      int64_t end) {
  const int32_t shift = offsets.back() - starts[begin];
  for (int64_t i = begin + 1; i <= end; ++i) offsets.push_back(starts[i] + shift);
}

}  // namespace

LogColumn::LogColumn(const LogField& field)
    : dtype(field.dtype), levels(field.depth, {0}), text_offsets(dtype == DType::kBytes, 0) {}

void LogColumn::append(const LogEntry::Cells& cells, int64_t begin, int64_t end) {
  rows += end - begin;
  if (nulls) is_valid.resize(rows, true);
  if (levels.size() == 1) continue_offsets(levels[0], cells.starts, begin, end);
  for (int64_t level = 0, lists = end - begin; cells.sizes && level < std::ssize(levels);
       lists *= cells.sizes[level++]) {
    for (int64_t i = 0; i < lists; ++i) {
      levels[level].push_back(levels[level].back() + cells.sizes[level]);
    }
  }
  if (cells.starts) begin = cells.starts[begin], end = cells.starts[end];
  int64_t first = begin * size_of(dtype), last = end * size_of(dtype);
  if (cells.text_starts) {
    continue_offsets(text_offsets, cells.text_starts, begin, end);
    first = cells.text_starts[begin], last = cells.text_starts[end];
  }
  const auto* const bytes = reinterpret_cast<const uint8_t*>(cells.values);
  values.insert(values.end(), bytes + first, bytes + last);
}

void LogColumn::fill_with_nulls(int64_t until) {
  const int64_t count = until - rows;
  if (count == 0) return;
  is_valid.resize(rows, true);
  is_valid.resize(until, false);
  nulls += count, rows = until;
  std::vector<int32_t>& offsets = levels.empty() ? text_offsets : levels[0];
  offsets.empty() ? values.resize(until * size_of(dtype))
                  : offsets.resize(until + 1, int32_t{offsets.back()});
}

LogTable::LogTable(std::shared_ptr<const LogForm> own_form)
    : form(std::move(own_form)), columns(form->fields.begin(), form->fields.end()) {}

void LogTable::append(const LogEntry& entry) {
  entry.for_each_field([&](const LogEntry::Cells& cells) {
    LogColumn& column = columns[cells.field];
    column.fill_with_nulls(rows);
    const bool is_picked = cells.follows_request && !entry.order.empty();
    if (cells.rows == entry.rows && !is_picked && !cells.is_null) {
      return column.append(cells, 0, entry.rows);
    }
    for (int64_t row = 0; row < entry.rows; ++row) {
      const int64_t own = cells.rows == 1 ? 0 : is_picked ? entry.order[row] : row;
      cells.is_null&& cells.is_null[own] ? column.fill_with_nulls(column.rows + 1)
                                         : column.append(cells, own, own + 1);
    }
  });
  LogColumn& positions = columns[LogForm::kPosition];
  positions.values.resize((positions.rows += entry.rows) * sizeof(int32_t));
  int32_t* const first = reinterpret_cast<int32_t*>(positions.values.data()) + rows;
  std::iota(first, first + entry.rows, 0);
  rows += entry.rows;
  ++requests;
}

void LogTable::finish() {
  for (LogColumn& column : columns) column.fill_with_nulls(rows);
}

}  // namespace embserve
