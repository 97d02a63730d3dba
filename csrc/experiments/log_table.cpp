#include "experiments/log_table.h"

#include <algorithm>

#include "base/json_writer.h"

namespace embserve {
namespace {

// Adds the cells' rows from `begin` to `end`, of which only a single one may be null.
EMBSERVE_INLINE void add_cells(parquet::Column& column, const LogEntry::Cells& cells, int64_t begin,
                               int64_t end) {
  if (cells.is_null && cells.is_null[begin]) return column.add_nulls(1);
  if (cells.sizes) {
    for (int64_t row = begin; row < end; ++row) column.add_nested_row(cells.sizes);
  } else {
    cells.starts ? column.add_lists(cells.starts + begin, end - begin)
                 : column.add_bare_rows(end - begin);
  }
  if (cells.starts) begin = cells.starts[begin], end = cells.starts[end];
  if (!cells.text_starts) return column.add_numbers(cells.values, begin, end);
  const auto* const text = reinterpret_cast<const char*>(cells.values);
  for (int64_t i = begin; i < end; ++i) {
    column.add_text({text + cells.text_starts[i], text + cells.text_starts[i + 1]});
  }
}

}  // namespace

LogTable::LogTable(std::shared_ptr<const LogForm> own_form)
    : form(std::move(own_form)), columns_(form->fields.begin(), form->fields.end()) {}

void LogTable::append(const LogEntry& entry) {
  entry.for_each_field([&](const LogEntry::Cells& cells) {
    parquet::Column& column = columns_[cells.field];
    if (column.rows() < rows) column.add_nulls(rows - column.rows());
    const bool is_picked = cells.follows_request && !entry.order.empty();
    if (cells.rows == 1) {
      const parquet::Column::Mark before = column.mark();
      add_cells(column, cells, 0, 1);
      if (entry.rows > 1) column.repeat_row(before, entry.rows - 1);
    } else if (is_picked || cells.is_null) {
      for (int64_t row = 0; row < entry.rows; ++row) {
        const int64_t own = is_picked ? entry.order[row] : row;
        add_cells(column, cells, own, own + 1);
      }
    } else {
      add_cells(column, cells, 0, entry.rows);
    }
  });
  if (entry.labels) append_labels(entry);
  earliest = std::min(earliest, entry.time);
  rows += entry.rows;
  ++requests;
}

void LogTable::append_labels(const LogEntry& entry) {
  const std::array<char, 32> id = entry.id.hex();
  for (int64_t row = 0; row < entry.rows; ++row) {
    JsonWriter json(labels);
    json.object([&] {
      json.key("request_id").value(std::string_view(id.data(), id.size()));
      json.key("time").value(entry.time / 1000);
      json.key("position").value(row);
      json.key("label").value(entry.labels->values[row]);
      json.key("weight").value(entry.labels->weights[row]);
    });
    labels += '\n';
  }
}

void LogTable::clear() {
  requests = rows = 0;
  earliest = INT64_MAX;
  labels.clear();
  for (parquet::Column& column : columns_) column.clear();
}

void LogTable::write_to(parquet::File& file, std::span<const size_t> places) {
  std::vector<const parquet::Column*> placed(file.fields.size());
  for (size_t i = 0; i < columns_.size(); ++i) {
    columns_[i].add_nulls(rows - columns_[i].rows());
    placed.at(places[i]) = &columns_[i];
  }
  file.add_row_group(placed, rows);
}

}  // namespace embserve
