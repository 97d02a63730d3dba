#include "telemetry/model_stats.h"

#include "telemetry/log.h"

namespace embserve {
namespace {

constexpr double kSecondsBounds[] = {1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3,
                                     0.01, 0.025,  0.05, 0.1,  0.25,   0.5,  1,    2.5,    10};
constexpr double kRowsBounds[] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096};
constexpr double kScoreBounds[] = {0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.3,
                                   0.4,   0.5,   0.6,  0.7,  0.8, 0.9, 1};

std::atomic<uint64_t> last_serial{0};

}  // namespace

Totals::Totals(size_t tables)
    : stage_seconds(kStageCount, Histogram(kSecondsBounds)),
      batch_rows(kRowsBounds),
      scores(kScoreBounds),
      ids_by_table(tables) {}

ModelStats::ModelStats(std::string model, std::string version, std::vector<std::string> tables)
    : serial(++last_serial),
      model(std::move(model)),
      version(std::move(version)),
      tables(std::move(tables)),
      totals_(Totals(this->tables.size())),
      unknown_(this->tables.size()) {}

void ModelStats::add_request(const Trace& trace, std::span<const float> scores) {
  totals_.with([&](Totals& totals) {
    ++totals.requests_by_status[trace.status];
    for (const auto& [kernel, calls] : trace.own_kernels) totals.kernel_calls[kernel] += calls;
    if (trace.failed()) {
      totals.failed_time += trace.stages[kTotal];
      return;
    }
    for (int stage = 0; stage < kStageCount; ++stage) {
      totals.stage_seconds[stage].add(static_cast<double>(trace.stages[stage]) * 1e-9);
    }
    for (const Step& step : trace.steps) {
      Histogram& seconds = totals.step_seconds.try_emplace(step.name, kSecondsBounds).first->second;
      seconds.add(static_cast<double>(step.time) * 1e-9);
    }
    for (float score : scores) totals.scores.add(score);
    totals.rows_answered += trace.rows;
    totals.last_answer = trace.started + trace.stages[kTotal];
  });
}

void ModelStats::add_batch(const BatchRecord& batch, std::span<const int64_t> ids_by_table,
                           Nanos busy) {
  totals_.with([&](Totals& totals) {
    totals.batch_rows.add(static_cast<double>(batch.rows));
    for (const auto& [kernel, calls] : batch.kernels) totals.kernel_calls[kernel] += calls;
    for (size_t i = 0; i < ids_by_table.size(); ++i) totals.ids_by_table[i] += ids_by_table[i];
    totals.busy_time += busy;
  });
}

void ModelStats::add_input(std::string_view name, std::vector<InputCounts> columns) {
  inputs_.with([&](CountsByInput& inputs) {
    const auto known = inputs.find(name);
    if (known == inputs.end()) return void(inputs.emplace(name, std::move(columns)));
    for (size_t i = 0; i < std::min(columns.size(), known->second.size()); ++i) {
      InputCounts& total = known->second[i];
      total.all += columns[i].all;
      total.missing += columns[i].missing;
      total.zero += columns[i].zero;
      total.clipped += columns[i].clipped;
      total.unknown += columns[i].unknown;
      total.sum += columns[i].sum;
    }
  });
}

void ModelStats::add_unknown_ids(int table, int64_t count, std::string_view feature) {
  if (unknown_[table].fetch_add(count, std::memory_order_relaxed) > 0) return;
  log::write(
      log::Level::kWarning, "embserve.lookup",
      "id out of range or unknown; more for this table are only counted, in "
      "embserve_unknown_ids_total",
      {{"model", model}, {"version", version}, {"table", tables[table]}, {"feature", feature}});
}

}  // namespace embserve
