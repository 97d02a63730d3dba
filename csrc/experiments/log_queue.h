// The bounded queue between the threads that answer requests and the one that writes the prediction
// log. Any thread may call any method but `take`, and none of those ever waits for the disk.
#pragma once

#include <deque>

#include "experiments/log_table.h"
#include "experiments/split.h"
#include "telemetry/context.h"

namespace embserve {

class LogQueue : public std::enable_shared_from_this<LogQueue> {
 public:
  // `sample` is the share of requests to log.
  LogQueue(size_t most_bytes, double sample, LogForm::Names omitted)
      : omitted(std::move(omitted)), most_bytes_(most_bytes), sample_(sample) {}

  // Returns an entry with what is known before a request is decoded, or null if it isn't sampled.
  std::shared_ptr<LogEntry> begin(std::shared_ptr<const LogForm> form, const Context& context,
                                  std::string_view route, const Split* split,
                                  const std::optional<std::string>& unit);
  // If there is no room for the entry, this drops it and counts that.
  void push(std::shared_ptr<LogEntry> entry);
  uint64_t dropped() const { return dropped_; }

  // Waits until there are entries for a row group, or the monotonic clock reaches `until`, or the
  // queue is closed. Returns a table for each form. Only one thread may call it, and each call
  // reuses the tables of the last.
  std::vector<std::shared_ptr<LogTable>> take(Nanos until);
  // Returns whether the queue is closed and empty.
  bool has_ended() const;
  void close();

  const LogForm::Names omitted;

 private:
  using Entries = std::vector<std::shared_ptr<LogEntry>>;
  struct State {
    std::deque<std::shared_ptr<LogEntry>> entries;
    double bytes = 0;
    bool is_closed = false;
  };

  double batch_bytes() const;
  Entries take_batch(Nanos until);
  void keep_blocks(const Entries& entries);

  const size_t most_bytes_;
  const double sample_;
  Synchronized<State> state_;
  std::condition_variable filled_;
  // Freeing blocks on another thread than made them would slow down all of a request's allocations.
  Synchronized<std::vector<Block>> spare_blocks_;
  std::atomic<uint64_t> dropped_ = 0;
  std::vector<std::shared_ptr<LogTable>> last_tables_;
};

}  // namespace embserve
