#include "experiments/log_queue.h"

#include <algorithm>

#include "base/error.h"

namespace embserve {
namespace {

// Larger groups no longer fit the processor's cache, and smaller ones cost more Python.
constexpr size_t kRowGroupBytes = 8 << 20;

}  // namespace

double LogQueue::group_bytes() const { return std::min(kRowGroupBytes, most_bytes_ / 4); }

std::shared_ptr<LogEntry> LogQueue::begin(std::shared_ptr<const LogForm> form,
                                          const Context& context, std::string_view route,
                                          const Split* split,
                                          const std::optional<std::string>& unit) const {
  if ((context.id.random >> 11) * 0x1p-53 >= sample_) return nullptr;
  auto entry = std::make_shared<LogEntry>(std::move(form));
  const std::array<char, 32> id = context.id.hex();
  entry->add(LogForm::kId, std::string_view(id.data(), id.size()));
  entry->add(LogForm::kTime, context.started / 1000);
  entry->add(LogForm::kRoute, route);
  if (split) entry->add(LogForm::kSplit, split->text);
  if (split && unit) {
    // An omitted input stays out of the log, but its hash still tells one user from another.
    entry->add(LogForm::kUnit, omitted.contains(split->by) ? text("#", xxh64(*unit, 0)) : *unit);
  }
  return entry;
}

void LogQueue::push(std::shared_ptr<const LogEntry> entry) {
  const double bytes = entry->expanded_bytes();
  const bool fills_group = state_.with([&](State& state) {
    if (state.bytes + bytes > most_bytes_) return ++dropped_, false;
    state.entries.push_back(std::move(entry));
    return std::exchange(state.bytes, state.bytes + bytes) < group_bytes() &&
           state.bytes >= group_bytes();
  });
  if (fills_group) filled_.notify_one();
}

std::vector<LogTable> LogQueue::take(Nanos until) {
  std::vector<std::shared_ptr<const LogEntry>> taken;
  const auto due = [&](const State& state) {
    return state.is_closed || state.bytes >= group_bytes() ? 0 : until;
  };
  state_.at(filled_, due, [&](State& state) {
    for (double bytes = 0; bytes < group_bytes() && !state.entries.empty();) {
      const double own = state.entries.front()->expanded_bytes();
      bytes += own, state.bytes -= own;
      taken.push_back(std::move(state.entries.front()));
      state.entries.pop_front();
    }
  });
  std::vector<LogTable> tables;
  try {
    for (auto& entry : taken) {
      const auto table = std::ranges::find(tables, entry->form, &LogTable::form);
      (table == tables.end() ? tables.emplace_back(entry->form) : *table).append(*entry);
      entry.reset();
    }
    for (LogTable& table : tables) table.finish();
  } catch (const std::bad_alloc&) {
    dropped_ += taken.size();
    return {};
  }
  return tables;
}

bool LogQueue::has_ended() const {
  return state_.with([](const State& state) { return state.is_closed && state.entries.empty(); });
}

void LogQueue::close() {
  state_.with([](State& state) { state.is_closed = true; });
  filled_.notify_one();
}

}  // namespace embserve
