// The counters and histograms behind a model version's metrics.
#pragma once

#include <algorithm>
#include <atomic>
#include <map>
#include <span>

#include "base/synchronized.h"
#include "telemetry/trace.h"

namespace embserve {

struct Histogram {
  explicit Histogram(std::span<const double> bounds) : bounds(bounds), counts(bounds.size() + 1) {}

  void add(double value) {
    ++counts[std::ranges::lower_bound(bounds, value) - bounds.begin()];
    sum += value;
  }

  std::span<const double> bounds;  // Static, inclusive upper bounds. The last bucket has none.
  std::vector<uint64_t> counts;
  double sum = 0;
};

struct Totals {
  explicit Totals(size_t tables);

  std::map<int, uint64_t> requests_by_status;
  std::vector<Histogram> stage_seconds;  // Counts only requests that succeeded.
  std::map<std::string_view, Histogram> step_seconds;
  Nanos failed_time = 0;
  Nanos last_answer = 0;  // Wall time.
  uint64_t rows_answered = 0;
  Histogram batch_rows;
  Histogram scores;
  std::map<Kernel, uint64_t> kernel_calls;
  std::vector<uint64_t> ids_by_table;
  Nanos busy_time = 0;
};

// What requests have done with a catalog's items.
struct ItemCounts {
  std::atomic<uint64_t> recommendations, searched, short_results, unknown_keys, left_out;
};

// The values that requests have sent for one column of one input.
struct InputCounts {
  std::string column = {};  // Empty if the input is counted as a whole.
  bool has_sum;
  uint64_t all = 0, missing = 0, zero = 0, clipped = 0, unknown = 0;
  double sum = 0;
};
using CountsByInput = std::map<std::string, std::vector<InputCounts>, std::less<>>;

// The running totals of one model version. Any thread may use this class.
class ModelStats : public std::enable_shared_from_this<ModelStats> {
 public:
  ModelStats(std::string model, std::string version, std::vector<std::string> tables);

  void add_request(const Trace& trace, std::span<const float> scores);
  void add_batch(const BatchRecord& batch, std::span<const int64_t> ids_by_table, Nanos busy);
  void add_busy_time(Nanos busy) {
    totals_.with([&](Totals& totals) { totals.busy_time += busy; });
  }

  // Adds to the table's count, and logs a warning only the first time. `count` must be positive.
  void add_unknown_ids(int table, int64_t count, std::string_view feature);

  // Calls `count`, unless that has lately taken more than its share of the time. So light traffic
  // is counted exactly, and heavy traffic is sampled.
  template <class Count>
  void sample_inputs(Count&& count) {
    constexpr Nanos kRestPerWork = 400, kMostRestSaved = 20'000'000'000,
                    kLongestRest = 1'000'000'000;
    const Nanos now = monotonic_now(), rested_at = counting_rested_at_;
    if (rested_at > now) return;
    count();
    const Nanos rest = (monotonic_now() - now) * kRestPerWork;
    // A thread that loses its core while it counts must not stop the counting for long.
    counting_rested_at_ =
        std::min(std::max(rested_at, now - kMostRestSaved) + rest, now + kLongestRest);
  }
  bool would_sample_inputs() const { return counting_rested_at_ <= monotonic_now(); }
  void add_input(std::string_view name, std::vector<InputCounts> columns);
  CountsByInput input_counts() const { return inputs_.copy(); }

  Totals totals() const { return totals_.copy(); }
  uint64_t unknown_ids(int table) const { return unknown_[table]; }

  // Unique in the process, even if a version is loaded twice or its number is reused.
  const uint64_t serial;
  const std::string model;
  const std::string version;
  const std::vector<std::string> tables;
  ItemCounts items{};

 private:
  Synchronized<Totals> totals_;
  std::vector<std::atomic<uint64_t>> unknown_;
  Synchronized<CountsByInput> inputs_;
  std::atomic<Nanos> counting_rested_at_ = INT64_MIN;
};

}  // namespace embserve
