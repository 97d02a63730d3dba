// Collects the entries of one form as the columns of one row group.
#pragma once

#include "experiments/log_entry.h"
#include "parquet/file.h"

namespace embserve {

struct LogTable {
  explicit LogTable(std::shared_ptr<const LogForm> form);
  LogTable(const LogTable&) = delete;

  void append(const LogEntry& entry);
  void clear();
  // `places` has the index among the file's fields of each of the form's.
  void write_to(parquet::File& file, std::span<const size_t> places);

  std::shared_ptr<const LogForm> form;
  int64_t requests = 0, rows = 0;
  Nanos earliest = INT64_MAX;  // The wall time of the first request.
  // The labels that came with the requests, as lines for `experiments/log/journal.py`.
  std::string labels;

 private:
  void append_labels(const LogEntry& entry);

  std::vector<parquet::Column> columns_;
};

}  // namespace embserve
